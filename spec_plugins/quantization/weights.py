"""Read a linear layer's weight however it is kept: as floats, by a quantizer, or offloaded by accelerate."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.hf.traits import is_llm_int8
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.quantized import DequantizingLinear, IntegerLinear, NativeLinear


def quantized_bits(model: nn.Module) -> int | None:
    """The bits of the model's quantized layers, where they are bitsandbytes' or this package's."""
    return min(filter(None, map(_bits, model.modules())), default=None)


def _bits(module: nn.Module) -> int | None:
    if isinstance(module, DequantizingLinear):
        return module.bits
    if type(module).__name__ == "Linear4bit" and type(module).__module__.startswith("bitsandbytes"):
        return 4
    return 8 if is_llm_int8(module) else None


def input_width(module: Any) -> int:
    """The number of a linear layer's input features, or 0 for any other module."""
    return module.nx if type(module) is Conv1D else vars(module).get("in_features", 0)


def float_weight(module: Any, dtype: torch.dtype) -> Tensor | None:
    """The weight of a plain or 8-bit linear layer, as [N, K]. That of an 8-bit one is widened to `dtype`."""
    if isinstance(module, DequantizingLinear):
        return module.dequantized()
    if is_llm_int8(module):  # the scales move from the weight to the state at the first pass
        scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        return module.weight.data if scales is None else (module.weight.data * (scales[:, None] / 127)).to(dtype)
    if type(module) not in (nn.Linear, Conv1D):
        return None
    if type(module.weight) is not nn.Parameter or module.weight.dtype not in FLOAT_FORMATS:
        return None
    if module.weight.layout is not torch.strided:
        return None
    return module.weight if type(module) is nn.Linear else module.weight.T


def saved_layer(weight: Any, bias: Tensor | None, bits: int, buffers: Mapping[str, Tensor]) -> nn.Module:
    """Return the native layer for a float `weight` whose rounded `buffers` are known."""
    rounded = buffers["codes"], buffers["scales"]
    if "input_scales" in buffers:
        return IntegerLinear(weight, bias, bits, buffers["input_scales"], rounded)
    return NativeLinear(weight, bias, bits, rounded)


def at_hand(module: nn.Module) -> AbstractContextManager[Any]:
    """A context in which the module's own tensors are in memory, even if they are offloaded."""
    if not getattr(getattr(module, "_hf_hook", None), "offload", False):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
