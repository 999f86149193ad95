"""Keep compiled operators on disk for the next process. A file that is damaged, or may be another's, is a miss."""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from spec_plugins.utils import files

_CHECKSUM_BYTES = 32


def stored_code(subject: object, compile_code: Callable[[], bytes]) -> bytes:
    """Return what `compile_code` does. The repr of `subject` and this package's source must decide that."""
    key = hashlib.sha256(repr((files.source_digest("kernels"), subject)).encode()).hexdigest()
    path = files.cache_folder() / "kernels" / key[:32]
    content = _read_own(path)
    code = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(key, code):
        code = compile_code()
        with suppress(OSError):
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            path.unlink(missing_ok=True)  # or the new file would get its permissions
            files.replace(path, lambda scratch: scratch.write_bytes(_checksum(key, code) + code))
    return code


def _read_own(path: Path) -> bytes:
    """The process will run this code, so no other user may have been able to write it."""
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if os.name != "posix" or (status.st_uid == os.geteuid() and not is_shared):
            return file.read()
    return b""


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
