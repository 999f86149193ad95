"""What a verifier implements, and what it is handed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from torch import Tensor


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
    noise: Tensor | None = None  # [rows, positions, vocab]

    @cached_property
    def target_probs(self) -> Tensor:
        scores = self.target_scores
        return scores.softmax(-1) if self.sampling else self._one_hot(scores.argmax(-1))

    @cached_property
    def draft_probs(self) -> Tensor:
        """All zero after a row's draft."""
        import torch  # this module loads without it

        guessed = self._one_hot(self.draft_tokens)
        width = self.draft_tokens.shape[1]
        given = (probs for draft in self.drawn_from for probs in (*draft, *[None] * (width - len(draft))))
        pairs = zip(given, guessed.flatten(0, 1).unbind(), strict=True)
        return torch.stack([one_hot if drawn is None else drawn for drawn, one_hot in pairs]).view_as(guessed)

    def _one_hot(self, tokens: Tensor) -> Tensor:
        probs = self.target_scores.new_zeros(self.target_scores.shape)
        tokens = tokens[..., None]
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
