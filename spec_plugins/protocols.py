"""What drafters and verifiers implement, and what they are handed.

The dataclasses gain fields over time. Plugins build only `Draft` and `Team`, and read the others by name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

    from spec_plugins.call import Call
    from spec_plugins.drafting.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    """One round's request for one row's draft."""

    tokens: Sequence[int]  # the prompt, without padding, and the output so far; it grows between rounds
    max_tokens: int  # at least 1; tokens past it are dropped
    sampler: Sampler  # for drafters that have logits
    row: int = 0  # of the batch
    source: Sequence[int] = ()  # the encoder's input, where that is text
    ahead: int = 0  # how many of `tokens`, at their end, are another drafter's; only for a state that `looks_ahead`


@dataclass(frozen=True)
class Draft:
    """Proposed tokens, for a drafter that has more to say than a list of ids."""

    tokens: Sequence[int]
    confidence: Sequence[float] | None = None  # for each token, its chance to be kept if those before it are
    parents: Sequence[int] | None = None  # for a tree: the index of the earlier token that each follows, or -1


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """What became of a round, including one in which no draft was asked for."""

    tokens: Sequence[int]  # the row's whole text so far: the prompt, without padding, and the output of all rounds
    drafted: int
    accepted: int
    row: int = 0


@dataclass(frozen=True, kw_only=True)
class Scored:
    """What the target made of one row's tokens in one pass, those that it went on to refuse included."""

    before: Sequence[int]  # the row's tokens before the first of them
    tokens: Sequence[int]
    parents: Sequence[int]  # the index of the token that each follows, or -1 for the first
    logits: Tensor  # [tokens, vocab], after each token and before any processor; valid only until `learn` returns
    row: int = 0


class DraftState(ABC):
    """A drafter's state for one row of one call, or for all its rows if it `supports_batches`."""

    supports_batches: bool = False  # if so, it is asked through `propose_batch`
    supports_trees: bool = False  # if so, `max_tokens` counts the tokens of a tree, and may be more than its depth
    looks_ahead: bool = False  # if so, in a team it is also asked what follows another drafter's tokens
    reads_logits: bool = False  # if so, `learn` hears of the target's passes
    cost: float = 0.0  # of drafting one token, as a share of one target step
    guess_cost: float = 0.0  # in that unit, of reading one token of `sampler.guess()` in the same step
    start_cost: float = 0.0  # in that unit, of what comes before the first draft, such as reading the prompt
    expected_acceptance: float = 0.7  # the share of tokens kept; the planner's first guess, which it corrects

    @abstractmethod
    def propose(self, request: DraftRequest) -> Sequence[int] | Draft:
        """Guess the tokens that follow `request.tokens`. An empty list passes."""

    def propose_batch(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int] | Draft]:
        """A proposal for each request. Rows that need no draft in this round are left out."""
        return [self.propose(request) for request in requests]

    def observe(self, feedback: Feedback) -> None:  # noqa: B027
        """Hear what was kept."""

    def learn(self, scored: Scored) -> None:  # noqa: B027
        """Hear the target's logits, if the state `reads_logits`."""


@dataclass(frozen=True)
class Team:
    """Drafters that work together, the cheapest first. Each is given in any form that `assistant=` takes."""

    drafters: Sequence[Any]


class Drafter(ABC):
    """A way to guess tokens. Calls and threads share one object, so what changes belongs in the state."""

    @abstractmethod
    def start(self, call: Call) -> DraftState | Team:
        """Fresh state. It is called for each row of a batch, unless it gives a team or a state for all rows."""


@dataclass(frozen=True, kw_only=True)
class Position:
    """One position of a scored draft."""

    target_scores: Tensor  # [vocab], after the call's logits processors
    sampling: bool
    draft_token: int | None  # None at the position after the draft
    drawn_from: Tensor | None = None  # [vocab]; None for a token that was not drawn at random
    noise: Tensor | None = None  # [vocab], when sampling, for a verifier that `shares_noise`

    @cached_property
    def target_probs(self) -> Tensor:
        """What plain decoding draws from here, [vocab]. One-hot without sampling."""
        return self.target_scores.softmax(-1) if self.sampling else self._one_hot(int(self.target_scores.argmax()))

    @cached_property
    def draft_probs(self) -> Tensor | None:
        """What `draft_token` was drawn from, [vocab]. One-hot for a lookup or an argmax."""
        if self.draft_token is None or self.drawn_from is not None:
            return self.drawn_from
        return self._one_hot(self.draft_token)

    def _one_hot(self, token: int) -> Tensor:
        probs = self.target_scores.new_zeros(self.target_scores.shape)
        probs[token] = 1
        return probs


@dataclass(frozen=True, kw_only=True)
class Block:
    """Every position of a round's scored drafts, on the target's device. The fields are `Position`'s, stacked."""

    target_scores: Tensor  # [rows, positions, vocab]
    sampling: bool
    draft_tokens: Tensor  # [rows, positions]; -1 after a row's draft
    drawn_from: Sequence[Sequence[Tensor | None]]  # by row and position, as far as the row's draft goes

    @cached_property
    def target_probs(self) -> Tensor:
        scores = self.target_scores
        return scores.softmax(-1) if self.sampling else self._one_hot(scores.argmax(-1))

    @cached_property
    def draft_probs(self) -> Tensor:
        """All zero after a row's draft."""
        probs = self._one_hot(self.draft_tokens)
        for row, draft in enumerate(self.drawn_from):
            for place, drawn_from in enumerate(draft):
                if drawn_from is not None:
                    probs[row, place] = drawn_from
        return probs

    def _one_hot(self, tokens: Tensor) -> Tensor:
        probs, tokens = self.target_scores.new_zeros(self.target_scores.shape), tokens[..., None]
        return probs.scatter_(-1, tokens.clamp_min(0), (tokens >= 0).to(probs.dtype))


class Verifier(ABC):
    """The rule that turns a draft into the target's own tokens. Calls and threads share one object."""

    supports_sampling: ClassVar[bool] = True
    needs_whole_draft: ClassVar[bool] = False  # if so, `choose_block` rules wherever the processors allow it
    shares_noise: ClassVar[bool] = False  # if so, it gets the noise of plain decoding's draws, and so does the sampler

    @abstractmethod
    def choose(self, position: Position) -> int:
        """The token to emit. The round goes on if it is `position.draft_token`, or another branch of the draft."""

    def choose_block(self, block: Block) -> Tensor:
        """Optional: `choose` for every position at once, as [rows, positions], without reading a tensor's values."""
        raise NotImplementedError
