"""Check that the native runner, which follows a family's description, computes what the model's own forward does.

Both run with float32 activations, whatever the weights' dtype, so that 16-bit rounding hides no difference. The sample
does not depend on the call, so every call of a model gets the same runner.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spec_plugins.errors import describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.blocks import Block
from spec_plugins.kernels.decoder import Decoder, LayerCache
from spec_plugins.kernels.quantized import IntegerLinear
from spec_plugins.probe import samples
from spec_plugins.probe.checks import FLOAT32_TOLERANCE, ROUGH_TOLERANCE, agree
from spec_plugins.probe.stand_in import stand_in

_TOKENS, _WINDOW = 8, 4  # the stand-in's sliding window is short enough for the sample to pass it
_SLICE = 1024  # weight rows that are widened at a time


def mismatch(traits: ModelTraits) -> str | None:
    """Return how the two differ on a few layers of each kind, or None."""
    try:
        ours, own = _both_logits(traits)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it could not be tried on the native runner ({describe(error)})"
    rounds = any(isinstance(module, IntegerLinear) for module in traits.modules)
    if agree(ours, own, ROUGH_TOLERANCE if rounds else FLOAT32_TOLERANCE):
        return None
    return "the native runner gives other logits than its own forward"


def _both_logits(traits: ModelTraits) -> tuple[Tensor, Tensor]:
    model = stand_in(traits, set(), shallow=True)
    if traits.shortest_window and traits.masks_its_window:
        model.config = model.model.config = copy.copy(model.config)
        model.config.sliding_window = _WINDOW
    decoder, positions = Decoder(ModelTraits(model)), torch.arange(_TOKENS, device="cpu")
    layers = decoder.weights.layers
    for linear in (decoder.weights.head, *(each for it in layers for each in (*it.qkv, it.out, *it.gate_up, it.down))):
        linear.weight.keep_float32_inputs()
    embeddings = decoder.embed(torch.tensor(samples.tokens(model, 1, _TOKENS, 0)[0], device="cpu")).float()
    buffers = (embeddings.new_empty((2, 1, heads, _TOKENS, size)) for heads, size, _ in decoder.kv_shapes)
    caches = [LayerCache(keys, values, 0) for keys, values in buffers]
    with _WidenedWeights():
        own = model(inputs_embeds=embeddings[None], use_cache=False, return_dict=True).logits[0]
    return decoder(embeddings, positions, [Block(0, 0, _TOKENS)], caches, range(_TOKENS))[0], own


class _WidenedWeights(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or args[1].dtype is torch.float32:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        y = torch.cat([F.linear(x, rows.float()) for rows in weight.split(_SLICE)], dim=-1)
        return y if bias is None else y + bias
