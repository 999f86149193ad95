"""Tensor parallelism for `generate`, as a wrapper around the target.

The driver alone drafts, samples, and runs processors, criteria and the streamer. Before each pass it sends the workers
the batch, and the cache operations since the last pass, in one broadcast. So no seed or clock can make ranks disagree.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.runner.live import LiveTarget
from spec_plugins.runner.mirror import MirroredTarget
from spec_plugins.runner.ranks import Ranks
from spec_plugins.runner.target import TargetRunner
from spec_plugins.utils.transfers import Token, pad_tokens

# A message is a flat list of records: an operation, a slot, the number of values, and the values.
_END, _PATH, _LENGTH, _COMMITTED, _FREE, _TOKENS, _PARENTS, _CLOSE = range(8)
_VALUES_PER_SLOT = 3 * (MAX_DRAFT_TOKENS + 1) + 32  # a path, tokens and parents, and every record's header


class ParallelRunner:
    """Has the methods of the driver's `inner` shard. As a context manager, it tells the workers how the call went."""

    def __init__(self, inner: TargetRunner, ranks: Ranks) -> None:
        self._inner, self._ranks = inner, ranks
        self._message_len = inner.batch_size * _VALUES_PER_SLOT
        self._pending: list[Token] = []
        self._workers_listen = True  # they do not during a pass, or after one has failed
        self._is_closed = False

    def __getattr__(self, name: str) -> Any:
        """Pass on what the workers need not repeat. No request joins a sharded batch."""
        if name not in ("max_query_len", "batch_size", "fork"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __enter__(self) -> "ParallelRunner":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._workers_listen:
            self._ranks.share_error(error)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        self._workers_listen = False
        self._queue(_TOKENS, batch.tokens)
        self._queue(_PARENTS, batch.parents)
        self._send()
        output = self._inner.forward(batch)
        self._workers_listen = True
        return output

    def commit_accepted_path(self, paths: Mapping[int, Sequence[int]]) -> None:
        self._queue(_PATH, paths)
        self._inner.commit_accepted_path(paths)

    def truncate(self, lengths: Mapping[int, int], num_committed: int = sys.maxsize) -> None:
        self._queue(_LENGTH, {slot: [length] for slot, length in lengths.items()})
        self._queue(_COMMITTED, {0: [num_committed]})
        self._inner.truncate(lengths, num_committed)

    def free(self, slots: Collection[int]) -> None:
        self._queue(_FREE, dict.fromkeys(slots, ()))
        self._inner.free(slots)

    def close(self, length: int) -> None:
        if self._workers_listen and not self._is_closed:
            self._queue(_CLOSE, {0: [length]})
            self._send()
        self._is_closed = True
        self._inner.close(length)

    def _queue(self, operation: int, by_slot: Mapping[int, Sequence[Token]]) -> None:
        for slot, values in by_slot.items():
            self._pending += [operation, slot, len(values), *values]

    def _send(self) -> None:
        message, self._pending = pad_tokens([self._pending], self._message_len, _END, self._ranks.device), []
        self._ranks.broadcast(message[0])


Target = TargetRunner | ParallelRunner | LiveTarget | MirroredTarget


def run_worker(target: TargetRunner, ranks: Ranks) -> None:
    """Repeat on `target` what the driver does on its own shard, until the driver closes it."""
    message = torch.empty(target.batch_size * _VALUES_PER_SLOT, dtype=torch.long, device=ranks.device)
    while True:
        ranks.broadcast(message)
        records = _parse(message.tolist())
        if records[_PATH]:
            target.commit_accepted_path(records[_PATH])
        if records[_LENGTH]:
            target.truncate({slot: length for slot, (length,) in records[_LENGTH].items()}, *records[_COMMITTED][0])
        if records[_FREE]:
            target.free(records[_FREE])
        if records[_CLOSE]:
            target.close(*records[_CLOSE][0])
            return ranks.raise_shared()
        target.forward(ForwardBatch(records[_TOKENS], records[_PARENTS]))


def _parse(message: list[int]) -> list[dict[int, list[int]]]:
    """Return each operation's values by slot."""
    records: list[dict[int, list[int]]] = [{} for _ in range(_CLOSE + 1)]
    start = 0
    while message[start] != _END:
        operation, slot, count = message[start : start + 3]
        start += 3 + count
        records[operation][slot] = message[start - count : start]
    return records
