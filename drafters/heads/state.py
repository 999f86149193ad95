"""The base of every head's draft state. It keeps each row's target hidden states until the head has read them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spec_plugins import Call, Draft, DraftRequest, DraftState, Features, UnsupportedError

from .attention import Segment


@dataclass
class Context:
    """A head's state for one row. Positions count from the first one that the target read in this call."""

    cache: Any
    num_cached: int = 0  # positions whose entries in the head's KV cache are final
    tokens: list[int] = field(default_factory=list)  # at the unread positions, which follow the cached ones
    taps: list[Tensor] = field(default_factory=list)  # the target's hidden states there: [tokens, layers * width]

    def unread(self) -> Tensor:
        if len(self.taps) > 1:
            self.taps = [torch.cat(self.taps)]
        return self.taps[0]

    def commit(self, count: int) -> None:
        """Record that `count` more positions are final in the KV cache."""
        self.num_cached += count
        self.tokens = self.tokens[count:]
        self.taps = [self.unread()[count:]]

    def next_segment(self, count: int) -> Segment:
        """Drop the last draft's slots from a `RowCache`, and commit `count` positions, which the caller caches."""
        start = self.num_cached
        self.cache.truncate(start)
        self.commit(count)
        return Segment(self.cache, range(start, start + count))


class HeadState(DraftState):
    """A head reads a row's features only when it is asked for a draft, so an idle one costs nothing."""

    supports_batches = True

    def __init__(self, call: Call, head: Any, target_layers: Sequence[int]) -> None:
        self.call = call
        self.head = head
        self.target_layers = target_layers
        self.contexts: dict[int, Context] = {}
        # A norm's weight, which has the dtype and the device of the head's activations.
        self._like = next(weight for weight in head.parameters() if weight.dim() == 1)

    def new_cache(self) -> Any:
        raise NotImplementedError

    def on_prefill(self, features: Features) -> None:
        self.contexts[features.row] = Context(self.new_cache())
        self.on_accept(features)

    def on_accept(self, features: Features) -> None:
        taps = [features.hidden_states[layer].to(self._like) for layer in self.target_layers]
        if taps[0].dim() != 2:
            raise UnsupportedError("A head reads one hidden state for each token, and this target has several.")
        context = self.contexts[features.row]
        context.tokens += features.tokens
        context.taps.append(torch.cat(taps, dim=-1))

    def on_leave(self, row: int) -> None:
        self.contexts.pop(row, None)  # the row has no context if its `on_prefill` failed

    def on_finish(self) -> None:
        self.contexts.clear()

    def propose(self, request: DraftRequest) -> Sequence[int] | Draft:
        return self.propose_batch([request])[0]
