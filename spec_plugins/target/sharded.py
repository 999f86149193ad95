"""Tensor parallelism, as a wrapper around rank 0's target.

Rank 0 alone schedules, drafts, samples, and runs processors, criteria and the streamer, so no seed or clock can make
the ranks disagree. It sends the workers each call that changes the target, and they repeat it on their own shards.
Calls wait in a queue until a pass needs the other ranks, so a round has one message.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.runner.ranks import Ranks
from spec_plugins.target import Chunks, Prompt, PromptOutputs, Target


class ShardsDivergedError(BaseException):
    """A prompt's pass has failed on this rank. The engine must not end that request alone, and go on."""


class ShardedTarget:
    """Implements `Target`. As a context manager, it dismisses the workers, who raise whatever error ended it."""

    is_paged = False

    def __init__(self, shard: Target, ranks: Ranks) -> None:
        self.has_diverged = False  # a pass has failed on this rank, and the others may be anywhere in it
        self._shard = shard
        self._ranks = ranks
        self._pending: list[tuple[str, tuple[Any, ...]]] = []

    def __enter__(self) -> "ShardedTarget":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.has_diverged:
            self.flush()
            self._ranks.share(None)
            self._ranks.share_error(error)

    @property
    def splits_prompts(self) -> bool:
        return self._shard.splits_prompts

    @property
    def max_query_len(self) -> int:
        return self._shard.max_query_len

    @property
    def batch_size(self) -> int:
        return self._shard.batch_size

    def flush(self) -> None:
        """Send what is queued, if only an empty list. An idle driver must, or the workers' wait times out."""
        calls = self._pending
        self._pending = []
        self._ranks.share(calls)

    def add(self, slot: int, prompt: Prompt, scope: Hashable) -> None:
        self._call("add", slot, prompt, scope)

    def load_from_disk(self, slot: int, required_length: int) -> None:
        """A sharded target keeps nothing there."""

    def num_computed(self, slot: int) -> int:
        return self._shard.num_computed(slot)

    def reserve(self, slot: int, length: int, required_length: int) -> bool:
        return self._call("reserve", slot, length, required_length)

    def forward(self, batch: ForwardBatch, chunks: Chunks) -> tuple[ForwardOutput, PromptOutputs]:
        self.has_diverged = True
        self._pending.append(("forward", (batch, chunks)))
        try:
            self.flush()
            outputs = self._shard.forward(batch, chunks)
        except Exception as error:
            if chunks:
                raise ShardsDivergedError(f"A pass of the sharded target failed: {error}") from error
            raise
        self.has_diverged = False
        return outputs

    def commit(self, paths: Mapping[int, Sequence[int]], lengths: Mapping[int, int], num_committed: int) -> None:
        self._call("commit", paths, lengths, num_committed)

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        self._call("free", slots, is_intact)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        return self._shard.fork(traits)

    def close(self, num_committed: int) -> None:
        self._call("close", num_committed)

    def _call(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._shard, method)(*arguments)
        self._pending.append((method, arguments))
        return result


@torch.no_grad()
def follow(shard: Target, ranks: Ranks) -> None:
    """Repeat rank 0's calls on a worker's `shard`, until rank 0 dismisses it."""
    calls: Any = []
    while calls is not None:
        for method, arguments in calls:
            getattr(shard, method)(*arguments)
        calls = ranks.share(None)
    ranks.raise_shared()
