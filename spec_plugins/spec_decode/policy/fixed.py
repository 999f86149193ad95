"""The paper's policy (Chen et al. 2023, arXiv 2302.01318): the same number of draft tokens in every round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spec_plugins.request import Request
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.policy import Paths


@dataclass
class FixedPolicy:
    drafters: Sequence[DrafterSlot]
    num_draft_tokens: int
    num_alternatives: int = 0
    verifies_every_draw: bool = True

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        return self.num_draft_tokens

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        return costly[::-1]

    def wants_more(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int, prepaid: bool) -> bool:
        return True

    def draft_len(self, probabilities: Mapping[Request, Sequence[float]], at_least: int) -> int:
        return max(map(len, probabilities.values()))

    def update(self, num_emitted: Mapping[Request, int], draft_len: int, drafting_cost: float) -> None:
        """It learns nothing."""
