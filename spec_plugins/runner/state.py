"""What a model needs to continue a batch: its KV cache, and the other inputs that have a value for each row."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache import RowCache
from spec_plugins.kv_cache.hybrid import HybridCache
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.kv_cache.recurrent import RecurrentStateCache
from spec_plugins.runner.positions import Positions
from spec_plugins.utils.transfers import upload


@dataclass
class DecoderState:
    cache: RowCache  # for an encoder-decoder, only the self-attention half of the cache in `model_kwargs`
    positions: Positions
    model_kwargs: dict[str, Any]  # as they stood for the prompt

    @classmethod
    def empty(cls, traits: ModelTraits, slots: Sequence[int], encoder_kwargs: Mapping[str, Any]) -> "DecoderState":
        """Return a draft model's state before its first token."""
        cache: RowCache = RaggedKVCache.empty(slots)
        if traits.is_recurrent:
            cache = RecurrentStateCache(caches.default(traits.model), dict.fromkeys(slots, 0))
        whole = caches.with_empty_cross_attention(cache.hf_cache, has_encoder=bool(encoder_kwargs))
        model_kwargs = {compat.CACHE_KEY: whole, "use_cache": True, **encoder_kwargs}
        return cls(cache, Positions.after_prompt(traits, model_kwargs, len(slots), 0, explicit=True), model_kwargs)

    @classmethod
    def from_hf_cache(
        cls, model_kwargs: dict[str, Any], positions: Positions, slots: Sequence[int], length: int, is_returned: bool
    ) -> "DecoderState":
        """Take over the cache in `model_kwargs`, which holds `length` positions of each row."""
        original = caches.self_attention(model_kwargs[compat.CACHE_KEY])
        cache: RowCache
        traits = positions.traits
        if caches.is_recurrent(original) and not traits.is_hybrid:
            cache = RecurrentStateCache(original, dict.fromkeys(slots, length), survives_errors=is_returned)
        else:
            kind = HybridCache if traits.is_hybrid else RaggedKVCache
            cache = ragged = kind.from_hf_cache(original, slots, length, traits.cache_windows)
            if not is_returned:
                ragged.empty_original()
        return cls(cache, positions, dict(model_kwargs))

    def allocate(self, other: "DecoderState") -> None:
        """Add the rows of `other`. Both are text-only and have no encoder."""
        positions = self.positions.concat(other.positions)
        self.cache.allocate(other.cache)
        self.positions = positions

    def free(self, slots: Collection[int]) -> None:
        rows = self.cache.free(slots)
        self.positions = self.positions.select(rows)
        if self.model_kwargs.get("encoder_outputs") is not None:
            encoded = {name: self.model_kwargs.get(name) for name in ("encoder_outputs", "attention_mask")}

            def select(tensor: Tensor) -> Tensor:
                return tensor[upload(rows, tensor.device)]

            whole = caches.map_cross_attention(self.model_kwargs[compat.CACHE_KEY], select)
            selected = tree_map_only(Tensor, select, encoded)
            self.model_kwargs = self.model_kwargs | selected | {compat.CACHE_KEY: whole}

    def fork(self, dtype: torch.dtype) -> "DecoderState":
        """Return a state for a copy of the model in `dtype`, which does not run in the original's autocast."""
        whole = caches.map_cross_attention(self.model_kwargs[compat.CACHE_KEY], lambda tensor: tensor.to(dtype))
        return DecoderState(self.cache.fork(), self.positions, self.model_kwargs | {compat.CACHE_KEY: whole})
