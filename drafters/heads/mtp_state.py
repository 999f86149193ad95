"""Draft with multi-token prediction layers whose KV cache is plain keys and values, all rows in one pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins import Call, DraftRequest

from .cache import HeadCache, NativeCache
from .mtp import MAX_DEPTH, logits_of
from .state import HeadState, Unread, additive, last_of


class _Cache:
    """Stands in for a transformers KV cache in one pass. `_masks` in heads/mtp.py hands its `masks` to the layer."""

    def __init__(self, cache: HeadCache, slots: Tensor, dtype: torch.dtype) -> None:
        self._cache = cache
        self._slots = slots
        keys = torch.arange(cache.capacity, device=slots.device)
        self.masks = {"attention_mask": additive(keys <= slots[..., None], dtype)}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.write(layer, self._slots, keys, values)
        return self._cache.read(layer)


class MtpState(HeadState):
    expected_acceptance = 0.8

    def __init__(self, call: Call, layers: Any) -> None:
        super().__init__(call, layers, [-1], layers.kv_shapes)
        self._depth = len(layers.layers)
        self.num_kept = self._depth  # the last layer reads a draft token at up to `depth - 1` positions
        self.lookahead = self._depth - 1
        self.cost = call.cost(layers)

    def read(self, cache: HeadCache, unread: Unread) -> tuple[()]:
        hidden = unread.taps
        if isinstance(cache, NativeCache):
            slots = cache.slots(unread.starts, hidden.shape[1])
            embeddings = self.head.embed_tokens(unread.following.clamp_min(0))
            cache.run(slots, torch.cat([hidden, embeddings], dim=-1), slots + 1, only_caches=True)
            return ()
        for layer in range(self._depth):
            hidden = self._layer(cache, layer, hidden, unread.following, unread.starts, unread.counts)[0]
        return ()

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        cache, unread, by_row, rows = self.catch_up(requests, MAX_DEPTH)
        hidden, tokens, starts, counts = self.workspace.run(None, lambda *moved: moved, *unread)
        sampler = self.call.batch_sampler(by_row)
        is_drawing = True
        for layer in range(self._depth):  # every layer must cache the context, whether or not it drafts
            function = partial(self._layer, cache, layer)
            hidden, last, logits = self.workspace.run(layer, function, hidden, tokens, starts, counts)
            is_drawing = is_drawing and sampler.wants_more()
            if is_drawing:
                drawn = sampler.draw(logits)[:, None]
                if layer < self.lookahead:
                    tokens = tokens.scatter(1, counts[:, None] + layer, drawn)
        self.commit(requests)
        extra_steps = 0
        while self._depth == 1 and is_drawing and extra_steps < MAX_DEPTH - 1 and sampler.wants_more():
            inputs = last[:, None], drawn, starts + counts + extra_steps, torch.ones_like(counts)
            _, last, logits = self.workspace.run(0, partial(self._layer, cache, 0), *inputs)
            drawn = sampler.draw(logits)[:, None]
            extra_steps += 1
        drafts = sampler.finish()[0]
        return [drafts[row] for row in rows]

    def _layer(
        self, cache: HeadCache, layer: int, hidden: Tensor, tokens: Tensor, starts: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the layer's output [rows, width, ...], and each row's output and logits at its last real token."""
        slots = cache.slots(starts, hidden.shape[1])
        ids = tokens[:, layer : layer + hidden.shape[1]].clamp_min(0)
        if isinstance(cache, NativeCache):
            hidden = cache.run(slots, torch.cat([hidden, self.head.embed_tokens(ids)], dim=-1), slots + 1)
        else:
            hf_cache = _Cache(cache, slots, hidden.dtype)
            hidden = self.head.forward_layer(layer, hidden, slots + 1 + layer, hf_cache, input_ids=ids)
        last = last_of(hidden, counts)
        return hidden, last, logits_of(self.head, layer, last)
