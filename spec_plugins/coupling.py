"""Find quantized layers in which one position's output depends on the others in its pass.

That is so wherever activations are scaled per tensor, and then a rejected token moves the logits before it. There
are too many quantizers to list, so each layer is tried: a row must give the same output beside a small and a large one.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from spec_plugins import traits

_KNOWN = ("bitsandbytes.", "spec_plugins.", "torch.distributed.")  # they couple nothing, or are dealt with
_passed: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()  # with the id of the weight that each had


def obstacle(model: Any) -> str | None:
    """Why a quantized `model` cannot score a block, if it cannot."""
    method = getattr(getattr(model.config, "quantization_config", None), "quant_method", None)
    foreign = method is not None and method != "bitsandbytes"
    layers = {name: module for name, module in model.named_modules() if _is_suspect(module, foreign)}
    if foreign and (not layers or any(name.endswith("experts") for name, _ in model.named_modules())):
        return f"a target quantized with {getattr(method, 'value', method)} whose layers cannot all be tried"
    for name, layer in layers.items():
        weight = id(layer._parameters.get("weight"))
        if _passed.get(layer) != weight:
            try:
                causal = _is_causal(layer, model)
            except (RuntimeError, TypeError, ValueError) as error:
                return (
                    f"the layer {name}, which could not be tried for activations that are scaled per tensor ({error})"
                )
            if not causal:
                return f"activations that are scaled per tensor, as in {name}: a draft would move the logits before it"
            _passed[layer] = weight
    return None


def _is_suspect(module: nn.Module, foreign: bool) -> bool:
    """A linear layer, not a wrapper around one, whose weight is no plain float tensor or is another quantizer's."""
    wraps = hasattr(module, "base_layer") or any("in_features" in vars(child) for child in module.children())
    if wraps or not {"in_features", "out_features"} <= vars(module).keys():
        return False
    weight = module._parameters.get("weight")
    if any(type(each).__module__.startswith(_KNOWN) for each in (module, weight)):
        return False
    if weight is None or type(weight) not in (nn.Parameter, Tensor):
        return True
    return foreign or not weight.is_floating_point()


@torch.no_grad()
def _is_causal(layer: Any, model: Any) -> bool:
    held = (tensor.device for tensor in (*layer.parameters(), *layer.buffers()) if not tensor.is_meta)
    row = torch.arange(layer.in_features, device=next(held, traits.input_device(model))).sin().to(model.dtype)
    small, large = (layer.forward(torch.stack([row, scale * row.flip(0)])[None])[0, 0] for scale in (0.5, 37))
    return torch.equal(small, large)
