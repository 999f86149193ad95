"""Run lists of native operators on PyTorch's own threads. A second pool would spin against those between operators."""

import ctypes
import sys
import threading
from array import array
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from spec_plugins.kernels import native
from spec_plugins.kernels.operands import Operand, Strided, require
from spec_plugins.kernels.sizes import SCRATCH_BYTES, WIDTH

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_HEADER = (0, 0)  # an operator's two counters
_FAILURE = "PyTorch could not run the kernel on its threads."
_per_thread = threading.local()


class Count:
    """A size that may change between runs of a program. Operands are checked against its `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = self.value = limit

    def set(self, value: int) -> None:
        require(0 < value <= self.limit, "a count within its limit")
        self.value = value


class Multiple:
    """A `Count` times a constant."""

    def __init__(self, count: Count, factor: int) -> None:
        self.limit = count.limit * factor
        self._count = count
        self._factor = factor

    @property
    def value(self) -> int:
        return self._count.value * self._factor


Call = tuple[int | Operand | Count | Multiple, ...]  # an operator's address, and its fields


class Program:
    """Operators that run in order. Each is finished on all threads before the next one starts."""

    def __init__(self, calls: Iterable[Call], scratch_bytes: int = 0) -> None:
        """Each thread gets `scratch_bytes` of its own, and at least what a product needs."""
        self._words = array("q")
        self._scratch_bytes = scratch_bytes
        held: dict[tuple[int, int], UntypedStorage] = {}  # by address and size
        self._counts: list[tuple[int, Count | Multiple]] = []  # by index in `_words`
        self._indices: dict[int, list[int]] = {}  # in `_words`, by each operand's id
        for call in calls:
            fields = []
            for index, field in enumerate(call, len(self._words) + len(_HEADER)):
                if isinstance(field, Operand):
                    held[field.extent] = field.storage
                    self._indices.setdefault(id(field), []).append(index)
                    field = field.address
                elif isinstance(field, Count | Multiple):
                    self._counts.append((index, field))
                    field = 0
                fields.append(field)
            self._words.extend(encode(*fields))
        self._storages = list(held.values())
        self._extents = [address for address, _ in held], [size for _, size in held]

    def run(self, start: int = 0, stop: int | None = None) -> None:
        """Run the calls from `start` to `stop`."""
        extents = list(map(UntypedStorage.data_ptr, self._storages)), list(map(UntypedStorage.nbytes, self._storages))
        require(extents == self._extents, "memory that has not moved")  # as `share_memory_` and `resize_` move it
        words = self._words[:]  # a copy, with the counters at zero
        for index, count in self._counts:
            words[index] = count.value
        if start or stop is not None:
            words = words[start * WIDTH : None if stop is None else stop * WIDTH]
        require(words, "at least one call")
        launch(words, self._scratch_bytes)


class Replay(Program):
    """A program that one thread runs again and again within an eager pass, with the least Python.

    A product flushes the CPU's caches, so the Python after it runs several times slower than usual. The caller vouches
    that no operand's memory has moved.
    """

    def __init__(self, calls: Iterable[Call], scratch_bytes: int = 0) -> None:
        super().__init__(calls, scratch_bytes)
        self._running = self._words[:]
        self._start, self._scratch = _starter(self._running, scratch_bytes)

    def rebind(self, operand: Strided, twin: Tensor) -> None:
        """Read `twin` in the place of `operand` from now on. The caller keeps it alive."""
        address = operand.address_of(twin)
        for index in self._indices[id(operand)]:
            self._words[index] = address

    def __call__(self) -> None:
        self._running[:] = self._words  # with the counters at zero
        for index, count in self._counts:
            self._running[index] = count.value
        if self._start():
            raise RuntimeError(_FAILURE)


def encode(operator: int, *fields: int) -> tuple[int, ...]:
    return operator, *_HEADER, *fields, *(0,) * (WIDTH - 1 - len(_HEADER) - len(fields))


def launch(words: "array[int]", scratch_bytes: int = 0) -> None:
    """Run encoded operators. The caller holds all the memory that they name."""
    start, _scratch = _starter(words, scratch_bytes)
    if start():
        raise RuntimeError(_FAILURE)


def _starter(words: "array[int]", scratch_bytes: int) -> tuple[Callable[[], int], "array[int]"]:
    """Return a function that runs `words` on this thread's scratch memory, and that memory."""
    parallel_for, yield_core = _threading_functions()
    threads = torch.get_num_threads()
    stride = -(-max(scratch_bytes, SCRATCH_BYTES) // 4096) * 4096
    scratch = getattr(_per_thread, "scratch", None)
    if scratch is None or len(scratch) < threads * stride + 64:
        scratch = _per_thread.scratch = array("b", bytes(threads * stride + 64))
    start, length = words.buffer_info()
    job = (ctypes.c_int64 * 5)(start, start + 8 * length, -(-scratch.buffer_info()[0] // 64) * 64, stride, yield_core)
    return partial(parallel_for, 0, threads, 1, native.compiled("dispatch")["run"], job), scratch


@cache
def _threading_functions() -> tuple[Any, int]:
    """Return `torch_parallel_for`, of PyTorch's stable C interface, and the address of the system's thread yield."""
    path = Path(torch.__file__).parent / "lib" / _LIBRARY
    parallel_for = ctypes.CDLL(str(path) if path.exists() else torch._C.__file__).torch_parallel_for
    parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
    yield_core = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return parallel_for, ctypes.cast(yield_core, ctypes.c_void_p).value or 0
