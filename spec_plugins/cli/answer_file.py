"""The file that `generate --prompts` writes: a line of JSON for each answer, appended as soon as it is whole."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spec_plugins.errors import ConfigError
from spec_plugins.prompts import Prompt
from spec_plugins.utils import files

Json = dict[str, Any]

_LINE_START = '{"index": '


class AnswerFile:
    """It takes an existing file only if each line answers the same prompt, with the same `settings`."""

    def __init__(self, path: str, prompts: Sequence[Prompt], settings: str) -> None:
        self._path = Path(path).expanduser()
        self._prompts = prompts
        self._settings = settings
        self.answers: dict[int, Json] = {}  # by the prompt's index
        if self._path.exists():
            self._read()
        self.tidy()

    def add(self, index: int, answer: Json) -> None:
        self.answers[index] = row = self._head(index) | answer
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_line(row))
        except OSError as error:
            raise ConfigError(f"Cannot write {self._path}: {error.strerror}.") from error

    def tidy(self) -> None:
        """Write the file anew, in the order of the prompts."""
        files.write(self._path, "".join(_line(row) for _, row in sorted(self.answers.items())))

    def _head(self, index: int) -> Json:
        content = self._prompts[index].content
        asked = {"prompt": content} if isinstance(content, str) else {"messages": [turn._asdict() for turn in content]}
        return {"index": index, **asked, "settings": self._settings}

    def _read(self) -> None:
        if not self._path.is_file():
            raise ConfigError(f"--out takes a file, and {self._path} is none.")
        *lines, last = files.read_text(self._path).split("\n")
        is_torn = _LINE_START.startswith(last[: len(_LINE_START)]) and _row_of(last) is None  # by a kill
        for number, line in enumerate(lines if is_torn else [*lines, last], 1):
            if line.strip():
                self._take(_row_of(line) or {}, number)

    def _take(self, row: Json, number: int) -> None:
        index = row.get("index")
        is_known = isinstance(index, int) and 0 <= index < len(self._prompts) and "text" in row
        if not is_known or any(row.get(key) != value for key, value in self._head(row["index"]).items()):
            cause = "is no answer to these prompts by this model with these settings"
            raise ConfigError(f"{self._path}, line {number} {cause}. Give another --out, or delete that file.")
        self.answers[row["index"]] = row


def _line(row: Json) -> str:
    """It is ASCII, so a kill cannot cut a character in two."""
    return json.dumps(row) + "\n"


def _row_of(line: str) -> Json | None:
    try:
        row = json.loads(line)
    except (RecursionError, ValueError):
        return None
    return row if isinstance(row, dict) else None
