"""Check that the native runner, which runs a builder's program, computes what the model's own forward does.

Every layer's mask, rotation and activation is compared with the program's. Then the layers run, as far as it takes to
meet each kind of layer, and each is compared by itself: in the logits, one layer's fault may pass for rounding.

Both run with float32 activations, whatever the weights' dtype, so that 16-bit rounding hides no difference. The sample
does not depend on the call, so every call of a model gets the same runner.
"""

import copy
import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from spec_plugins.errors import describe
from spec_plugins.hf import compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.block_layers import BlockEmbedding
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.models.builder import Builder, LayerFacts
from spec_plugins.models.decoder import Decoder
from spec_plugins.probe import samples
from spec_plugins.probe.checks import FLOAT32_TOLERANCE, ROUGH_TOLERANCE, agree
from spec_plugins.probe.stand_in import stand_in
from spec_plugins.utils.function_mode import FunctionMode

_TOKENS = 8
_WINDOW = 4  # the stand-in's sliding window is short enough for the sample to pass it
_SLICE = 1024  # weight rows that are widened at a time
_REROUTED = 2  # tokens that rounded inputs may send to another expert; a wrong builder moves them all
_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
_HALF_DTYPES = {torch.bfloat16, torch.float16}
_PRODUCTS = {torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__, F.conv1d, F.layer_norm}


def mismatch(traits: ModelTraits) -> str | None:
    """Return how the two differ, or None."""
    try:
        with _WidenedWeights():
            return _structural_mismatch(traits) or _numerical_mismatch(traits)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it could not be tried on the native runner ({describe(error)})"


def _structural_mismatch(original: ModelTraits) -> str | None:
    """Run the model with layers that compute nothing, and only note what they are given."""
    traits = _stand_in(original, shallow=False)
    builder = Decoder(traits, in_float32=True).builder
    given: list[dict[str, Any]] = []

    def note(signature: inspect.Signature, *arguments: Any, **keywords: Any) -> Tensor:
        given.append(dict(zip(signature.parameters, arguments, strict=False), **keywords))
        return given[-1]["hidden_states"]

    for layer in getattr(traits.tower, builder.layers_name):
        layer.forward = partial(note, inspect.signature(layer.forward))
    traits.model._modules["lm_head"] = nn.Identity()
    traits.model(input_ids=_sample(traits), use_cache=False)
    if len(given) != len(builder.facts):
        return "the native runner would run another number of layers than its own forward"
    for facts, inputs in zip(builder.facts, given, strict=True):
        if part := _differing_part(builder, facts, inputs):
            return f"layer {facts.index} has another {part} than the native runner would give it"
    return None


def _differing_part(builder: Builder, facts: LayerFacts, inputs: dict[str, Any]) -> str | None:
    positions = torch.arange(_TOKENS, device="cpu")
    if facts.attention is not None:
        distances = positions[:, None] - positions
        visible = (distances >= 0) & (distances < (builder.traits.mask_windows[facts.layer_type] or _TOKENS))
        mask = distances >= 0 if inputs["attention_mask"] is None else inputs["attention_mask"][0, 0]
        if not (facts.attention.is_causal and torch.equal(mask if mask.dtype is torch.bool else mask == 0, visible)):
            return "mask"
    if facts.rope is not None:
        rotation = builder.rotary_embedding(positions, facts.rope)
        if not all(map(torch.equal, rotation, inputs["position_embeddings"])):
            return "rotation"
    values = torch.linspace(-12, 12, 97, device="cpu")
    for activation, operator in facts.activations:
        if not torch.allclose(activation(values.clone()), _ACTIVATIONS[operator](values), atol=2e-6):
            return "activation"
    return None


def _numerical_mismatch(original: ModelTraits) -> str | None:
    traits = _stand_in(original, shallow=True)
    decoder = Decoder(traits, in_float32=True)
    ids = _sample(traits)
    logits, layer_inputs = decoder.without_cache(decoder.embed(ids[0].tolist()), taps=range(decoder.depth))
    outputs: list[Tensor] = []

    def from_native_input(forward: Any, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        outputs.append(forward(layer_inputs[len(outputs)][None].clone() if outputs else hidden, *arguments, **keywords))
        return outputs[-1]

    for layer in getattr(traits.tower, decoder.builder.layers_name):
        layer.forward = partial(from_native_input, layer.forward)
    own_logits = traits.model(input_ids=ids, use_cache=False, return_dict=True).logits[0]
    rounds = any(isinstance(module, NativeLinear) and module.rounds_inputs for module in traits.modules)
    tolerance = ROUGH_TOLERANCE if rounds else FLOAT32_TOLERANCE

    def differ(ours: Tensor, own: Tensor) -> bool:
        num_differing = sum(not agree(*pair, tolerance) for pair in zip(ours, own, strict=True))
        return num_differing > _REROUTED * (rounds and traits.has_experts)

    for index, (before, after, own) in enumerate(zip(layer_inputs, layer_inputs[1:], outputs, strict=False)):
        if differ(after - before, own[0] - before):
            return f"the native runner gives layer {index} another output than its own forward"
    return "the native runner gives other logits than its own forward" if differ(logits, own_logits) else None


def _sample(traits: ModelTraits) -> Tensor:
    """A model may generate a placeholder, and its wrapper may then embed that in a way of its own."""
    tokens = samples.tokens(traits.model, 1, _TOKENS, 0)[0]
    placeholders = sorted(token for token in traits.placeholders if token < traits.config.vocab_size)[: _TOKENS // 2]
    tokens[1 : 1 + len(placeholders)] = placeholders
    return torch.tensor([tokens], device="cpu")


def _stand_in(traits: ModelTraits, shallow: bool) -> ModelTraits:
    """Return a stand-in with a short window, whose experts run one at a time so that few are widened at once."""
    model = stand_in(traits, shallow)
    vars(model).pop("forward", None)  # a trainer's wrapper
    copies: dict[int, Any] = {}  # of the config and its parts, by the id of the original
    config = copy.deepcopy(model.config, copies).get_text_config(decoder=True)
    if getattr(config, "sliding_window", None):
        config.sliding_window = _WINDOW
    compat.loop_over_experts(config)
    for module in set(model.modules()) - set(traits.modules):
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]
        if isinstance(module, BlockEmbedding):  # `_WidenedWeights` does not see its lookup
            module.float()
    return ModelTraits(model)


class _WidenedWeights(FunctionMode):
    """Keeps every activation of a 16-bit model in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func is F.linear and args[1].dtype is not torch.float32:
            x, weight, *bias = args
            y = torch.cat([F.linear(x.float(), rows.float()) for rows in weight.split(_SLICE)], dim=-1)
            return y + bias[0] if bias and bias[0] is not None else y
        if func is Tensor.to and args[0].dtype is torch.float32 and args[-1] in _HALF_DTYPES:
            return args[0]  # a cast to a weight's dtype
        if func in _PRODUCTS:
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return func(*args, **kwargs)
