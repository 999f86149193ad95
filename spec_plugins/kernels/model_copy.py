"""A copy of a model with quantized linear layers, which shares every other tensor with the original."""

from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spec_plugins import compat, traits
from spec_plugins.errors import ConfigError, UnsupportedError, unknown
from spec_plugins.kernels import quantized
from spec_plugins.kernels.formats import FLOAT_FORMATS

_STRUCTURE = ("_parameters", "_buffers", "_non_persistent_buffers_set")


def quantized_copy(
    model: Any, bits: int = 8, backend: quantized.Backend = "auto", dtype: torch.dtype | None = None
) -> Any:
    """A copy of `model` for inference, with 8-bit or 4-bit linear layers. `model` is left as it is.

    An encoder, and a layer whose input width is no multiple of 32, stay as they are.
    With `dtype`, the copy computes in that
    type, and has its own copy of each tensor that had another.
    """
    if bits not in (8, 4):
        raise ConfigError(f"bits must be 8 or 4, not {bits!r}.")
    if backend not in get_args(quantized.Backend):
        raise unknown("back end", backend, get_args(quantized.Backend))
    model = compat.uncompiled(model)
    name = type(model).__name__
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type == "meta":
        raise UnsupportedError(f"Cannot quantize a {name} that is offloaded or spread over several devices.")
    if getattr(model, "is_quantized", False):
        raise UnsupportedError(f"Cannot make a quantized copy of a {name} that is quantized already.")
    build = quantized.builder(backend, bits, model.device)
    floats = compat.kept_in_float(model)
    spared = {module for path, module in model.named_modules() if path.rpartition(".")[2] in floats}
    weights: dict[Any, Tensor | None] = {
        module: _weight(module) for module in traits.stepped_modules(model) if module not in spared
    }
    layers = {
        module: build(weight, module.bias, bits)
        for module, weight in weights.items()
        if weight is not None and quantized.takes(build, weight)
    }
    return _rebuild(model, layers, dtype).eval()


def _weight(module: nn.Module) -> Tensor | None:
    """The weight of a plain linear layer, as [outer, inner]."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight: Any = module.weight
    if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_FORMATS:
        return None
    return weight if type(module) is nn.Linear else weight.T


def _rebuild(module: nn.Module, done: dict[nn.Module, nn.Module], dtype: torch.dtype | None) -> nn.Module:
    """The same tree of modules with those in `done` swapped in, and nothing that would call back into the original."""
    if module in done:
        return done[module]
    done[module] = twin = object.__new__(type(module))
    # An instance's own `forward` or `generate` is bound to the original, and so are its hooks.
    own = {key: value for key, value in vars(module).items() if not callable(getattr(type(module), key, None))}
    vars(twin).update(own, **vars(nn.Module()))
    vars(twin).update({key: vars(module)[key].copy() for key in _STRUCTURE})
    vars(twin).pop("_compiled_call_impl", None)
    for key, child in module._modules.items():
        twin._modules[key] = None if child is None else _rebuild(child, done, dtype)
    for key, parameter in module.named_parameters(recurse=False):
        if dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype:
            twin._parameters[key] = nn.Parameter(parameter.detach().to(dtype), requires_grad=False)
    return twin
