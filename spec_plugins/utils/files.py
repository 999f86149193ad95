"""Read and write a user's files, with errors that name the file and the cause."""

import os
from pathlib import Path

from spec_plugins.errors import ConfigError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spec-plugins")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def write(path: Path, text: str) -> None:
    """An interrupt leaves the old file or the new one, and never half of it."""
    path = path.resolve()
    scratch = path.with_name(path.name + ".part") if path.is_file() else path
    try:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
        if scratch != path:
            scratch.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
