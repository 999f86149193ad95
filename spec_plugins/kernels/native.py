"""Compile operators for this CPU, and run lists of them on PyTorch's own OpenMP threads.

A second thread pool would spin against PyTorch's between operators, so the kernel borrows that one.
"""

import ctypes
import platform
import sys
import threading
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spec_plugins.kernels.formats import BAND, GROUP, MAX_ROWS, WIDTH, Format, layouts
from spec_plugins.kernels.operands import Operand, require

_X_BYTES = 1 << 19  # of `x` in one run of the kernel: it has to stay in cache while the weights stream past
_CLAIMS = 6  # shares of a product for each thread, so that one that is held up does not hold up all
_compiling = threading.RLock()

Call = tuple[int | Operand, ...]  # an operator's address, and its fields


@dataclass(frozen=True)
class Cpu:
    """What the kernel needs to know of this machine."""

    name: str
    lanes: int
    has_bfloat16_units: bool
    parallel: Any  # GOMP_parallel(function, data, threads, flags)
    barrier: int  # the address of GOMP_barrier


@cache
def cpu() -> Cpu | None:
    """This machine, or None where the kernel does not run: it needs Linux, AVX2, OpenMP and llvmlite."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return None
    try:
        from llvmlite import binding

        library = ctypes.CDLL(torch._C.__file__)
        parallel, barrier = library.GOMP_parallel, ctypes.cast(library.GOMP_barrier, ctypes.c_void_p).value or 0
    except (ImportError, OSError, AttributeError):
        return None
    features = binding.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    lanes = 16 if features.get("avx512f") else 8
    name = binding.get_host_cpu_name()
    return Cpu(name, lanes, bool(features.get("avx512bf16")), parallel, barrier)


def fits(N: int, K: int) -> bool:
    """Whether the kernel takes a weight of this shape."""
    return N >= BAND and K > 0 and K % GROUP == 0


class Module:
    """Compiled LLVM IR. It owns the machine code of its operators."""

    def __init__(self, source: str) -> None:
        from llvmlite import binding

        with _compiling:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            binding.initialize_native_asmparser()
            target = binding.Target.from_default_triple().create_target_machine(
                cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=3, jit=True
            )
            module = binding.parse_assembly(source)
            module.verify()
            tuning = binding.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
            passes = binding.create_pass_builder(target, tuning)
            passes.getModulePassManager().run(module, passes)
            self._engine = binding.create_mcjit_compiler(module, target)
            self._engine.finalize_object()
            names = [function.name for function in module.functions if not function.is_declaration]
            self.operators: dict[str, int] = {name: self._engine.get_function_address(name) for name in names}


class Program:
    """Operators that run in order. All threads finish one before any starts the next."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._words = array("q")
        self._held: dict[tuple[int, int], Operand] = {}  # one for each storage, which it keeps alive
        for call in calls:
            words = []
            for field in call:
                if isinstance(field, Operand):
                    self._held[field.extent] = field
                    field = field.address
                words.append(field)
            self._words.extend(_padded((words[0], 0, *words[1:])))

    def run(self) -> None:
        require(self._words, "something to run")
        for operand in self._held.values():
            operand.check_unmoved()
        _run(self._words[:])  # a copy, with the counters at zero


def _run(words: "array[int]") -> None:
    machine, module = _runner()
    start, length = words.buffer_info()
    job = (ctypes.c_int64 * 3)(start, start + 8 * length, machine.barrier)
    machine.parallel(module.operators["run"], job, torch.get_num_threads(), 0)


@cache
def _runner() -> tuple[Cpu, Module]:
    from spec_plugins.kernels.emitting import runner

    machine = cpu()
    assert machine is not None
    return machine, Module(runner())


class Kernel:
    """The compiled product for one weight format."""

    def __init__(self, fmt: Format, machine: Cpu) -> None:
        from spec_plugins.kernels.codegen import build

        self._format, self._module = fmt, Module(build(fmt, machine.lanes))
        self._pack, self._product = (self._module.operators[name] for name in ("pack", "product"))

    def pack(self, x: Operand, packed: Operand) -> Call:
        """Lay `x` [M, K] out as `product` reads it."""
        M, K = x.sizes(2)
        require(K % GROUP == 0, "rows of whole vectors")
        return self._pack, x, packed.expect(torch.float32, M, K), M, K

    def product(self, packed: Operand, weight: Operand, scales: Operand | None, y: Operand) -> Call:
        """Set `y` [M, N] to the product of a packed `x` and the transposed weight."""
        (M, K), N = packed.sizes(2), y.sizes(2)[1]
        require(M <= MAX_ROWS, "fewer rows")
        chunk = self._check_weight(weight, scales, N, K)
        return self._product, packed, weight, scales or 0, y.expect(torch.float32, M, N), M, N, K, chunk

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        """Return `F.linear` in the dtype of `x`, or raise a `LayoutError`.

        This runs for every product of a pass, on caches that the last product has flushed. So it builds no `Program`,
        and offsets addresses itself: every size but the weight's comes from `source`, and it allocates the rest.
        """
        require(x.dim() and weight.dim() and x.shape[-1] and x.is_floating_point(), "float rows")
        single = x.dtype is torch.float32  # even a cast that does nothing is felt in a small model's step
        source = (x if single else x.float()).contiguous()
        stored, stored_scales = Operand(weight), None if scales is None else Operand(scales)
        N, K = stored.shape[0], source.shape[-1]
        M, height = source.numel() // K, min(MAX_ROWS, max(32, _X_BYTES // (32 * K) * 8))
        y = source.new_empty((*source.shape[:-1], N))
        if M:
            chunk, buffer = self._check_weight(stored, stored_scales, N, K), source.new_empty((min(M, height), K))
            inputs, outputs, words = Operand(source), Operand(y), array("q")
            packed, addresses = buffer.data_ptr(), (stored.address, stored_scales.address if stored_scales else 0)
            for row in range(0, M, height):
                count, x_rows, y_rows = (
                    min(height, M - row),
                    inputs.address + 4 * row * K,
                    outputs.address + 4 * row * N,
                )
                words.extend(_padded((self._pack, 0, x_rows, packed, count, K)))
                words.extend(_padded((self._product, 0, packed, *addresses, y_rows, count, N, K, chunk)))
            _run(words)
        if bias is not None:
            y += bias
        return y if single else y.to(x.dtype)

    def _check_weight(self, weight: Operand, scales: Operand | None, N: int, K: int) -> int:
        """Return how many of the weight's rows a thread claims at a time."""
        weight_layout, scales_layout = layouts(self._format, N, K)
        require(fits(N, K) and (scales is None) == (scales_layout is None), "another size, and scales with integers")
        weight.expect(*weight_layout)
        if scales and scales_layout:
            scales.expect(*scales_layout)
        return BAND * max(2, -(-N // (BAND * _CLAIMS * torch.get_num_threads())))


def _padded(words: tuple[int, ...]) -> tuple[int, ...]:
    return words + (0,) * (WIDTH - len(words))


_kernels: dict[Format, Kernel] = {}


def kernel(fmt: Format) -> Kernel:
    """The kernel for `fmt`, compiled on first use. Only for a machine that has a `cpu()`."""
    if fmt not in _kernels:
        with _compiling:
            machine = cpu()
            assert machine is not None
            if fmt not in _kernels:
                _kernels[fmt] = Kernel(fmt, machine)
    return _kernels[fmt]
