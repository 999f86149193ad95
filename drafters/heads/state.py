"""The bases of the heads' draft states. They keep each row's target hidden states until the head has read them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins import Call, Draft, DraftRequest, DraftState, Features, UnsupportedError

from .cache import HeadCache, Layout, NativeRows, SeparateRows, Shapes, SharedRows

WIDTH = 16  # the most tokens of a row in the batched pass that caches what the last round accepted
CHUNK = 256  # the most tokens of a prefill pass, which one row takes when it has more to read, such as its prompt


@dataclass
class Context:
    """A head's state for one row. Positions count from the first one that the target read in this call."""

    num_cached: int = 0  # positions whose entries in the head's KV cache are final
    tokens: list[int] = field(default_factory=list)  # at the unread positions, which follow the cached ones
    taps: list[Tensor] = field(default_factory=list)  # the target's hidden states there: [tokens, layers * width]
    is_new: bool = True  # its row of the KV cache may still hold another request's entries

    def unread(self) -> Tensor:
        if len(self.taps) > 1:
            self.taps = [torch.cat(self.taps)]
        return self.taps[0]

    def commit(self, count: int) -> None:
        """Record that `count` more positions are final in the KV cache."""
        self.num_cached += count
        self.tokens = self.tokens[count:]
        self.taps = [self.unread()[count:]]


class FeatureState(DraftState):
    """A head reads a row's features only when it is asked for a draft, so an idle one costs nothing."""

    supports_batches = True

    def __init__(self, call: Call, head: Any, target_layers: Sequence[int]) -> None:
        self.call = call
        self.head = head
        self.target_layers = target_layers
        self.contexts: dict[int, Context] = {}
        # A norm's weight, which has the dtype and the device of the head's activations.
        self._like = next(weight for weight in head.parameters() if weight.dim() == 1)

    def on_prefill(self, features: Features) -> None:
        self.contexts[features.row] = Context()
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
        for row in list(self.contexts):
            self.on_leave(row)

    def propose(self, request: DraftRequest) -> Sequence[int] | Draft:
        return self.propose_batch([request])[0]

    def propose_batch(self, requests: Sequence[DraftRequest]) -> list[Sequence[int] | Draft]:
        ready = [request for request in requests if self.contexts[request.row].tokens]  # a prompt may be all padding
        drafts = dict(zip((request.row for request in ready), self.draft(ready), strict=True)) if ready else {}
        return [drafts.get(request.row, []) for request in requests]

    @abstractmethod
    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int] | Draft]:
        """Return a draft for each request. Each has an unread position."""


class Unread(NamedTuple):
    """Each row's positions that the head has yet to read, with padding after them."""

    taps: Tensor  # [rows, width, layers * target width]
    following: Tensor  # [rows, width + lookahead]: the token after each position
    starts: Tensor  # [rows]: how many positions the head has cached
    counts: Tensor  # [rows]


class HeadBatch(NamedTuple):
    """The rows of a round's passes."""

    cache: HeadCache
    unread: Unread
    requests: list[DraftRequest | None]  # by row; None for padding
    rows: list[int]  # those of the requests that were asked, in their order


class HeadState(FeatureState):
    """Runs a head on all rows at once, on the host or on a device. The two differ only in the KV cache's `Layout`."""

    lookahead = 0  # tokens that a position reads past the one after it
    num_kept = 0  # trailing positions that only a round's last pass may read, since the draft starts from their outputs

    def __init__(self, call: Call, head: Any, target_layers: Sequence[int], shapes: Shapes) -> None:
        super().__init__(call, head, target_layers)
        new_workspace = partial(call.workspace, head, shapes)
        self.workspace = new_workspace()  # runs every pass
        self._layout: Layout = SharedRows(self.workspace) if call.on_device else SeparateRows(new_workspace)
        if runner := call.head_runner(head, shapes):
            self._layout = NativeRows(runner)

    @abstractmethod
    def read(self, cache: HeadCache, unread: Unread) -> tuple[Tensor, ...]:
        """Write the keys and values of `unread` into `cache`, which has its rows."""

    def on_leave(self, row: int) -> None:
        super().on_leave(row)
        self._layout.free(row)

    def on_finish(self) -> None:
        super().on_finish()
        self.workspace.close()

    def catch_up(self, requests: Sequence[DraftRequest], spare: int) -> HeadBatch:
        """Prefill each request until at most `WIDTH` positions are unread, and reserve `spare` slots for its draft."""
        asked = {request.row: request for request in requests}
        slots = {
            row: range(context.num_cached, context.num_cached + len(context.tokens) + WIDTH + spare)
            for row, context in self.contexts.items()
        }
        cache, rows = self._layout.reserve(slots, list(asked))
        indices = list(map(rows.index, asked))
        for index, request in zip(indices, requests, strict=True):
            context = self.contexts[request.row]
            if context.is_new or len(context.tokens) > WIDTH:
                self._prefill(cache.row(index), request)
        by_row = list(map(asked.get, rows))
        return HeadBatch(cache, self._unread(rows, by_row, WIDTH), by_row, indices)

    def commit(self, requests: Sequence[DraftRequest]) -> None:
        """Record that the positions which `catch_up` left unread are now cached, except the last `num_kept`."""
        for request in requests:
            context = self.contexts[request.row]
            context.commit(max(0, len(context.tokens) - self.num_kept))

    def run_read(self, cache: HeadCache, unread: Unread) -> tuple[Tensor, ...]:
        """Return `read` on the head's device, outside any graph."""
        return self.workspace.run(None, lambda *moved: self.read(cache, Unread(*moved)), *unread)

    def _prefill(self, cache: HeadCache, request: DraftRequest) -> None:
        """A short prompt takes a pass too, so that a longer prompt later brings no new shape."""
        context = self.contexts[request.row]
        if context.is_new:
            cache.clear()
        while context.is_new or len(context.tokens) > WIDTH:
            self.run_read(cache, self._unread([request.row], [request], CHUNK))
            context.commit(min(CHUNK, max(0, len(context.tokens) - max(1, self.num_kept))))
            context.is_new = False

    def _unread(self, rows: Sequence[int], requests: Sequence[DraftRequest | None], limit: int) -> Unread:
        contexts = [self.contexts.get(row) or Context() for row in rows]
        pairs = list(zip(requests, contexts, strict=True))
        counts = [min(limit, len(context.tokens)) if request else 0 for request, context in pairs]
        width = self._layout.width(max(counts), limit)
        parts: list[Tensor] = []
        indices = []  # of each position's taps in `parts`; padding repeats a real one
        following = []
        for (request, context), count in zip(pairs, counts, strict=True):
            first = sum(map(len, parts))
            indices.append([first + min(index, count - 1) if count else 0 for index in range(width)])
            tokens = [*context.tokens[1:], request.tokens[-1]] if request and count else []
            following.append((tokens + [0] * (width + self.lookahead))[: width + self.lookahead])
            if count:
                parts.append(context.unread()[:count])
        starts = [context.num_cached for context in contexts]
        index_table, *rest = (torch.tensor(table, device="cpu") for table in (indices, following, starts, counts))
        (taps,) = self.workspace.run(None, lambda index: (torch.cat(parts)[index],), index_table)
        return Unread(taps, *rest)


def last_of(states: Tensor, counts: Tensor) -> Tensor:
    """Return each row's last entry of `states` [rows, width, ...] that is not padding."""
    return states[torch.arange(len(counts), device=counts.device), (counts - 1).clamp_min(0)]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask [rows, 1, queries, keys] that transformers' layers take, for bools [rows, queries, keys]."""
    return visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]
