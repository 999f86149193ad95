"""Give a model quantized linear layers: in a copy that shares every other tensor with it, or in place."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar, get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from spec_plugins.errors import ConfigError, UnsupportedError, unknown
from spec_plugins.hf import compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native, quantized
from spec_plugins.kernels.products import MIN_INTEGER_WIDTH
from spec_plugins.kernels.quantized_experts import QuantizedExperts
from spec_plugins.quantization import equalization, experts, k_quants, weights
from spec_plugins.quantization.disk_copy import DiskCopy, Rounded, files_to_keep

Model = TypeVar("Model", bound=nn.Module)

_STRUCTURE = ("_parameters", "_buffers", "_non_persistent_buffers_set")
# A copy drops these. Without the last one, transformers installs its hooks anew when asked for hidden states.
_ABOUT_HOOKS = ("_compiled_call_impl", "_hf_hook", "_old_forward", "hf_device_map", "_output_capturing_hooks_installed")
_HOOK_TABLES = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]
_INSTEAD = "Draft with 'ngram' or a smaller model instead."


def quantized_copy(
    model: Any,
    bits: int | None = None,
    backend: quantized.Backend = "auto",
    dtype: torch.dtype | None = None,
    *,
    reuse: dict[Any, Any] | None = None,
    round_inputs: bool | None = None,
    on_disk: bool | None = False,
    only_if_fast: bool = False,
) -> Any:
    """A copy of `model` for inference, with 8-bit or 4-bit linear layers. `model` is left as it is.

    `bits` is 8 by default, and 4 on CUDA or for a model that has 8. With `dtype`, the copy computes in that type,
    and has its own copy of each tensor that had another. Its `quantized_bits` says what it has.
    `round_inputs` is as in `quantize`.

    Copies that are given the same `reuse`, at first an empty dict, share the layers whose weights have not changed.
    With `on_disk`, a large copy for the "native" back end is kept in the cache folder for the next process. With
    None, that happens only if the environment variable SPEC_PLUGINS_DISK_COPIES asks for it.
    With `only_if_fast`, it returns None where the device has no operator for the weights, so that a copy would have to
    widen them for every product.
    """
    model = compat.uncompiled(model)
    device = ModelTraits(model).input_device
    if only_if_fast and quantized.builder(backend, _cheaper_bits(model, bits), device) is quantized.DequantizingLinear:
        return None
    num_files = files_to_keep(on_disk) if backend == "native" and native.cpu() else 0
    disk = DiskCopy.of(model, num_files, _cheaper_bits(model, bits), round_inputs) if num_files else None
    saved = disk.read() if disk else {}
    layers = dict(_quantized_layers(model, bits, backend, round_inputs, saved, reuse=reuse))
    if disk and not saved:
        disk.write(layers)
    if not layers and any(hasattr(weight, "__tensor_flatten__") for weight in model.parameters()):  # as torchao's
        raise _from_another_quantizer(model)
    twin = _rebuild(model, layers, dtype).eval()
    if any(parameter.is_meta for parameter in twin.parameters()):
        raise UnsupportedError(f"Cannot quantize a {type(model).__name__} whose offloaded weights cannot be read.")
    vars(twin)["quantized_bits"] = _cheaper_bits(model, bits)
    return twin


def quantize(model: Model, bits: int = 8, *, round_inputs: bool | None = None) -> Model:
    """Round the weights of `model`'s linear layers and experts to 8 or 4 bits, and free the float ones. Returns it.

    This changes the model's output, and cannot be undone. Speculation is then exact for the model as it now is.

    With `round_inputs`, the CPU kernels round each layer's input to 8 bits too, and multiply integers. That is the
    default for a 16-bit model, whose activations are about as coarse already, and for 4 bits. Those then have the
    types of a Q4_K_M file. Otherwise the output layer stays as it is, since its errors fall straight on the logits.
    """
    inner = compat.uncompiled(model)
    if ModelTraits(inner).is_offloaded:
        raise UnsupportedError("Cannot quantize an offloaded model in place. Use quantized_copy.")
    if any(hasattr(module, "base_layer") for module in inner.modules()):
        raise UnsupportedError("Cannot quantize a model with peft adapters in place. Call merge_and_unload() first.")
    device = ModelTraits(inner).input_device
    build = quantized.builder("auto", _cheaper_bits(inner, bits), device)
    if build is quantized.DequantizingLinear:
        cause = f"{device} has no fast operator for {bits} bits"
        warnings.warn(f"Quantizing saves memory here, and makes the model slower: {cause}.", stacklevel=2)
    places = [(parent, key) for parent in inner.modules() for key in parent._modules]
    if bits == 4 and build is quantized.NativeLinear and round_inputs is not False:
        layers = _k_quant_layers(inner)
    else:
        layers = _quantized_layers(inner, bits, "auto", round_inputs, {}, spare=inner.get_output_embeddings())
    for old, new in layers:
        for parent, key in places:
            if parent._modules[key] is old:
                setattr(parent, key, new)
        vars(new).update({name: value for name, value in vars(old).items() if name in _HOOK_TABLES})
        vars(new)["saved_transposed"] = isinstance(old, Conv1D) or getattr(old, "saved_transposed", False)
        old._parameters.clear()  # frees a layer at a time
    vars(inner)["quantized_bits"] = bits
    return model


def _quantized_layers(
    model: Any,
    bits: int | None,
    backend: quantized.Backend,
    round_inputs: bool | None,
    saved: Mapping[nn.Module, Rounded],
    spare: nn.Module | None = None,
    reuse: dict[Any, Any] | None = None,
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Layers whose input width is no multiple of 32 are left out."""
    if backend not in get_args(quantized.Backend):
        raise unknown("back end", backend, get_args(quantized.Backend))
    bits = _cheaper_bits(model, bits)
    traits = ModelTraits(model)
    dtype = traits.dtype
    build = quantized.builder(backend, bits, traits.input_device)
    modules = _candidates(traits, spare, with_experts=build is quantized.NativeLinear)
    mixtures = {module for module in modules if experts.is_quantizable(module)}
    wrappers = _wrappers(model)
    merged = {wrapper.base_layer: list(getattr(wrapper, "merged_adapters", ())) for wrapper in wrappers}
    earlier = {} if reuse is None else {module: reuse.pop(module) for module in list(reuse)}
    rounds = build is quantized.NativeLinear and (dtype != torch.float32 if round_inputs is None else round_inputs)
    rounds = rounds and not traits.is_offloaded  # the copy that finds the scales would hold all weights at once
    wide = {module for module in modules if rounds and weights.input_width(module) >= MIN_INTEGER_WIDTH}
    # Input scales depend on all of the model's weights. Adapters are left out, so that switching one changes none.
    twins: dict[nn.Module, nn.Module] = {}
    bare = _without_adapters(model, wrappers, twins) if wide else None
    whole = bare and (fingerprints.contents(bare), list(merged.values()))
    sizes = cache(lambda: equalization.input_sizes(bare, {module: twins[module] for module in wide}))
    for module in modules:
        context = whole if module in wide else module in mixtures and rounds
        version = build, bits, merged.get(module) or [], fingerprints.of_layer(module), context
        held, layer = earlier.pop(module, (None, None))
        if held != version and module in mixtures:
            layer = experts.quantized_experts(module, bits, rounds, saved.get(module))
        elif held != version and module in saved:
            layer = weights.saved_layer(weights.float_weight(module, dtype), module.bias, bits, saved[module])
        elif held != version:
            layer = _quantized_layer(module, build, bits, dtype, sizes().get(module) if module in wide else None)
        if held != version and (module in wide or (module in mixtures and sizes.cache_info().currsize)):
            twins[module]._parameters.clear()  # so that `quantize` frees a layer at a time
        if layer is not None:
            if reuse is not None:
                reuse[module] = version, layer
            yield module, layer


def _k_quant_layers(model: Any) -> Iterator[tuple[nn.Module, nn.Module]]:
    traits = ModelTraits(model)
    modules = _candidates(traits, None, with_experts=True)
    twins: dict[nn.Module, nn.Module] = {}
    twin = _rebuild(model, twins, None).eval()
    sizes = equalization.input_sizes(twin, {module: twins[module] for module in modules if weights.input_width(module)})
    for module in twins.values():
        module._parameters.clear()  # so that `quantize` frees a layer at a time
    return k_quants.block_layers(traits, modules, sizes)


def _candidates(traits: ModelTraits, spare: nn.Module | None, with_experts: bool) -> list[Any]:
    """Return the modules that may be quantized: not `spare`, an encoder's layers, routers, or peft's adapters."""
    model = traits.model
    if traits.is_sharded or len(traits.devices) > 1:
        raise UnsupportedError(f"Cannot quantize a {type(model).__name__} that runs on several devices or processes.")
    floats = compat.kept_in_float(model)
    spared = {spare, *(module for path, module in model.named_modules() if path.rpartition(".")[2] in floats)}
    for module in model.modules():
        if type(module).__name__.endswith("Router") or (isinstance(module, QuantizedExperts) and not with_experts):
            spared.update(module.modules())
    wrappers = _wrappers(model)
    bases = {wrapper.base_layer for wrapper in wrappers}
    spared |= {part for wrapper in wrappers for part in wrapper.modules()} - bases

    def is_layer(module: nn.Module) -> bool:
        return (with_experts and module not in bases) if experts.is_quantizable(module) else not module._modules

    return [module for module in traits.decoder_modules if module not in spared and is_layer(module)]


def _wrappers(model: Any) -> list[Any]:
    """Return peft's."""
    return [module for module in model.modules() if "base_layer" in module._modules]


def _quantized_layer(
    module: Any, build: quantized.Builder, bits: int, dtype: torch.dtype, input_sizes: torch.Tensor | None
) -> nn.Module | None:
    with weights.at_hand(module):
        weight = weights.float_weight(module, dtype)
        if weight is None or not quantized.supports(build, weight):
            return None
        if input_sizes is None or equalization.is_rounded_already(weight, bits):
            return build(weight, module.bias, bits)
        return quantized.IntegerLinear(weight, module.bias, bits, equalization.input_scales(weight, input_sizes, bits))


def _without_adapters(model: Any, wrappers: list[Any], twins: dict[nn.Module, nn.Module]) -> Any:
    """Return a copy that shares the model's tensors. `twins` gains the copy's modules, keyed by the model's."""
    for wrapper in wrappers:
        twins[wrapper] = _rebuild(wrapper.base_layer, twins, None)
    return _rebuild(model, twins, None).eval()


def _cheaper_bits(model: Any, bits: int | None) -> int:
    if bits not in (None, 8, 4):
        raise ConfigError(f"bits must be 8 or 4, not {bits!r}.")
    name = type(model).__name__
    held = weights.quantized_bits(model)
    if held is None and getattr(model, "is_quantized", False):
        raise _from_another_quantizer(model)
    if held and held < 8:
        raise UnsupportedError(f"No cheaper copy exists of a {name} that has {held}-bit weights already. {_INSTEAD}")
    if held == bits == 8:
        raise UnsupportedError(f"An 8-bit copy is no cheaper than a {name} that has 8-bit weights already. Use bits=4.")
    return bits or (4 if held or ModelTraits(model).input_device.type == "cuda" else 8)


def _from_another_quantizer(model: Any) -> UnsupportedError:
    return UnsupportedError(f"Cannot read the weights of a {type(model).__name__} from another quantizer. {_INSTEAD}")


def _rebuild(module: nn.Module, done: dict[nn.Module, nn.Module], dtype: torch.dtype | None) -> nn.Module:
    """Copy a tree of modules, with those in `done` swapped in. Nothing in the copy calls back into the original."""
    if module in done:
        return done[module]
    done[module] = twin = object.__new__(type(module))
    # An instance's own `forward` or `generate` is bound to the original, and so are its hooks.
    own = {key: value for key, value in vars(module).items() if not callable(getattr(type(module), key, None))}
    vars(twin).update(own, **vars(nn.Module()))
    with weights.at_hand(module):
        vars(twin).update({key: vars(module)[key].copy() for key in _STRUCTURE})
    for key in _ABOUT_HOOKS:
        vars(twin).pop(key, None)
    for key, child in module._modules.items():
        twin._modules[key] = None if child is None else _rebuild(child, done, dtype)
    for key, parameter in list(twin.named_parameters(recurse=False)):
        if dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype:
            twin._parameters[key] = nn.Parameter(parameter.detach().to(dtype), requires_grad=False)
    return twin
