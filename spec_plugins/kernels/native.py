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
            self._words.extend((words[0], 0, *words[1:], *[0] * (WIDTH - 1 - len(words))))

    def run(self) -> None:
        require(self._words, "something to run")
        for operand in self._held.values():
            operand.check_unmoved()
        machine, module = _runner()
        words = self._words[:]  # with counters at zero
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
        require(M <= MAX_ROWS and fits(N, K), "a product of another size")
        weight_layout, scales_layout = layouts(self._format, N, K)
        require((scales is None) == (scales_layout is None), "scales with integer weights, and only then")
        stored = weight.expect(*weight_layout), scales.expect(*scales_layout) if scales and scales_layout else 0
        chunk = BAND * max(2, -(-N // (BAND * _CLAIMS * torch.get_num_threads())))
        return self._product, packed, *stored, y.expect(torch.float32, M, N), M, N, K, chunk

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        """`F.linear` in the dtype of `x`, or a `LayoutError`."""
        require(x.dim() and weight.dim() and x.shape[-1] and x.is_floating_point(), "float rows")
        N, K = weight.shape[0], x.shape[-1]
        single = x.dtype is torch.float32  # even a cast that does nothing is felt in a small model's step
        source = (x if single else x.float()).contiguous()
        M, height = source.numel() // K, min(MAX_ROWS, max(32, _X_BYTES // (32 * K) * 8))
        stored = Operand(weight), None if scales is None else Operand(scales)
        y = source.new_empty((*x.shape[:-1], N))
        if M:
            inputs, outputs, buffer = map(Operand, (source, y, source.new_empty((min(M, height), K))))
            calls = []
            for row in range(0, M, height):
                count = min(height, M - row)
                packed = buffer.view(count, K)
                calls.append(self.pack(inputs.view(count, K, start=row * K), packed))
                calls.append(self.product(packed, *stored, outputs.view(count, N, start=row * N)))
            Program(calls).run()
        if bias is not None:
            y += bias
        return y if single else y.to(x.dtype)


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
