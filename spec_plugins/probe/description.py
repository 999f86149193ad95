"""Check that the native runner, which runs a builder's program, computes what the model's own forward does.

Every layer's mask, rotation and activation is compared with the program's. Then the layers run, as far as it takes to
meet each kind of layer, and each is compared by itself: in the logits, one layer's fault may pass for rounding.

Both run with float32 activations, whatever the weights' dtype, so that 16-bit rounding hides no difference. The sample
does not depend on the call, so every call of a model gets the same runner.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.errors import describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.quantized import IntegerLinear
from spec_plugins.models.decoder import Decoder
from spec_plugins.probe import samples
from spec_plugins.probe.checks import FLOAT32_TOLERANCE, ROUGH_TOLERANCE, agree
from spec_plugins.probe.stand_in import stand_in
from spec_plugins.utils.function_mode import FunctionMode

_TOKENS = 8
_WINDOW = 4  # the stand-in's sliding window is short enough for the sample to pass it
_SLICE = 1024  # weight rows that are widened at a time
_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def mismatch(traits: ModelTraits) -> str | None:
    """Return how the two differ, or None."""
    try:
        return _structural_mismatch(traits) or _numerical_mismatch(traits)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it could not be tried on the native runner ({describe(error)})"


def _structural_mismatch(traits: ModelTraits) -> str | None:
    """Run the model with layers that compute nothing, and only note what they are given."""
    model = _with_short_window(traits, shallow=False)
    decoder = Decoder(ModelTraits(model))
    given: list[dict[str, Any]] = []

    def note(hidden: Tensor, **inputs: Any) -> Tensor:
        given.append(inputs)
        return hidden

    for layer in model.model.layers:
        layer.forward = note
    hidden = torch.zeros((1, _TOKENS, decoder.width), device="cpu")
    model.model(inputs_embeds=hidden, use_cache=False)
    if len(given) != len(decoder.attentions):
        return "the native runner would run another number of layers than its own forward"

    positions = torch.arange(_TOKENS, device="cpu")
    distances = positions[:, None] - positions
    values = torch.linspace(-12, 12, 97, device="cpu")
    steps = zip(model.model.layers, decoder.attentions, decoder.builder.activations, given, strict=False)
    for index, (layer, described, (activation, operator), inputs) in enumerate(steps):
        visible = (distances >= 0) & (distances < (described.window or _TOKENS))
        mask = distances >= 0 if inputs["attention_mask"] is None else inputs["attention_mask"][0, 0]
        rotation = None if described.rope is None else model.model.rotary_emb(hidden, positions[None], *described.rope)
        agreements = {
            "mask": layer.self_attn.is_causal and torch.equal(mask if mask.dtype is torch.bool else mask == 0, visible),
            "rotation": rotation is None or all(map(torch.equal, rotation, inputs["position_embeddings"])),
            "activation": torch.allclose(activation(values.clone()), _ACTIVATIONS[operator](values), atol=2e-6),
        }
        for part, agrees in agreements.items():
            if not agrees:
                return f"layer {index} has another {part} than the native runner would give it"
    return None


def _numerical_mismatch(traits: ModelTraits) -> str | None:
    model = _with_short_window(traits, shallow=True)
    decoder = Decoder(ModelTraits(model), rounds_inputs=False)
    embeddings = decoder.embed(samples.tokens(model, 1, _TOKENS, 0)[0]).float()
    logits, layer_inputs = decoder.without_cache(embeddings, taps=range(len(decoder.attentions)))

    outputs: list[Tensor] = []

    def from_native_input(forward: Any, hidden: Tensor, **inputs: Any) -> Tensor:
        outputs.append(forward(layer_inputs[len(outputs)][None] if outputs else hidden, **inputs))
        return outputs[-1]

    for layer in model.model.layers:
        layer.forward = partial(from_native_input, layer.forward)
    with _WidenedWeights():
        own_logits = model(inputs_embeds=embeddings[None], use_cache=False, return_dict=True).logits[0]
    rounds = any(isinstance(module, IntegerLinear) for module in traits.modules)
    tolerance = ROUGH_TOLERANCE if rounds else FLOAT32_TOLERANCE
    for index, (before, after, own) in enumerate(zip(layer_inputs, layer_inputs[1:], outputs, strict=False)):
        if not agree(after - before, own[0] - before, tolerance):
            return f"the native runner gives layer {index} another output than its own forward"
    return None if agree(logits, own_logits, tolerance) else "the native runner gives other logits than its own forward"


def _with_short_window(traits: ModelTraits, shallow: bool) -> Any:
    model = stand_in(traits, shallow)
    if getattr(model.config, "sliding_window", None):
        model.config = model.model.config = copy.copy(model.config)
        model.config.sliding_window = _WINDOW
    return model


class _WidenedWeights(FunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or args[1].dtype is torch.float32:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        y = torch.cat([F.linear(x, rows.float()) for rows in weight.split(_SLICE)], dim=-1)
        return y if bias is None else y + bias
