"""What a benchmark measured, and the JSON file that holds it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from spec_plugins.errors import ConfigError

FORMAT = 1


@dataclass(frozen=True)
class Run:
    """One method on one prompt, or on one batch."""

    method: str
    task: str
    line: int  # of the first prompt, in its file
    repeat: int
    prompt_tokens: int
    tokens: list[int]  # the new ones, row after row, without padding
    seconds: float
    decode_tokens: int  # those after the first pass's
    decode_seconds: float
    target_passes: int
    drafted: int | None  # transformers' methods do not say
    accepted: int | None


@dataclass
class Results:
    setting: dict[str, Any] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by method
    runs: list[Run] = field(default_factory=list)

    def save(self, path: str) -> None:
        try:
            Path(path).write_text(json.dumps({"format": FORMAT, **asdict(self)}) + "\n", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
