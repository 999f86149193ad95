"""Choose which drafter runs and how long its draft is. A policy changes the speed, and cannot change the output.

The choices that could bias a sample are made in `spec_decode/exactness.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spec_plugins.request import Request
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.tree import Node

Paths = Mapping[Request, Sequence[Node]]  # from the root of each request's tree


class DraftPolicy(ABC):
    """By default a policy takes all that the drafters offer, up to the limit that `begin_round` returns."""

    drafters: Sequence[DrafterSlot]  # the members of the team that the policy uses
    num_alternatives = 0  # runners-up that go into the tree beside each draw
    verifies_every_draw = True  # greedy draws too, which exactness would let it drop
    is_resting = False  # no drafter is to be asked in this round

    @abstractmethod
    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        """Return the most draft tokens for each request. If `grouped`, one rejection ends the round for all."""

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        """Return the `costly` drafters to try, in order, until one proposes. The free ones have proposed already."""
        return costly[::-1]

    def wants_more(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int, prepaid: bool) -> bool:
        """Return whether each request draws again. A `prepaid` draw has its logits from a guess, and needs no step."""
        return True

    def num_draws(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int) -> int:
        """Return how many more tokens each request draws, where that must be settled before the first is seen."""
        return max_depth - num_drawn

    def draft_len(self, probabilities: Mapping[Request, Sequence[float]], at_least: int) -> int:
        """Return how many nodes of each tree to verify, given their probabilities of acceptance in ranked order."""
        return max(map(len, probabilities.values()))

    def update(self, num_emitted: Mapping[Request, int], draft_len: int, drafting_cost: float) -> None:  # noqa: B027
        """Learn from a finished round."""


@dataclass
class FixedPolicy(DraftPolicy):
    """The paper's algorithm (Chen et al. 2023, arXiv 2302.01318): the same number of draft tokens in every round."""

    drafters: Sequence[DrafterSlot]
    num_draft_tokens: int

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        return self.num_draft_tokens
