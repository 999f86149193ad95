"""The base of every head's static draft state. It keeps the KV cache of all rows in one workspace, and fills it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins import Call, DraftRequest, Features

from ..state import Context, HeadState

WIDTH = 16  # tokens per row of the batched pass that caches what the last round accepted
CHUNK = 256  # tokens of each prefill pass, which one row takes when it has more to read, such as its prompt


class Unread(NamedTuple):
    """Each row's positions that the head has yet to read, with padding after them."""

    taps: Tensor  # [rows, width, layers * target width]
    following: Tensor  # [rows, width + lookahead]: the token after each position
    starts: Tensor  # [rows]: how many positions the head has cached
    counts: Tensor  # [rows]


class StaticHeadState(HeadState):
    """A request's row in the workspace is its `row`. The rows that are not asked for a draft are padding."""

    lookahead = 0  # tokens that a position reads past the one after it
    num_kept = 0  # trailing positions that only a round's last pass may read, since the draft starts from their outputs

    def __init__(
        self, call: Call, head: Any, target_layers: Sequence[int], shapes: Sequence[tuple[int, int, torch.dtype]]
    ) -> None:
        """`shapes` are those of each layer's keys, and then its values."""
        super().__init__(call, head, target_layers)
        self.workspace = call.workspace(head, shapes)
        self._new_rows: set[int] = set()  # their buffers may hold another request's entries

    def read(self, buffers: Sequence[Tensor], unread: Unread) -> tuple[Tensor, ...]:
        """Write the keys and values of `unread` into `buffers`, which have its rows."""
        raise NotImplementedError

    def new_cache(self) -> None:
        """A row has no cache object: the workspace holds the KV cache of every row."""

    def on_prefill(self, features: Features) -> None:
        super().on_prefill(features)
        self._new_rows.add(features.row)

    def on_finish(self) -> None:
        super().on_finish()
        self.workspace.close()

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int
    ) -> tuple[list[Tensor], Unread, list[DraftRequest | None]]:
        """Prefill each request until at most `WIDTH` positions are unread, and reserve `spare` slots for its draft.

        Return the KV buffers, what is left to read, and the request of each row of the buffers.
        """
        longest = max(context.num_cached + len(context.tokens) for context in self.contexts.values())
        buffers = self.workspace.reserve(1 + max(self.contexts), longest + WIDTH + spare)
        by_row: list[DraftRequest | None] = [None] * len(buffers[0])
        for request in requests:
            row = request.row
            context = self.contexts[row]
            by_row[row] = request
            is_new = row in self._new_rows
            if not is_new and len(context.tokens) <= WIDTH:
                continue
            row_buffers = [buffer[row, None] for buffer in buffers]
            if is_new:
                for buffer in row_buffers:
                    buffer.zero_()
                self._new_rows.discard(row)
            # A short prompt takes a prefill pass too, so that a longer prompt later brings no new shape.
            while is_new or len(context.tokens) > WIDTH:
                self.workspace.run(None, partial(self._read, row_buffers), *self._unread([request], [context], CHUNK))
                context.commit(min(CHUNK, max(0, len(context.tokens) - max(1, self.num_kept))))
                is_new = False
        return buffers, self._unread(by_row, [self.contexts.get(row) for row in range(len(by_row))], WIDTH), by_row

    def commit(self, requests: Sequence[DraftRequest]) -> None:
        """Record that the positions which `catch_up` left unread are now cached, except the last `num_kept`."""
        for request in requests:
            context = self.contexts[request.row]
            context.commit(max(0, len(context.tokens) - self.num_kept))

    def _read(self, buffers: Sequence[Tensor], *unread: Tensor) -> tuple[Tensor, ...]:
        return self.read(buffers, Unread(*unread))

    def _unread(
        self, requests: Sequence[DraftRequest | None], contexts: Sequence[Context | None], width: int
    ) -> Unread:
        parts = []
        indices = []
        following = []
        counts: list[int] = []
        for request, context in zip(requests, contexts, strict=True):
            tokens = [*context.tokens[1:], request.tokens[-1]] if request and context and context.tokens else []
            first = sum(counts)
            count = min(width, len(tokens))
            if context and count:
                parts.append(context.unread()[:count])
            indices.append([first + min(index, count - 1) if count else 0 for index in range(width)])
            following.append((tokens + [0] * (width + self.lookahead))[: width + self.lookahead])
            counts.append(count)
        starts = [context.num_cached if context else 0 for context in contexts]
        index_table, *rest = (torch.tensor(table, device="cpu") for table in (indices, following, starts, counts))
        (taps,) = self.workspace.run(None, lambda index: (torch.cat(parts)[index],), index_table)
        return Unread(taps, *rest)


def slots_from(starts: Tensor, width: int, capacity: int) -> Tensor:
    """Return [rows, width]. Padding that would lie past the `capacity` gets the last slot, which nothing reads."""
    return (starts[:, None] + torch.arange(width, device=starts.device)).clamp_max(capacity - 1)


def write(buffer: Tensor, slots: Tensor, new: Tensor) -> None:
    """Put `new` [rows, heads, width, head size] into `buffer` at `slots` [rows, width]."""
    buffer.scatter_(2, slots[:, None, :, None].expand_as(new), new.to(buffer.dtype))


def last_of(states: Tensor, counts: Tensor) -> Tensor:
    """Return each row's last entry of `states` [rows, width, ...] that is not padding."""
    return states[torch.arange(len(counts), device=counts.device), (counts - 1).clamp_min(0)]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask [rows, 1, queries, keys] that transformers' layers take, for bools [rows, queries, keys]."""
    return visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]
