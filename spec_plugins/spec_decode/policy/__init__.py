"""Choose which drafter runs and how long its draft is. A policy changes the speed, and cannot change the output.

It never sees a choice that could bias a sample: `spec_decode/exactness.py` makes those.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from spec_plugins.request import Request
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.tree import Node

Paths = Mapping[Request, Sequence[Node]]  # from the root of each request's tree


class DraftPolicy(Protocol):
    drafters: Sequence[DrafterSlot]  # those of the team that it uses
    num_alternatives: int  # runners-up that go into the tree beside each draw
    verifies_every_draw: bool  # greedy draws too, which exactness would let it drop

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        """Return the most draft tokens for each request. If `grouped`, one rejection ends the round for all."""

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        """Return the `costly` drafters to try, in order, until one proposes. The free ones have proposed already."""

    def wants_more(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int, prepaid: bool) -> bool:
        """Return whether each request draws again. A `prepaid` draw has its logits from a guess, and needs no step."""

    def draft_len(self, probabilities: Mapping[Request, Sequence[float]], at_least: int) -> int:
        """Return how many nodes of each tree to verify, given their probabilities of acceptance in ranked order."""

    def update(self, num_emitted: Mapping[Request, int], draft_len: int, drafting_cost: float) -> None:
        """Hear how a round went."""
