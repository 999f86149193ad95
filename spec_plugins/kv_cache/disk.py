"""The prefix cache's tier on disk: a file for each block, which outlives the process.

A file is named by a hash of its owner, its group and all tokens up to its end. Its modification time is that of its
last use.
"""

import hashlib
import heapq
import logging
import os
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from spec_plugins.errors import ConfigError
from spec_plugins.kv_cache import block_file
from spec_plugins.kv_cache.block_file import Tensors
from spec_plugins.utils import files

_PATTERN = "[0-9a-f]" * 64 + ".kv"
_MAX_HEADER_BYTES = 8192
_MAX_BACKLOG_BYTES = 1 << 30  # that wait to be written. Past that, a block is stored only at its next use.
_NUM_READERS = 4
_TICK = 1000  # nanoseconds by which a block is older than the one before it, so that it is evicted first
_logger = logging.getLogger("spec_plugins.serve")


class _File(NamedTuple):
    used_at: int  # nanoseconds
    nbytes: int


class DiskCache:
    """Serves one thread, and writes on a thread of its own. One process at a time has the folder."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder.expanduser() / "kv-blocks"
        self._max_bytes = max_bytes
        self._files: dict[str, _File] = {}  # by name, with those that wait to be written
        self._nbytes = 0
        self._by_age: list[tuple[int, str]] = []  # a heap, in which a file may also have outdated entries
        self._unwritten: dict[str, Tensors] = {}  # by name
        self._queued_bytes = 0
        self._written_bytes = 0  # of those; only the writer changes it
        self._writer = ThreadPoolExecutor(1, "prefix cache")
        self._has_warned = False
        self._lock = filelock.FileLock(self._folder / "lock", mode=0o600, thread_local=False)
        try:
            self._open()
        except filelock.Timeout:
            raise ConfigError(f"Another process keeps its prefix cache in {folder}. Give each its own.") from None
        except OSError as error:
            raise ConfigError(f"Cannot keep the prefix cache in {folder}: {error.strerror}.") from error
        self._evict()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @staticmethod
    def name_of(key: object) -> str:
        """The repr of `key` must be the same in every process."""
        return hashlib.sha256(repr(key).encode()).hexdigest() + ".kv"

    def save(self, name: str, tensors: Tensors, after: str | None) -> None:
        """The `tensors` must never change. `after` names the block before this one, without which it is of no use."""
        is_orphan = after is not None and after not in self._files
        if is_orphan or self._queued_bytes - self._written_bytes > _MAX_BACKLOG_BYTES:
            return
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        used_at = time.time_ns() if after is None else self._files[after].used_at - _TICK
        self._note(name, _File(used_at, _MAX_HEADER_BYTES + nbytes))
        self._evict()
        if name in self._files:
            self._unwritten[name] = tensors
            self._queued_bytes += nbytes
            self._writer.submit(self._write, name, tensors, used_at, nbytes)

    def load(self, names: Sequence[str]) -> Generator[Tensors, None, None]:
        """Yield the blocks in order, up to the first that is damaged or gone. That one is forgotten."""
        readers = ThreadPoolExecutor(_NUM_READERS, "prefix cache reader")
        try:
            for name, tensors in zip(names, readers.map(self._read, names), strict=True):
                if tensors is None:
                    return self._remove(name)
                yield tensors
        finally:
            readers.shutdown(cancel_futures=True)

    def touch(self, names: Sequence[str]) -> None:
        """Note a use of these blocks, which are in the order of their tokens."""
        now = time.time_ns()
        for index, name in enumerate(filter(self._files.__contains__, names)):
            used_at = now - index * _TICK
            self._note(name, self._files[name]._replace(used_at=used_at))
            with suppress(OSError):
                os.utime(self._folder / name, ns=(used_at, used_at))

    def close(self) -> None:
        """Write what is waiting, and leave the folder to the next process."""
        self._writer.shutdown()
        self._lock.release()

    def _open(self) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        if os.name == "posix" and self._folder.lstat().st_uid != os.geteuid():
            raise ConfigError(f"{self._folder} belongs to another user, who could read and change the prefix cache.")
        self._folder.chmod(0o700)
        self._lock.acquire(timeout=0)
        for leftover in files.leftovers(self._folder, _PATTERN):
            leftover.unlink()
        for path in self._folder.glob(_PATTERN):
            status = path.lstat()
            self._note(path.name, _File(status.st_mtime_ns, status.st_size))

    def _note(self, name: str, file: _File) -> None:
        self._nbytes += file.nbytes - self._files.get(name, _File(0, 0)).nbytes
        self._files[name] = file
        heapq.heappush(self._by_age, (file.used_at, name))
        if len(self._by_age) > 2 * len(self._files):
            self._by_age = sorted((known.used_at, known_name) for known_name, known in self._files.items())

    def _evict(self) -> None:
        while self._nbytes > self._max_bytes:
            used_at, name = heapq.heappop(self._by_age)
            if name in self._files and self._files[name].used_at == used_at:
                self._remove(name)

    def _remove(self, name: str) -> None:
        self._nbytes -= self._files.pop(name, _File(0, 0)).nbytes
        self._writer.submit((self._folder / name).unlink, missing_ok=True)

    def _read(self, name: str) -> Tensors | None:
        with suppress(OSError, RuntimeError):  # the latter for a lack of memory
            return self._unwritten.get(name) or block_file.read(self._folder / name)
        return None

    def _write(self, name: str, tensors: Tensors, used_at: int, nbytes: int) -> None:
        path = self._folder / name
        try:
            files.replace(path, lambda scratch: block_file.write(scratch, name, tensors))
            os.utime(path, ns=(used_at, used_at))
        except (OSError, RuntimeError) as error:  # a full disk fails no request
            if not self._has_warned:
                _logger.warning(f"The prefix cache cannot write to {self._folder}: {error}")
            self._has_warned = True
        finally:
            self._unwritten.pop(name, None)
            self._written_bytes += nbytes
