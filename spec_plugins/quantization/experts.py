"""Quantize one of transformers' fused experts modules. Each of its two projections becomes one stacked layer."""

from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf import compat
from spec_plugins.kernels import products
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.quantized import IntegerLinear, NativeLinear
from spec_plugins.kernels.quantized_experts import PROJECTIONS, QuantizedExperts, stacked
from spec_plugins.quantization import equalization, weights
from spec_plugins.quantization.disk_copy import Rounded


def is_quantizable(module: Any) -> bool:
    """Return whether `module` is gated experts in floats, with nothing but its projections and their biases."""
    if not compat.is_fused_experts(module) or not set(module._modules) <= {"act_fn"} or module._buffers:
        return False
    names = {*PROJECTIONS, *(f"{name}_bias" for name in PROJECTIONS if module.has_bias)}
    parameters = {name: parameter for name, parameter in module._parameters.items() if parameter is not None}
    if parameters.keys() != names or not all(type(parameter) is nn.Parameter for parameter in parameters.values()):
        return False
    matrices = (parameters[name].mT if module.is_transposed else parameters[name] for name in PROJECTIONS)
    return all(matrix.dtype in FLOAT_FORMATS and products.fits(*matrix.shape[1:]) for matrix in matrices)


def quantized_experts(module: Any, bits: int, rounds_inputs: bool, saved: Rounded | None) -> QuantizedExperts:
    """`saved` has the buffers of an earlier result."""
    layers = []
    with weights.at_hand(module):
        for name in PROJECTIONS:
            weight = stacked(getattr(module, name), module.is_transposed)
            if saved is None:
                layers.append(stacked_layer(weight, bits, rounds_inputs))
            else:
                own = {key.rpartition(".")[2]: buffer for key, buffer in saved.items() if f".{name}." in key}
                layers.append(weights.saved_layer(weight, None, bits, own))
        return QuantizedExperts(module, *layers)


def stacked_layer(weight: Tensor, bits: int, rounds_inputs: bool) -> nn.Module:
    """A few tokens reach too few experts to show the sizes of their inputs, so those count as equal."""
    if not rounds_inputs or weight.shape[1] < products.MIN_INTEGER_WIDTH:
        return NativeLinear(weight, None, bits)
    sizes = torch.ones(weight.shape[1], device=weight.device)
    is_rounded = equalization.is_rounded_already(weight, bits)
    return IntegerLinear(weight, None, bits, sizes if is_rounded else equalization.input_scales(weight, sizes, bits))
