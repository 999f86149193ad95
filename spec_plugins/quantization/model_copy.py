"""Give a model quantized linear layers: in a copy that shares every other tensor with it, or in place."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.errors import ConfigError, UnsupportedError, unknown
from spec_plugins.hf import compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import quantized
from spec_plugins.quantization import weights

Model = TypeVar("Model", bound=nn.Module)

_STRUCTURE = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_INSTEAD = "Draft with 'ngram' or a smaller model instead."


def quantized_copy(
    model: Any,
    bits: int | None = None,
    backend: quantized.Backend = "auto",
    dtype: torch.dtype | None = None,
    *,
    reuse: dict[Any, Any] | None = None,
) -> Any:
    """A copy of `model` for inference, with 8-bit or 4-bit linear layers. `model` is left as it is.

    `bits` is 8 by default, and 4 on CUDA or for a model that has 8. With `dtype`, the copy computes in that type,
    and has its own copy of each tensor that had another. Its `quantized_bits` says what it has.

    Copies that are given the same `reuse`, at first an empty dict, share the layers whose weights have not changed.
    """
    model = compat.uncompiled(model)
    layers = dict(_quantized_layers(model, bits, backend, reuse=reuse))
    if not layers and any(hasattr(weight, "__tensor_flatten__") for weight in model.parameters()):  # as torchao's
        raise _from_another_quantizer(model)
    twin = _rebuild(model, layers, dtype).eval()
    if any(parameter.is_meta for parameter in twin.parameters()):
        raise UnsupportedError(f"Cannot quantize a {type(model).__name__} whose offloaded weights cannot be read.")
    vars(twin)["quantized_bits"] = _cheaper_bits(model, bits)
    return twin


def quantize(model: Model, bits: int = 8) -> Model:
    """Round the weights of `model`'s linear layers to 8 or 4 bits, and free the float ones. Returns `model`.

    This changes the model's output, and cannot be undone. Speculation is then exact for the model as it now is.
    The output layer stays as it is, since its rounding errors fall straight on the logits.
    """
    inner = compat.uncompiled(model)
    if ModelTraits(inner).is_offloaded:
        raise UnsupportedError("Cannot quantize an offloaded model in place. Use quantized_copy.")
    if any(hasattr(module, "base_layer") for module in inner.modules()):
        raise UnsupportedError("Cannot quantize a model with peft adapters in place. Call merge_and_unload() first.")
    places = [(parent, key) for parent in inner.modules() for key in parent._modules]
    for old, new in _quantized_layers(inner, bits, "auto", spare=inner.get_output_embeddings()):
        for parent, key in places:
            if parent._modules[key] is old:
                setattr(parent, key, new)
        vars(new)["saved_transposed"] = isinstance(old, Conv1D)
        old._parameters.clear()  # frees a layer at a time
    vars(inner)["quantized_bits"] = bits
    return model


def _quantized_layers(
    model: Any,
    bits: int | None,
    backend: quantized.Backend,
    spare: nn.Module | None = None,
    reuse: dict[Any, Any] | None = None,
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """An encoder's layers, peft's adapters, and layers whose input width is no multiple of 32 are left out."""
    if backend not in get_args(quantized.Backend):
        raise unknown("back end", backend, get_args(quantized.Backend))
    bits, dtype, traits = _cheaper_bits(model, bits), model.dtype, ModelTraits(model)
    if traits.is_sharded or len(traits.devices) > 1:
        raise UnsupportedError(f"Cannot quantize a {type(model).__name__} that runs on several devices or processes.")
    build = quantized.builder(backend, bits, traits.input_device)
    floats = compat.kept_in_float(model)
    spared = {spare, *(module for path, module in model.named_modules() if path.rpartition(".")[2] in floats)}
    wrappers: list[Any] = [module for module in model.modules() if "base_layer" in module._modules]
    merged = {wrapper.base_layer: list(getattr(wrapper, "merged_adapters", ())) for wrapper in wrappers}
    spared |= {part for wrapper in wrappers for part in wrapper.modules()} - merged.keys()
    modules: list[Any] = [module for module in traits.decoder_modules if module not in spared]
    earlier = {} if reuse is None else {module: reuse.pop(module) for module in list(reuse)}
    for module in (module for module in modules if not module._modules):
        version = build, bits, merged.get(module) or [], fingerprints.of_layer(module)
        held, layer = earlier.pop(module, (None, None))
        if held != version:
            layer = _quantized_layer(module, build, bits, dtype)
        if layer is not None:
            if reuse is not None:
                reuse[module] = version, layer
            yield module, layer


def _quantized_layer(module: Any, build: quantized.Builder, bits: int, dtype: torch.dtype) -> nn.Module | None:
    with weights.at_hand(module):
        weight = weights.float_weight(module, dtype)
        return build(weight, module.bias, bits) if weight is not None and quantized.supports(build, weight) else None


def _cheaper_bits(model: Any, bits: int | None) -> int:
    if bits not in (None, 8, 4):
        raise ConfigError(f"bits must be 8 or 4, not {bits!r}.")
    name, held = type(model).__name__, weights.quantized_bits(model)
    if held is None and getattr(model, "is_quantized", False):
        raise _from_another_quantizer(model)
    if held == 4:
        raise UnsupportedError(f"No cheaper copy exists of a {name} that has 4-bit weights already. {_INSTEAD}")
    if held == bits == 8:
        raise UnsupportedError(f"An 8-bit copy is no cheaper than a {name} that has 8-bit weights already. Use bits=4.")
    return bits or (4 if held or ModelTraits(model).input_device.type == "cuda" else 8)


def _from_another_quantizer(model: Any) -> UnsupportedError:
    return UnsupportedError(f"Cannot read the weights of a {type(model).__name__} from another quantizer. {_INSTEAD}")


def _rebuild(module: nn.Module, done: dict[nn.Module, nn.Module], dtype: torch.dtype | None) -> nn.Module:
    """The same tree of modules with those in `done` swapped in, and nothing that would call back into the original."""
    if module in done:
        return done[module]
    done[module] = twin = object.__new__(type(module))
    # An instance's own `forward` or `generate` is bound to the original, and so are its hooks.
    own = {key: value for key, value in vars(module).items() if not callable(getattr(type(module), key, None))}
    vars(twin).update(own, **vars(nn.Module()))
    with weights.at_hand(module):
        vars(twin).update({key: vars(module)[key].copy() for key in _STRUCTURE})
    for key in ("_compiled_call_impl", "_hf_hook", "_old_forward", "hf_device_map"):
        vars(twin).pop(key, None)
    for key, child in module._modules.items():
        twin._modules[key] = None if child is None else _rebuild(child, done, dtype)
    for key, parameter in list(twin.named_parameters(recurse=False)):
        if dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype:
            twin._parameters[key] = nn.Parameter(parameter.detach().to(dtype), requires_grad=False)
    return twin
