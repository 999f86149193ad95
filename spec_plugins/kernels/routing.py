"""Send an eager pass's operators to kernels on which a position's result does not depend on what shares the pass.

The model is not touched. A layer's kernel follows from its weight and the CPU, and never from the number of rows.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spec_plugins.config import Kernels
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import attention, native
from spec_plugins.kernels.eager_products import MIN_ELEMENTS, EagerProducts, check_linear, grouped_mm
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import LayoutError, Operand, require
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.utils.function_mode import FunctionMode

_NATIVE_FLAT_ROWS = {4: 8, 8: 11, 16: 16}  # for float32 weights, by the floats in a vector register
_RESHAPE = Tensor.reshape


def routed(traits: ModelTraits, kernels: Kernels) -> Callable[[], AbstractContextManager[Any]]:
    """Return a context for the model's passes. It acts on the current thread only. LLM.int8 keeps its own rounding."""
    if kernels == "off" or traits.has_llm_int8 or not any(device.type == "cpu" for device in traits.devices):
        return nullcontext
    if kernels == "auto" and native.cpu():
        return partial(_NativeRouter, EagerProducts(traits.parameters))
    return _OneDnnRouter


def flat_rows(traits: ModelTraits, kernels: Kernels) -> float:
    """Return up to how many rows a CPU pass costs about as much as one."""
    single = traits.dtype == torch.float32
    cpu = native.cpu()
    layer = next((module for module in traits.modules if isinstance(module, NativeLinear)), None) if cpu else None
    if cpu and layer:
        gain = (2.5 if cpu.dot != "maddubs" else 1.3) if layer.rounds_inputs else 1
        return gain * _NATIVE_FLAT_ROWS[cpu.lanes] / (3 if layer.bits == 8 else 7)
    if traits.has_llm_int8:
        return 8
    weights = (module.weight for module in traits.modules if isinstance(module, nn.Linear))
    sizes = (weight.numel() for weight in weights if weight.is_floating_point())
    routed_weights = sum(size for size in sizes if size >= MIN_ELEMENTS)
    if kernels != "off" and 2 * routed_weights > sum(parameter.numel() for parameter in traits.parameters):
        if kernels == "auto" and cpu:
            return _NATIVE_FLAT_ROWS[cpu.lanes] / (1 if single else 2.2)
        if single and _onednn_agrees():
            return 6
    return 2.5


class _NativeRouter(FunctionMode):
    """Routes one pass. Every operator comes through here, so the path for those that are not replaced must be fast."""

    def __init__(self, bound: EagerProducts) -> None:
        self._replacements: dict[Any, Callable[..., Any]] = dict(_REPLACEMENTS)
        self._replacements |= {F.linear: bound.linear, torch.addmm: bound.addmm}
        self._replacements[F.scaled_dot_product_attention] = partial(_attention, attention.EagerAttention())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = self._replacements.get(func)
        if replacement is None:
            if func is _RESHAPE and compat.is_repeating_kv() and _is_plain_inference(args[0]):
                return args[0][:, :, 0]
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and compat.has_grouped_keys(args):
            kwargs = kwargs | {"enable_gqa": True}
        if _is_plain_inference(*args, *kwargs.values()):
            try:
                return replacement(*args, **kwargs)
            except (LayoutError, TypeError):
                pass  # PyTorch's own operator takes any other arguments, or says what is wrong with them
        return func(*args, **kwargs)


class _OneDnnRouter(FunctionMode):
    """Where the kernels do not run, oneDNN at least keeps a float32 pass over a few rows cheap."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _is_plain_inference(*args) and args[1].numel() >= MIN_ELEMENTS:
            with suppress(LayoutError):
                check_linear(*args)
                if args[0].dtype is torch.float32 and args[0].shape[:-1].numel() > 1 and _onednn_agrees():
                    return onednn_linear(*args)
        return func(*args, **(kwargs or {}))


def _is_plain_inference(*arguments: Any) -> bool:
    for arg in arguments:
        if isinstance(arg, Tensor) and not (
            type(arg) in (Tensor, nn.Parameter) and arg.is_cpu and arg.layout is torch.strided and not arg.is_nested
        ):
            return False
    is_traced = torch.compiler.is_compiling() or compat.has_dispatch_mode()  # a trace would not see native code
    return not (is_traced or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _attention(
    attend: attention.EagerAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(not dropout_p and query.dtype is key.dtype, "no dropout, and one dtype")
    require(enable_gqa or query.shape[:-2] == key.shape[:-2], "a key head for each query head")
    return attend(query, key, value, attn_mask, is_causal, scale)


# PyTorch's own activations give the last few values of each thread's share to scalar code, which rounds differently.
# Its `exp`, `erf` and `tanh` treat all values alike.
def _sigmoid(x: Tensor) -> Tensor:
    return _widened(x).neg().exp_().add_(1).reciprocal_().to(x.dtype)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    wide = _widened(x)
    y = wide / wide.neg().exp_().add_(1)
    return x.copy_(y) if inplace else y.to(x.dtype)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), "a known approximation")
    wide = _widened(x)
    if approximate == "none":
        inner = (wide * math.sqrt(0.5)).erf_()
    else:
        inner = (wide * wide).mul_(0.044715).add_(1).mul_(wide).mul_(math.sqrt(2 / math.pi)).tanh_()
    return inner.add_(1).mul_(0.5).mul_(wide).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    require(x.dtype in FLOAT_FORMATS, "floats")
    return x.float()


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch._grouped_mm: grouped_mm,
    F.silu: _silu,
    F.gelu: _gelu,
    torch.sigmoid: _sigmoid,
    Tensor.sigmoid: _sigmoid,
}


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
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
    x = weight[:4].cos()
    bias = weight[0]
    try:
        return torch.allclose(onednn_linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4)
    except (AttributeError, RuntimeError, TypeError):
        return False
