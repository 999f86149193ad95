"""One drafter of a team, with what the rounds so far have shown of its acceptance and its cost."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from numbers import Integral

from spec_plugins.api.drafter import DraftState
from spec_plugins.errors import PluginError
from spec_plugins.spec_decode import tuning
from spec_plugins.spec_decode.acceptance import AcceptanceEstimator, MovingAverage, log_odds
from spec_plugins.spec_decode.draft_states import DraftStates
from spec_plugins.spec_decode.tree import Node

MAX_GUESS = 15  # guessed tokens that a drafter's forward pass may read in addition to its own


class DrafterSlot:
    def __init__(self, name: str, first_state: DraftState, start: Callable[[], object]) -> None:
        """`start` makes another state of the same drafter."""
        self.name = name
        self.states = DraftStates(name, first_state, start)
        self.declared = declared = first_state  # for the flags and costs, which all of a drafter's states share
        layers = declared.target_layers
        if not isinstance(layers, Iterable) or not all(isinstance(layer, Integral) for layer in layers):
            raise PluginError(f"The drafter {name!r} must give target_layers as a list of indices, not {layers!r}.")
        self.layers = tuple(map(int, layers))
        self.is_free = not (declared.cost or declared.round_cost)  # a lookup, which is asked in every round
        self.helpers: list[DrafterSlot] = []  # in this round, the cheaper drafters that guess its next draws
        self.was_asked = False
        self.failure: str | None = None  # why it has stopped drafting
        self.idle_rounds = 0

        expected = min(max(declared.expected_acceptance, 0.01), 0.99)
        default = DraftState.expected_acceptance
        bias = log_odds(expected, 1 - expected) - log_odds(default, 1 - default)
        self.proposal_estimator = AcceptanceEstimator(name, expected, bias)  # for ids that it did not draw
        self.draw_estimator = AcceptanceEstimator(name, expected, bias)
        # A drafter close to the target is right even where it is unsure, so its runners-up are seldom accepted.
        self.alternative_estimator = AcceptanceEstimator(name, expected, -max(bias, 0))
        self.acceptance = MovingAverage(expected, tuning.ACCEPTANCE_PRIOR_WEIGHT)  # of its first choices
        self.step_cost = MovingAverage(declared.cost, tuning.COST_PRIOR_WEIGHT)  # with all that its helpers spend
        self.tokens_per_step = MovingAverage(1, tuning.COST_PRIOR_WEIGHT)

    @property
    def failure_warning(self) -> str:
        return f"The drafter {self.name!r} stopped drafting: {self.failure}"

    @property
    def costly_helper(self) -> "DrafterSlot | None":
        return next((helper for helper in reversed(self.helpers) if not helper.is_free), None)

    @property
    def token_cost(self) -> float:
        """The cost of a drafted token: the recent average, or with a costly helper an estimate from its acceptance."""
        helper = self.costly_helper
        if helper is None:
            return self.step_cost.value / self.tokens_per_step.value
        per_guessed_token = helper.token_cost + self.declared.guess_cost
        yields = accumulate(helper.acceptance.value**count for count in range(MAX_GUESS))
        return min((self.declared.cost + count * per_guessed_token) / tokens for count, tokens in enumerate(yields))

    def has_proposed(self, node: Node) -> bool:
        return any(estimator.drafter == self.name for estimator in node.evidence)

    def update_acceptance(self, node: Node, token: int) -> None:
        """Note that `token` was emitted after `node`."""
        first_choices = {self.draw_estimator, self.proposal_estimator}
        firsts = [child for child in node.children if not first_choices.isdisjoint(child.evidence)]
        if firsts:
            self.acceptance.add(any(child.token == token for child in firsts))
