"""One drafter of a team, with what the rounds so far have shown of its acceptance and its cost."""

from collections.abc import Callable
from itertools import accumulate
from typing import Literal, NamedTuple

from spec_plugins.api import DraftState
from spec_plugins.spec_decode.acceptance import AcceptanceEstimator, MovingAverage, log_odds
from spec_plugins.spec_decode.draft_states import DraftStates
from spec_plugins.spec_decode.tree import Node

DrawMode = Literal["greedy", "random", "coupled"]

MAX_GUESS = 15

_MEMORY = 0.95
_PRIORS: dict[DrawMode, tuple[tuple[float, float], tuple[float, float]]] = {
    "greedy": ((1.0, 1.15), (1.0, 1.15)),
    "random": ((0.8, 0.5), (-0.7, 0.8)),
    "coupled": ((-0.5, 0.9), (-0.5, 0.9)),
}


class DrawEstimators(NamedTuple):
    draw: AcceptanceEstimator
    alternative: AcceptanceEstimator  # for the runners-up that go into the tree beside a draw


class DrafterSlot:
    def __init__(self, name: str, position: int, first_state: DraftState, start: Callable[[], object]) -> None:
        """`position` counts from the team's cheapest drafter. `start` makes a further state."""
        self.name, self.states = name, DraftStates(name, first_state, start)
        self.declared = declared = first_state  # for the flags and costs, which all of a drafter's states share
        self.is_free = not (declared.cost or declared.round_cost)  # a lookup, which is asked in every round
        self.helpers: list[DrafterSlot] = []  # in this round, the cheaper drafters that guess its next draws
        self.was_asked = False
        self.failure: str | None = None  # why it has stopped drafting
        self.idle_rounds = 0

        expected, default = min(max(declared.expected_acceptance, 0.01), 0.99), DraftState.expected_acceptance
        bias = log_odds(expected, 1 - expected) - log_odds(default, 1 - default)
        priority = 0 if self.is_free else position + 1
        self.proposal_estimator = AcceptanceEstimator(name, priority, expected, bias)  # for ids that it did not draw
        self.draw_estimators = {
            mode: DrawEstimators(
                AcceptanceEstimator(name, priority, expected, draw[0] + bias, draw[1]),
                # A drafter close to the target is right even where it is unsure, so its alternatives are not.
                AcceptanceEstimator(name, priority, expected, alternative[0] - max(bias, 0), alternative[1]),
            )
            for mode, (draw, alternative) in _PRIORS.items()
        }
        self._first_choices = {self.proposal_estimator, *(each.draw for each in self.draw_estimators.values())}
        self.acceptance = MovingAverage(expected, 6, _MEMORY)  # of its first choices
        self.step_cost = MovingAverage(declared.cost, 2, _MEMORY)  # with all that its helpers spend
        self.tokens_per_step = MovingAverage(1, 2, _MEMORY)

    @property
    def costly_helper(self) -> "DrafterSlot | None":
        return next((each for each in reversed(self.helpers) if not each.is_free), None)

    @property
    def token_cost(self) -> float:
        """The cost of a drafted token: as of late, or as a helper's present acceptance would have it."""
        if (helper := self.costly_helper) is None:
            return self.step_cost.value / self.tokens_per_step.value
        each = helper.token_cost + self.declared.guess_cost
        yields = accumulate(helper.acceptance.value**count for count in range(MAX_GUESS))
        return min((self.declared.cost + count * each) / tokens for count, tokens in enumerate(yields))

    def has_proposed(self, node: Node) -> bool:
        return any(estimator.drafter == self.name for estimator in node.evidence)

    def update_acceptance(self, node: Node, token: int) -> None:
        """Note that `token` was emitted after `node`."""
        if firsts := [child for child in node.children if not self._first_choices.isdisjoint(child.evidence)]:
            self.acceptance.add(any(child.token == token for child in firsts))
