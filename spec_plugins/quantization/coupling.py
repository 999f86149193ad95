"""Find the quantized layers whose output changes when a pass holds several tokens. Quantizers are too many to list.

Where activations are scaled per tensor, a rejected token moves the logits before it. So each layer is tried: a row must
give the same output beside a small and a large one. Where they are rounded at all, a difference in the last place, such
as any block makes, becomes a whole step of the quantizer.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from spec_plugins.hf.traits import ModelTraits

# The layers of these packages keep the rows of a pass apart, or are handled elsewhere.
_KNOWN = ("bitsandbytes.", "spec_plugins.", "torch.distributed.")
_NUDGES = (1 / 32, -1 / 64)  # relative changes that bfloat16 can hold, and 8 bits cannot
_MIN_OUTPUTS = 32  # fewer outputs might all hide a nudge in their own rounding


class _Tried(NamedTuple):
    weight: int  # the id of the layer's weight when it was tried
    rounds: bool


_passed: WeakKeyDictionary[nn.Module, _Tried] = WeakKeyDictionary()


def unsupported_reason(traits: ModelTraits) -> str | None:
    """Return why a quantized model cannot score a block."""
    method = _foreign_method(traits.model)
    layers = suspects(traits)
    if method and (
        not layers or any(name.endswith("experts") for module in traits.modules for name in module._modules)
    ):
        return f"a target quantized with {getattr(method, 'value', method)} whose layers cannot all be tried"
    for name, layer in layers.items():
        weight = id(layer._parameters.get("weight"))
        if layer not in _passed or _passed[layer].weight != weight:
            try:
                causal = _is_causal(layer, traits)
                rounds = _rounds_activations(layer, traits)
            except (RuntimeError, TypeError, ValueError) as error:
                return (
                    f"the layer {name}, which could not be tried for activations that are scaled per tensor ({error})"
                )
            if not causal:
                return f"activations that are scaled per tensor, as in {name}: a draft would move the logits before it"
            _passed[layer] = _Tried(weight, rounds)
    return None


def rounding_layer(traits: ModelTraits) -> str | None:
    """Return the name of a layer that rounds its activations, in a model that has no `unsupported_reason`."""
    return next((name for name, layer in suspects(traits).items() if _passed[layer].rounds), None)


def suspects(traits: ModelTraits) -> dict[str, nn.Module]:
    """Return the linear layers of quantizers that this package does not know, by name."""
    foreign = _foreign_method(traits.model) is not None
    modules = {module for module in traits.modules if _is_suspect(module, foreign)}
    return {name: module for name, module in traits.model.named_modules() if module in modules} if modules else {}


def _foreign_method(model: Any) -> Any:
    method = getattr(getattr(model.config, "quantization_config", None), "quant_method", None)
    return None if method == "bitsandbytes" else method


def _is_suspect(module: nn.Module, foreign: bool) -> bool:
    """A linear layer, not a wrapper around one, whose weight is no plain float tensor or is another quantizer's."""
    if not {"in_features", "out_features"} <= vars(module).keys():
        return False
    if "base_layer" in module._modules or any("in_features" in vars(child) for child in module.children()):
        return False
    weight = module._parameters.get("weight")
    if any(type(part).__module__.startswith(_KNOWN) for part in (module, weight)):
        return False
    if weight is None or type(weight) not in (nn.Parameter, Tensor):
        return True
    return foreign or not weight.is_floating_point()


@torch.no_grad()
def _is_causal(layer: Any, traits: ModelTraits) -> bool:
    row = _columns(layer, traits).sin().to(traits.dtype)
    small, large = (layer.forward(torch.stack([row, scale * row.flip(0)])[None])[0, 0] for scale in (0.5, 37))
    return torch.equal(small, large)


@torch.no_grad()
def _rounds_activations(layer: Any, traits: ModelTraits) -> bool:
    """Nudge the small values of a row whose large ones set the scales. A layer that rounds does not notice."""
    columns = _columns(layer, traits)
    large = 8.0 * (columns % 16 == 0)
    small = 0.125 * (columns % 16 > 0)
    rows = [0 * large, large + small, *(large + small * (1 + nudge) for nudge in _NUDGES)]
    bias, base, *nudged = layer.forward(torch.stack(rows).to(traits.dtype)[None])[0].float()
    return len(base) >= _MIN_OUTPUTS and any((output - base).norm() < 1e-5 * (base - bias).norm() for output in nudged)


def _columns(layer: Any, traits: ModelTraits) -> Tensor:
    held = (tensor.device for tensor in (*layer.parameters(), *layer.buffers()) if not tensor.is_meta)
    return torch.arange(layer.in_features, device=next(held, traits.input_device))
