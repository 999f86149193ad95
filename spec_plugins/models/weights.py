"""Read a model's linear layers for a native program, which then uses their weights in place."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.kernels.formats import FLOAT_FORMATS, Format
from spec_plugins.kernels.graph import ExpertLinear, Linear, Lora, floats
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.products import ThinWeight, TransposedWeight, Weight
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.kernels.quantized_experts import QuantizedExperts
from spec_plugins.kernels.sizes import BAND, GROUP


def is_lora(module: nn.Module) -> bool:
    """Return whether `module` is peft's wrapper around a linear layer."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def linear(module: Any) -> Linear:
    if is_lora(module):
        return linear(module.base_layer)._replace(adapters=_adapters(module))
    if isinstance(module, NativeLinear):
        return Linear(module.native_weight(), _bias(module.bias), input_groups=getattr(module, "input_groups", None))
    if type(module) is Conv1D:
        return Linear(TransposedWeight(_format(module.weight), Operand(module.weight)), _bias(module.bias))
    require(type(module) is nn.Linear, "plain linear layers")
    return matrix(module.weight, module.bias)


def matrix(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """Return the layer with these float parameters."""
    is_thin = len(weight) < BAND or weight.shape[-1] < GROUP
    return Linear((ThinWeight if is_thin else Weight)(_format(weight), Operand(weight)), _bias(bias))


def expert_linear(experts: Any, name: str) -> ExpertLinear:
    """Return one of the two projections of a fused experts module."""
    bias = floats(getattr(experts, f"{name}_bias")) if experts.has_bias else None
    if isinstance(experts, QuantizedExperts):
        stack: Any = experts.stacks[name]
        return ExpertLinear(stack.native_weight(), bias)
    weights = getattr(experts, name)
    operand = Operand(weights)
    require(len(operand.shape) == 3, "a matrix for each expert")
    num_experts, rows, columns = operand.shape
    kind = TransposedWeight if experts.is_transposed else Weight
    return ExpertLinear(kind(_format(weights), operand.view(num_experts * rows, columns)), bias)


def _adapters(layer: Any) -> list[Lora]:
    require(not (layer.disable_adapters and layer.merged), "adapters that are not both merged and disabled")
    if layer.disable_adapters or layer.merged:
        return []
    adapters = []
    for name in layer.active_adapters:
        if name in layer.lora_A and layer.scaling[name]:
            parts = layer.lora_A[name], layer.lora_B[name]
            is_plain = all(type(part) is nn.Linear and part.bias is None for part in parts)
            require(is_plain and name not in layer.lora_variant, "plain LoRA, with no bias and no variant such as DoRA")
            down, up = (ThinWeight(_format(part.weight), Operand(part.weight)) for part in parts)
            adapters.append(Lora(down, up, layer.scaling[name]))
    return adapters


def _format(weight: Tensor) -> Format:
    require(weight.dtype in FLOAT_FORMATS, "weights in float32 or 16 bits")
    return FLOAT_FORMATS[weight.dtype]


def _bias(bias: Tensor | None) -> Operand | None:
    return None if bias is None else floats(bias)
