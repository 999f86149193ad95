"""Draft with multi-token prediction layers whose cache is plain keys and values, all rows in one pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins import Call, DraftRequest

from ..mtp import MAX_DEPTH, MtpState, logits_of
from .state import StaticHeadState, Unread, additive, last_of, slots_from, write


class _Cache:
    """Stands in for a transformers KV cache in one pass. `_masks` in heads/mtp.py hands its `masks` to the layer."""

    def __init__(self, buffers: Sequence[Tensor], slots: Tensor, dtype: torch.dtype) -> None:
        self._buffers = buffers
        self._slots = slots
        keys = torch.arange(buffers[0].shape[2], device=slots.device)
        self.masks = {"attention_mask": additive(keys <= slots[..., None], dtype)}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pair = self._buffers[2 * layer], self._buffers[2 * layer + 1]
        for buffer, new in zip(pair, (keys, values), strict=True):
            write(buffer, self._slots, new)
        return pair


class StaticMtpState(StaticHeadState):
    expected_acceptance = MtpState.expected_acceptance

    def __init__(self, call: Call, layers: Any) -> None:
        super().__init__(call, layers, [-1], layers.kv_shapes)
        self._depth = len(layers.layers)
        self.num_kept = self._depth  # the last layer reads a draft token at up to `depth - 1` positions
        self.lookahead = self._depth - 1
        self.cost = call.cost(layers)

    def read(self, buffers: Sequence[Tensor], unread: Unread) -> tuple[()]:
        hidden = unread.taps
        for layer in range(self._depth):
            hidden = self._layer(buffers, layer, hidden, unread.following, unread.starts, unread.counts)[0]
        return ()

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        buffers, unread, by_row = self.catch_up(requests, MAX_DEPTH)
        hidden, tokens, starts, counts = self.workspace.run(None, lambda *moved: moved, *unread)
        sampler = self.call.batch_sampler(by_row)
        is_drawing = True
        for layer in range(self._depth):  # every layer must cache the context, whether or not it drafts
            function = partial(self._layer, buffers, layer)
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
            _, last, logits = self.workspace.run(0, partial(self._layer, buffers, 0), *inputs)
            drawn = sampler.draw(logits)[:, None]
            extra_steps += 1
        drafts = sampler.finish()[0]
        return [drafts[request.row] for request in requests]

    def _layer(
        self, buffers: Sequence[Tensor], layer: int, hidden: Tensor, tokens: Tensor, starts: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the layer's output [rows, width, ...], and each row's output and logits at its last real token."""
        slots = slots_from(starts, hidden.shape[1], buffers[0].shape[2])
        ids = tokens[:, layer : layer + hidden.shape[1]].clamp_min(0)
        cache = _Cache(buffers, slots, hidden.dtype)
        hidden = self.head.forward_layer(layer, hidden, slots + 1 + layer, cache, input_ids=ids)
        last = last_of(hidden, counts)
        return hidden, last, logits_of(self.head, layer, last)
