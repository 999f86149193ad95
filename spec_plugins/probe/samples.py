"""The inputs that the probe runs on: a few made-up tokens, in the form of a call's own inputs."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import TOKEN_TYPES, ModelTraits
from spec_plugins.runner.prefill import ModelInputs
from spec_plugins.utils.function_mode import FunctionMode

PROMPT_LENGTH = 5

_PADDING = 2  # of each row but the first
# A trial holds three copies of its cache. Each may take so many bytes, or a 32nd of the weights' if that is more.
_CACHE_BYTES = 48 << 20
_CACHE_SHARE = 32


@dataclass(frozen=True)
class Sample(ModelInputs):
    is_long: bool = False  # whether it lies after a made-up cache

    def copy(self) -> "Sample":
        """Return this sample with a cache of its own, for one run."""
        with _Detaching():
            cache = copy.deepcopy(self.model_kwargs.get(compat.CACHE_KEY))
        return replace(self, model_kwargs=self.model_kwargs | {compat.CACHE_KEY: cache})


class _Detaching(FunctionMode):
    """Lets `deepcopy` take a cache that was filled with gradients on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def prompt_end(inputs: ModelInputs) -> int:
    """Return a bound on the number of positions after the prompt."""
    embeds = inputs.model_kwargs.get("inputs_embeds")
    return inputs.past_length + max(inputs.ids.shape[1], 0 if embeds is None else embeds.shape[1])


def snapshot(model: Any, inputs: ModelInputs) -> Sample:
    """Return a sample that stays as `inputs` are now, while the call goes on to fill their cache."""
    model_kwargs = inputs.model_kwargs
    if inputs.past_length:
        return Sample(inputs.ids, model_kwargs, inputs.generation_config).copy()
    return Sample(inputs.ids, model_kwargs | {compat.CACHE_KEY: _empty_cache(model)}, inputs.generation_config)


def _empty_cache(model: Any) -> Any:
    return caches.with_empty_cross_attention(caches.default(model), model.config.is_encoder_decoder)


def tokens(model: Any, rows: int, count: int, seed: int) -> list[list[int]]:
    """Return ordinary tokens, with no use of PyTorch's shared generator."""
    vocab_size = (traits := ModelTraits(model)).config.vocab_size
    barred = traits.placeholders
    choices = [
        token for token in range(vocab_size // 16, min(vocab_size, vocab_size // 16 + 512)) if token not in barred
    ]
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(len(choices), (rows, count), generator=generator, device="cpu")
    return [[choices[index] for index in row] for row in drawn.tolist()]


def short(model: Any, seed: int, call: ModelInputs, rows: int) -> Sample:
    """Return text-only prompts for the first `rows` of the call, on an empty cache."""
    traits = ModelTraits(model)
    ids = torch.tensor(tokens(model, rows, PROMPT_LENGTH, seed), device=traits.input_device)
    inputs: dict[str, Any] = {
        name: value for name, value in call.model_kwargs.items() if isinstance(value, bool | int | float | str)
    }
    if model.config.is_encoder_decoder:
        encoded = {name: call.model_kwargs.get(name) for name in ("encoder_outputs", "attention_mask")}
        inputs |= tree_map_only(Tensor, lambda tensor: tensor[:rows], encoded)
    mask = torch.ones_like(ids)
    if call.model_kwargs.get(traits.mask_key) is not None:
        mask[1:, :_PADDING] = 0
    inputs |= _by_position(model, call.model_kwargs, mask) | {compat.CACHE_KEY: _empty_cache(model)}
    return Sample(ids, inputs, compat.for_another_prompt(call.generation_config))


def long(model: Any, seed: int, call: Sample, rows: int, length: int) -> Sample:
    """Return such a prompt after `length` cached positions, or as many as fit, made by repeating its own entries."""
    sample = short(model, seed, call, rows)
    inputs = dict(sample.model_kwargs)
    compat.prefill(model, sample.ids, sample.generation_config, dict(inputs))
    layers = list(filter(compat.holds_keys, caches.self_attention(inputs[compat.CACHE_KEY]).layers))
    position_bytes = sum(layer.keys[..., :1, :].nbytes + layer.values[..., :1, :].nbytes for layer in layers)
    budget = max(
        _CACHE_BYTES, sum(weight.numel() * weight.element_size() for weight in model.parameters()) // _CACHE_SHARE
    )
    length = min(length, max(2 * PROMPT_LENGTH, budget // position_bytes))
    for layer in layers:
        indices = torch.arange(length - PROMPT_LENGTH, device=layer.keys.device)
        stored = layer.keys.shape[-2]
        # Values repeat at another period than keys, so that it matters which indices a query attends to.
        layer.update(layer.keys[..., indices % stored, :], layer.values[..., indices * stored // len(indices), :])
    mask = inputs.get(ModelTraits(model).mask_key)
    mask = F.pad(torch.ones_like(sample.ids) if mask is None else mask, (0, length), value=1)
    return replace(sample, model_kwargs=inputs | _by_position(model, inputs, mask), is_long=True)


def _by_position(model: Any, given: Mapping[str, Any], mask: Tensor) -> dict[str, Tensor]:
    """Return the inputs with an entry for each position of `mask`, of the kinds that are `given`."""
    traits = ModelTraits(model)
    made = {traits.mask_key: mask, traits.position_key: (mask.cumsum(-1) - 1).clamp_min(0)}
    made |= dict.fromkeys(TOKEN_TYPES, torch.zeros_like(mask))
    kinds = {name: given[name] for name in made if given.get(name) is not None}
    return {name: made[name].expand(*like.shape[:-2], *mask.shape) for name, like in kinds.items()}
