"""Read and write a user's files, with errors that name the file and the cause."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from spec_plugins.errors import ConfigError

SCRATCH_SUFFIX = ".part"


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
    """Only its owner can read a new file, since it may hold prompts. A device or a pipe is written to directly."""
    path = path.resolve()

    def write_text(target: Path) -> None:
        target.write_text(text, encoding="utf-8", errors="backslashreplace")

    try:
        if path.exists() and not path.is_file():
            write_text(path)
        else:
            replace(path, write_text)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error


def replace(path: Path, fill: Callable[[Path], object]) -> None:
    """Have `fill` write a scratch file, which then takes the place and the permissions of `path`.

    An interrupt leaves the old file or the new one, and never half of it.
    """
    descriptor, name = tempfile.mkstemp(SCRATCH_SUFFIX, f".{path.name[:100]}.", path.parent)
    os.close(descriptor)
    scratch = Path(name)
    try:
        fill(scratch)
        scratch.chmod(path.stat().st_mode if path.exists() else 0o600)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def leftovers(folder: Path, pattern: str) -> list[Path]:
    """Return the scratch files that killed processes left while they replaced the files that match `pattern`."""
    return [*folder.glob(f".{pattern}.*{SCRATCH_SUFFIX}"), *folder.glob(pattern + SCRATCH_SUFFIX)]


@cache
def source_digest(*packages: str) -> str:
    """Return a digest of the code of these subpackages, for a cache that must not outlive it."""
    root = Path(__file__).parent.parent
    paths = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]
