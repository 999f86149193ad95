"""Send a pass's linear layers to the best kernel for their row count, without touching the model.

The choice depends on shapes, dtypes and the CPU's features alone, so a call rounds the same way every time.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spec_plugins.config import Kernels
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import LayoutError, Operand
from spec_plugins.kernels.quantized import NativeLinear

MIN_ELEMENTS = 1 << 18  # a smaller weight is multiplied sooner than it is routed
_ONEDNN_MIN_ROWS = 2
_NATIVE_FLAT_ROWS = {8: 11, 16: 16}  # for float32 weights, by the floats in a vector register


def routed(traits: ModelTraits, kernels: Kernels) -> Callable[[], AbstractContextManager[Any]]:
    """Return a context for the model's passes. It acts on the current thread only. LLM.int8 keeps its own rounding."""
    if kernels == "off" or traits.has_llm_int8 or not any(_large_layers(traits)):
        return nullcontext
    return partial(_Router, native.cpu() if kernels == "auto" else None)


def native_rows(cpu: native.Cpu, dtype: torch.dtype) -> float:
    """Past so many rows the time goes into arithmetic, and PyTorch wins wherever the CPU has units for the dtype."""
    if dtype == torch.bfloat16 and cpu.has_bfloat16_units:
        return 12
    return 32 if dtype == torch.float32 else math.inf


def flat_rows(traits: ModelTraits, kernels: Kernels) -> float:
    """Return up to how many rows a CPU pass costs about as much as one."""
    single = traits.model.dtype == torch.float32
    if (cpu := native.cpu()) and (bits := {m.bits for m in traits.modules if isinstance(m, NativeLinear)}):
        return _NATIVE_FLAT_ROWS[cpu.lanes] / (3 if bits == {8} else 7)
    if traits.has_llm_int8:
        return 8
    routed_weights = sum(layer.weight.numel() for layer in _large_layers(traits))
    if kernels != "off" and 2 * routed_weights > sum(each.numel() for each in traits.parameters):
        if kernels == "auto" and (cpu := native.cpu()):
            return _NATIVE_FLAT_ROWS[cpu.lanes] / (1 if single else 2.2)
        if single and _onednn_agrees():
            return 6
    return 2.5


def _large_layers(traits: ModelTraits) -> Iterator[nn.Linear]:
    """Yield those that may be routed. An offloaded or sharded weight is a plain one only during its layer's product."""
    for module in traits.modules if any(device.type == "cpu" for device in traits.devices) else ():
        if (
            isinstance(module, nn.Linear)
            and module.weight.numel() >= MIN_ELEMENTS
            and module.weight.is_floating_point()
        ):
            yield module


class _Router(TorchFunctionMode):
    def __init__(self, cpu: native.Cpu | None) -> None:
        super().__init__()
        self._cpu = cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and not torch.compiler.is_compiling():
            return self._linear(*args)
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _is_routable(x, weight, bias):
            rows, cpu, single = x.numel() // x.shape[-1], self._cpu, x.dtype == torch.float32
            with suppress(LayoutError):
                if cpu and native.fits(*weight.shape) and rows <= native_rows(cpu, x.dtype):
                    return native.kernel(FLOAT_FORMATS[weight.dtype])(x, weight, None, bias)
                if single and rows >= _ONEDNN_MIN_ROWS and _onednn_agrees():
                    return onednn_linear(x, weight, bias)
        return F.linear(x, weight, bias)


def _is_large_cpu_weight(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.layout == torch.strided
    return plain and weight.dtype in FLOAT_FORMATS and weight.dim() == 2 and weight.numel() >= MIN_ELEMENTS


def _is_routable(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _is_large_cpu_weight(weight)
        and type(x) is Tensor
        and x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.dtype == weight.dtype
        and x.dim() >= 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.dtype == x.dtype and bias.shape == weight.shape[:1]))
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator reads a strided bias as if it were contiguous, so it is behind the native boundary too."""
    x = x.contiguous()
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        Operand(tensor)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_agrees() -> bool:
    """The operator is private, and was measured to beat `F.linear` on x86 only."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    weight = torch.arange(64 * 64, dtype=torch.float32, device="cpu").sin().view(64, 64)
    x, bias = weight[:4].cos(), weight[0]
    try:
        return torch.allclose(onednn_linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4)
    except (AttributeError, RuntimeError, TypeError):
        return False
