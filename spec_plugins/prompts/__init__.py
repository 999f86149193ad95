"""Read a file of prompts: text with one on each line, JSON, JSON Lines, CSV or TSV."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from spec_plugins.errors import ConfigError
from spec_plugins.prompts import foreign, json_rows, table_rows
from spec_plugins.prompts.layouts import Row, to_prompt
from spec_plugins.prompts.prompt import Content, Conversation, Message, Prompt, joined
from spec_plugins.utils.files import read_text

__all__ = ["Content", "Conversation", "Message", "Prompt", "joined", "read", "select"]


def read(path: str | Path) -> list[Prompt]:
    """The file's prompts, in order. A ConfigError names the file, the line and the cause."""
    foreign.refuse_binary(path)
    prompts = []
    for row in _rows(read_text(path), path):
        try:
            prompts.append(to_prompt(row))
        except ConfigError as error:
            raise ConfigError(f"{path}, {row.place}: {error}") from error
    if not prompts:
        raise ConfigError(f"{path} holds no prompts.")
    return prompts


def select(prompts: list[Prompt], skip: int, limit: int | None) -> list[Prompt]:
    """Of each task, the `limit` prompts after the first `skip`."""
    seen: Counter[str] = Counter()
    chosen = []
    for prompt in prompts:
        seen[prompt.task] += 1
        if skip < seen[prompt.task] <= skip + (limit or len(prompts)):
            chosen.append(prompt)
    if not chosen:
        raise ConfigError(f"--skip {skip} leaves no prompts: the largest task has {max(seen.values())}.")
    return chosen


def _rows(text: str, path: str | Path) -> Iterable[Row]:
    """Split the text into rows. Its content decides the format where that is evident, and else the file's suffix."""
    suffix = Path(path).suffix.lower()
    if json_rows.is_json(text):
        return json_rows.read(text, path)
    foreign.refuse_text(text, path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_rows.read(text, path)
    if table_rows.is_table(text) or (suffix in (".csv", ".tsv") and not table_rows.is_prose(text)):
        return table_rows.read(text, path)
    # Avoid `splitlines`, which also splits at characters that a prompt may hold, such as U+2028.
    return [Row(line.strip(), number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
