"""Draft with multi-token prediction layers that only transformers' own cache can serve, one row at a time.

Those are layers with an indexer, a window, several residual streams, or an attention back end that takes no 4D mask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from spec_plugins import Call, DraftRequest, Features

from .mtp import MAX_DEPTH, logits_of
from .state import FeatureState


class MtpRowState(FeatureState):
    expected_acceptance = 0.8

    def __init__(self, call: Call, layers: Any) -> None:
        super().__init__(call, layers, [-1])
        self._depth = len(layers.layers)
        self._caches: dict[int, Any] = {}  # by row
        self._workspace = call.workspace(layers, [])
        self.cost = call.expected_rows * call.cost(layers)  # each row has its own pass

    def on_prefill(self, features: Features) -> None:
        cache = DynamicCache(config=self.head.config)  # `MtpCache` shifts its masks, which misaligns an indexer's keys
        cache.activate_past_recording()
        for layer in cache.layers:
            if hasattr(layer, "recurrent_states_to_keep"):  # since transformers 5.25
                layer.recurrent_states_to_keep = max(MAX_DEPTH, self._depth)
        self._caches[features.row] = cache
        super().on_prefill(features)

    def on_leave(self, row: int) -> None:
        super().on_leave(row)
        self._caches.pop(row, None)

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        rows = [request.row for request in requests]
        contexts = [self.contexts[row] for row in rows]
        sampler = self.call.batch_sampler(requests)
        following = (
            torch.tensor([*context.tokens[1:], request.tokens[-1]], device="cpu")
            for context, request in zip(contexts, requests, strict=True)
        )
        tokens = self._workspace.run(None, lambda *moved: moved, *following)  # moves them to the device
        hidden = [context.unread() for context in contexts]
        drawn = tokens[0].new_zeros((len(requests), 1))
        is_drawing = True
        for layer in range(self._depth):  # every layer must cache the context, whether or not it drafts
            hidden = [self._forward(layer, *inputs, 0) for inputs in zip(rows, hidden, tokens, strict=True)]
            is_drawing = is_drawing and sampler.wants_more()
            if is_drawing:
                last = torch.stack([states[-1] for states in hidden])
                drawn = sampler.draw(logits_of(self.head, layer, last))[:, None]
            tokens = tuple(torch.cat([ids[1:], token]) for ids, token in zip(tokens, drawn, strict=True))
        extra_steps = 0
        while self._depth == 1 and is_drawing and extra_steps < MAX_DEPTH - 1 and sampler.wants_more():
            hidden = [
                self._forward(0, row, states[-1:], ids, len(self.contexts[row].tokens) + extra_steps)
                for row, states, ids in zip(rows, hidden, drawn, strict=True)
            ]
            drawn = sampler.draw(logits_of(self.head, 0, torch.cat(hidden)))[:, None]
            extra_steps += 1
        for row, context in zip(rows, contexts, strict=True):
            # The last layer has read a draft token at up to `depth - 1` positions, so the next round reads them again.
            provisional = min(len(context.tokens), self._depth)
            self._caches[row].crop(-(provisional + extra_steps))
            context.commit(len(context.tokens) - provisional)
        return sampler.finish()[0]

    def _forward(self, layer: int, row: int, hidden: Tensor, ids: Tensor, offset: int) -> Tensor:
        """`offset` counts from the row's first unread position."""
        start = self.contexts[row].num_cached + 1 + layer + offset
        positions = torch.arange(start, start + len(ids), device=hidden.device)[None]
        input_ids = ids.clamp_min(0)[None]
        return self.head.forward_layer(layer, hidden[None], positions, self._caches[row], input_ids=input_ids)[0]
