"""The target as the engine sees it: a model with a KV cache, which reads prompts and scores drafts for slots."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.target.logprobs import Logprob, logprobs_of


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the target reads before a request's next token. Requests that hold the same object share one prefill."""

    token_ids: list[int]  # of its last positions: a given cache or embeddings may stand for the others
    length: int  # its positions in the KV cache
    attended: np.ndarray | None = None  # its attention mask, as bools; None if that hides nothing
    position_ids: list[Any] | None = None  # of the positions that a given cache lacks; None if they count from 0
    embeddings: Tensor | None = None  # of the same positions, in the place of their tokens
    horizons: Mapping[int | None, np.ndarray] = field(default_factory=dict)  # of the same positions; see `Segment`
    # Only a server's requests have these.
    images: Mapping[int, Tensor] = field(default_factory=dict)  # for a native target: embeddings, by first position
    media: Mapping[str, Tensor] = field(default_factory=dict)  # for any other: the model's inputs besides the tokens
    num_generated: int = 0  # its last tokens, that were its request's output before a preemption
    num_top_logprobs: int | None = None  # if given, each of its tokens is scored, so none comes from the prefix cache

    @classmethod
    def of(cls, token_ids: Sequence[int]) -> "Prompt":
        return cls(list(token_ids), len(token_ids))

    @property
    def is_shareable(self) -> bool:
        """Whether its tokens alone say what another prompt's keys can spare it."""
        return not (self.images or self.media) and self.num_top_logprobs is None

    @property
    def position_offset(self) -> int:
        """A new token's position id, less its index in the KV cache."""
        return np.max(self.position_ids[-1]).item() + 1 - self.length if self.position_ids else 0

    def logprobs(self, logits: Tensor, start: int) -> list[Logprob]:
        """Score the tokens that `logits` predict, given those of its positions from `start` on."""
        return logprobs_of(self.token_ids[start + 1 :], logits, self.num_top_logprobs or 0)

    def extended(self, token_ids: Sequence[int]) -> "Prompt":
        """Return a server's prompt with its output so far, to be read again after preemption."""
        added = range(self.length, self.length + len(token_ids))
        return replace(
            self,
            token_ids=[*self.token_ids, *token_ids],
            length=added.stop,
            position_ids=self.position_ids and [*self.position_ids, *(self.position_offset + index for index in added)],
            horizons={
                window: np.concatenate([horizon, added]).astype(int) for window, horizon in self.horizons.items()
            },
            num_generated=len(token_ids),
            num_top_logprobs=None,
        )

    def chunk_end(self, stop: int) -> int:
        """Return the first position from `stop` on at which a chunk may end: no earlier token sees past it."""
        if self.media:
            return self.length
        return max([stop, *(int(horizon[:stop].max()) + 1 for horizon in self.horizons.values())])

    @property
    def unpadded_ids(self) -> list[int]:
        ids = self.token_ids
        mask = self.attended
        if mask is None or len(mask) < len(ids):
            return list(ids)
        return list(compress(ids, mask[len(mask) - len(ids) :]))


@dataclass(frozen=True)
class Chunk:
    """The next tokens of a slot's prompt."""

    stop: int  # the prompt's positions that are cached after it
    twins: Sequence[int] = ()  # if the prompt ends here, other slots that get the same contents


@dataclass(frozen=True)
class PromptOutput:
    logits: Tensor  # [vocab], after the prompt
    # By layer, [..., positions, width], with padding. The positions are the last ones: a given cache has the others.
    hidden_states: Mapping[int, Tensor] = field(default_factory=dict)
    logprobs: Sequence[Logprob] = ()  # if the prompt asks for them, of each of its tokens but the first


Chunks = Mapping[int, Chunk]  # by slot
PromptOutputs = dict[int, PromptOutput]  # by slot, of the prompts that a pass has ended


class Target(Protocol):
    """Lengths count positions in the KV cache, a prompt's included."""

    @property
    def is_paged(self) -> bool:
        """Whether prompt chunks share a pass with drafts, and twins share their blocks."""

    @property
    def splits_prompts(self) -> bool:
        """Whether a chunk may be less than the rest of its prompt."""

    @property
    def max_query_len(self) -> int:
        """The most tokens of one running slot that the next pass may read."""

    @property
    def batch_size(self) -> int:
        """The rows that a round costs, idle ones included."""

    def add(self, slot: int, prompt: Prompt, scope: Hashable) -> None:
        """Give a free slot a prompt. It takes no memory yet."""

    def load_from_disk(self, slot: int, required_length: int) -> None:
        """Count what the disk has of the slot's prompt as computed, once there is room for `required_length`."""

    def num_computed(self, slot: int) -> int:
        """Return how much of the slot's prompt is read or in the prefix cache. Its next chunk starts there."""

    def reserve(self, slot: int, length: int, required_length: int) -> bool:
        """Take the memory for `length` positions, if there is room to go on to `required_length`."""

    def forward(self, batch: ForwardBatch, chunks: Chunks) -> tuple[ForwardOutput, PromptOutputs]:
        """Score the running slots' tokens and read the chunks. Unless it `is_paged`, a pass has only one of the two."""

    def commit(self, paths: Mapping[int, Sequence[int]], lengths: Mapping[int, int], num_committed: int) -> None:
        """Keep each slot's path through its tree, and then truncate to `lengths`.

        No later truncation undoes any of a request's first `num_committed` output tokens.
        """

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        """End the slots. Unless their contents are known to be intact, no more of them goes into the prefix cache."""

    def fork(self, traits: ModelTraits) -> ModelRunner:
        """Return a runner for a copy of the target, which continues the running slots until the next pass."""

    def close(self, num_committed: int) -> None:
        """Free all. A cache that the caller gets is left as plain decoding would, with so many new tokens."""
