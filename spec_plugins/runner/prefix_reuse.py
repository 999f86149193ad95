"""Start the target's prefill from the prefix cache, and put finished rows into it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from spec_plugins.config import EngineConfig
from spec_plugins.hf import code, compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache import prefix
from spec_plugins.kv_cache.prefix import Owner, Prefix, PrefixCache
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.runner.prefill import ModelInputs

_PLAIN_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", compat.CACHE_KEY}

Features = Mapping[int, Tensor]  # by layer: [..., positions, width]


class PrefixReuse:
    """For one target, while its weights stay as they are. `layers` are the hidden states that its drafters read."""

    def __init__(self, traits: ModelTraits, engine: EngineConfig, cache: PrefixCache, layers: Sequence[int]) -> None:
        self._cache, self._layers, self._max_bytes = cache, layers, engine.prefix_cache_bytes
        device = traits.input_device
        autocast = compat.is_autocast(device) and torch.get_autocast_dtype(device.type)
        settings = frozenset(code.facts(traits)), autocast, replace(engine, prefix_cache=True), tuple(layers)
        self._model = fingerprints.exact(traits.model), hash(settings)

    def cached_length(self, tokens: Sequence[int], scope: Hashable) -> int:
        return self._cache.match(Owner(self._model, scope), tokens[:-1], touch=False)[1]

    def restore(self, inputs: ModelInputs, scope: Hashable = None) -> tuple[list[int], Features]:
        """Fill the empty cache in `inputs` as far as every row can go.

        Return how many tokens of each row that has spared, and their features as [batch, positions, width].
        """
        mask, width = inputs.model_kwargs.get("attention_mask"), inputs.ids.shape[1]
        paddings = [0] * len(inputs.ids) if mask is None else (width - mask.sum(1)).tolist()
        rows = zip(inputs.ids.tolist(), paddings, strict=True)
        # The last token is always read, for its logits.
        owner = Owner(self._model, scope)
        entries, lengths = zip(*(self._cache.match(owner, ids[pad:-1]) for ids, pad in rows), strict=True)
        length = min(map(sum, zip(paddings, lengths, strict=True)))
        spared = [max(0, length - padding) for padding in paddings]
        pairs = list(zip(entries, spared, strict=True))
        if not any(spared) or not all(entry.can_supply(count) for entry, count in pairs if entry):
            return [0] * len(spared), {}
        prefix.fill(inputs.model_kwargs[compat.CACHE_KEY], entries, paddings, length)
        some = next(filter(None, entries))
        return spared, {
            layer: torch.stack([prefix.left_padded((each or some).features[layer][:n], length) for each, n in pairs])
            for layer in self._layers
        }

    def remember(
        self, tokens: Sequence[int], cache: RaggedKVCache, slot: int, features: Features, scope: Hashable
    ) -> None:
        """`tokens` are all that the slot holds after its padding. `features` may end sooner."""
        padding, count = cache.lengths[slot] - len(tokens), min([len(tokens), *map(len, features.values())])
        owner = Owner(self._model, scope)
        if not self._cache.has_all(owner, tokens[:count]):
            entry = Prefix.of(owner, tokens[:count], cache, slot, padding)
            entry.features = {layer: each[:count] for layer, each in features.items()}
            self._cache.add(entry, self._max_bytes)


def unsupported_model_reason(traits: ModelTraits) -> str | None:
    """Return why what the model has cached of a prefix may not be what it would compute for a longer prompt."""
    if traits.is_encoder_decoder or traits.is_recurrent:
        return "the model has an encoder, or recurrent or compressed layers"
    if traits.has_llm_int8:
        return "LLM.int8 picks a prompt's outliers from all of it"
    if compat.has_global_hooks() or any(map(compat.forward_hooks, traits.modules)):
        return "the model has forward hooks, which may change its keys"
    if code.is_custom(traits.modules, traits.model):
        return "the model runs code that is no library's, and may keep state"
    return None


def unsupported_inputs_reason(traits: ModelTraits, inputs: ModelInputs, max_length: int) -> str | None:
    """Return why the tokens of `inputs` do not alone decide their keys, or why a prefix cannot be put in."""
    given: dict[str, Any] = {name: value for name, value in inputs.model_kwargs.items() if value is not None}
    if others := given.keys() - _PLAIN_INPUTS:
        return f"the call passes {min(others)} to the model"
    if type(given.get(compat.CACHE_KEY)) is not DynamicCache or inputs.num_cached:
        return "the call has a static cache, or one of its own"
    if inputs.generation_config.prefill_chunk_size:  # some versions of transformers then read the prefix again
        return "the call sets prefill_chunk_size"
    if max_length > traits.first_boundary:
        return "the call may reach a change of RoPE frequencies"
    mask = given.get("attention_mask", torch.ones_like(inputs.ids)).long()
    if mask.shape != inputs.ids.shape or (mask.diff() < 0).any() or not mask[:, -1].all():
        return "the attention mask hides more than left padding"
    positions = given.get("position_ids", torch.arange(mask.shape[1], device=mask.device))
    # A vision-language model has several axes of positions, which agree on text.
    return (
        "the positions do not count each row's own tokens" if ((positions + 1 - mask.cumsum(1)) * mask).any() else None
    )
