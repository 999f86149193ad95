"""Compile the kernel in `codegen` for this CPU, and run it on PyTorch's own OpenMP threads.

A second thread pool would spin against PyTorch's between operators, so the kernel borrows that one.
"""

import ctypes
import platform
import sys
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spec_plugins.kernels.formats import FLOAT_FORMATS, GROUP, TILE, Format

_X_BYTES = 1 << 19  # of `x` in one run of the kernel: it has to stay in cache while the weights stream past
_JobArray = ctypes.c_int64 * 8
_compiling = threading.Lock()


@dataclass(frozen=True)
class Cpu:
    """What the kernel needs to know of this machine."""

    lanes: int
    block: int
    has_16_bit_units: bool
    is_amd: bool
    parallel: Any  # GOMP_parallel(function, data, threads, flags)


@cache
def cpu() -> Cpu | None:
    """This machine, or None where the kernel does not run: it needs Linux, AVX2, OpenMP and llvmlite."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return None
    try:
        from llvmlite import binding

        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (ImportError, OSError, AttributeError):
        return None
    features = binding.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    lanes, block = (16, 6) if features.get("avx512f") else (8, 3)
    return Cpu(
        lanes, block, bool(features.get("avx512bf16")), binding.get_host_cpu_name().startswith("znver"), parallel
    )


def fits(outer: int, inner: int) -> bool:
    """Whether the kernel takes a weight of this shape."""
    return outer >= TILE and inner > 0 and inner % GROUP == 0


class Kernel:
    """The compiled product for one weight format."""

    def __init__(self, fmt: Format, machine: Cpu) -> None:
        from llvmlite import binding

        from spec_plugins.kernels.codegen import build

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_default_triple().create_target_machine(
            cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=3, jit=True
        )
        near = fmt in FLOAT_FORMATS.values() and not machine.is_amd  # as measured on Ice Lake and on Zen 3
        module = binding.parse_assembly(build(fmt, machine.lanes, machine.block, near))
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = binding.create_pass_builder(target, tuning)
        passes.getModulePassManager().run(module, passes)
        self._engine = binding.create_mcjit_compiler(module, target)  # owns the machine code
        self._engine.finalize_object()
        self._worker = self._engine.get_function_address("worker")
        self._parallel = machine.parallel

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        """`F.linear` in the dtype of `x`. The weight must be contiguous, on the CPU, as wide as `x`, and `fits`."""
        outer, inner = weight.shape[0], x.shape[-1]
        single = x.dtype is torch.float32  # even a cast that does nothing is felt in a small model's step
        source = (x if single else x.float()).contiguous()
        y = source.new_empty((*x.shape[:-1], outer))
        rows, height = source.numel() // inner, max(24, _X_BYTES // (4 * inner))
        for row in range(0, rows, height):
            job = _JobArray(
                source.data_ptr() + 4 * row * inner,
                weight.data_ptr(),
                0 if scales is None else scales.data_ptr(),
                y.data_ptr() + 4 * row * outer,
                min(height, rows - row),
                outer,
                inner,
            )
            self._parallel(self._worker, job, torch.get_num_threads(), 0)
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
