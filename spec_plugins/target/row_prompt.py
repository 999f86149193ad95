"""One prompt of plain tokens on the eager runner, read in chunks by transformers' own prefill."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.config import Kernels
from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.layer import GrowingLayer, growing_cache
from spec_plugins.kv_cache.prefix import HashedTokens, state_positions
from spec_plugins.kv_cache.row_prefixes import RowContents, RowPrefixCache
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill


class RowPrompt:
    """Its cache grows in place, so no chunk copies those before it."""

    def __init__(
        self,
        traits: ModelTraits,
        kernels: Kernels,
        token_ids: list[int],
        inputs: ModelInputs,
        layers: Sequence[int],
        prefixes: RowPrefixCache | None,
        scope: Hashable = None,
        on_logits: Callable[[Tensor], None] | None = None,
    ) -> None:
        """`inputs` has the prompt as its one row. `layers` are the hidden states that the drafters read.

        `on_logits` gets the logits after every token, so none then comes from the prefix cache.
        """
        self.num_read = 0
        self.num_cached = 0  # of those, that came from the prefix cache
        self.logits = torch.empty(0, device="cpu")  # [1, vocab], after them
        self.cache: Any = growing_cache(traits)
        self._traits = traits
        self._kernels = kernels
        self._sequence = HashedTokens(token_ids)
        self._inputs = inputs
        self._layers = layers
        self._prefixes = prefixes
        self._scope = scope
        self._on_logits = on_logits
        self.features: dict[int, Tensor] = {}  # by layer: [..., num_read, width]
        self._checkpoints: set[int] = set()  # the lengths at which recurrent states are saved

    def _skip_cached(self, stop: int) -> None:
        """Start anew from the prefix cache, if that has more of the first `stop` tokens than is read."""
        if self._prefixes is None or self._on_logits:
            return
        length = len(self._sequence.tokens)
        match = self._prefixes.match(self._sequence, self._scope, stop - 1)
        if match.length > self.num_read:
            self.cache = growing_cache(self._traits)
            self.features = self._prefixes.restore(match, self.cache.layers)
            self.num_cached += match.length - self.num_read
            self.num_read = match.length
        if self._prefixes.is_recurrent and not self._checkpoints:
            # The next turn continues near the end. Where this prompt parts from another, a third is likely to.
            self._checkpoints = state_positions(self._prefixes.match(self._sequence, self._scope, length - 1), length)

    def read(self, stop: int) -> Prefill:
        """Prefill the prompt up to `stop`, and return the result so far."""
        self._skip_cached(stop)
        for checkpoint in sorted(self._checkpoints):
            if self.num_read < checkpoint < stop:
                self._read_up_to(checkpoint)
        result = self._read_up_to(stop)
        features = {layer: states.unsqueeze(-3) for layer, states in self.features.items()}
        return replace(result, hidden_states=[features] if features else [])

    def save_progress(self) -> None:
        """Let another request go on from here. Only recurrent states are not in the prefix cache already."""
        if self._prefixes and self._prefixes.is_recurrent and self.num_read and not self.num_read % BLOCK_SIZE:
            self._prefixes.save_states(self._sequence, self._scope, self.num_read, self.cache.layers)

    def _read_up_to(self, stop: int) -> Prefill:
        """With a mask, transformers skips the tokens that the cache holds."""
        ids = self._inputs.ids[:, :stop]
        model_kwargs = self._inputs.model_kwargs | {
            "attention_mask": torch.ones_like(ids),
            compat.CACHE_KEY: self.cache,
        }
        if model_kwargs.get("position_ids") is not None:
            model_kwargs["position_ids"] = model_kwargs["position_ids"][..., :stop]
        inputs = replace(self._inputs, ids=ids, model_kwargs=model_kwargs)
        for layer in self.cache.layers:
            if isinstance(layer, GrowingLayer):
                layer.committed_len = self.num_read
        result = prefill(self._traits, self._kernels, inputs, bool(self._layers), self._on_logits)
        for index in self._layers:
            states = result.hidden_states[-1][index][..., 0, :, :]
            self.features[index] = torch.cat([self.features[index], states], -2) if self.num_read else states
        self.num_read = stop
        self.logits = result.logits
        if self._prefixes is not None:
            num_dropped = max(getattr(layer, "start", 0) for layer in self.cache.layers)
            contents = RowContents(self.cache.layers, num_dropped=num_dropped, features=self.features)
            self._prefixes.save(self._sequence, self._scope, stop, contents, is_final=False)
            if stop in self._checkpoints:
                self._prefixes.save_states(self._sequence, self._scope, stop, self.cache.layers)
        return result


def merge_rows(traits: ModelTraits, inputs: ModelInputs, rows: Sequence[RowPrompt]) -> Prefill:
    """Fill the empty cache in `inputs` with prompts that have been read, and with zeros for their left padding."""
    cache = inputs.model_kwargs[compat.CACHE_KEY]
    width = inputs.ids.shape[1]
    for index, layer in enumerate(rows[0].cache.layers):
        if caches.is_recurrent_layer(layer):
            states = [compat.states(row.cache.layers[index]) for row in rows]
            cache.layers[index] = copy.copy(layer)
            merged = {name: torch.cat([row[name] for row in states]) for name in states[0]}
            compat.set_states(cache.layers[index], merged, width)
        elif compat.holds_keys(layer):
            count = min(width, layer.window or width)
            spans = [row.cache.layers[index].span(max(0, row.num_read - count), row.num_read) for row in rows]
            keys, values = (
                torch.cat([_left_padded(part, count) for part in parts]) for parts in zip(*spans, strict=True)
            )
            caches.extend(cache, index, width - count, keys, values)
    features = {
        layer: torch.stack([_left_padded(row.features[layer], width) for row in rows], dim=-3)
        for layer in rows[0].features
    }
    logits = torch.cat([row.logits for row in rows])
    return Prefill.of(traits, inputs.ids, dict(inputs.model_kwargs), logits, [features] if features else [])


def _left_padded(tensor: Tensor, length: int) -> Tensor:
    """Return `tensor` [..., positions, width] with zeros before it, so that it has `length` positions."""
    return F.pad(tensor, (0, 0, length - tensor.shape[-2], 0))
