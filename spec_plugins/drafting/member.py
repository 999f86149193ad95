"""One drafter in one call, and what the call has shown of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from spec_plugins.drafting.acceptance import Mean, Voice, log_odds
from spec_plugins.drafting.tree import Node
from spec_plugins.errors import PluginError
from spec_plugins.output import Output
from spec_plugins.protocols import DraftState

MAX_GUESS = 15

_USUAL = DraftState.expected_acceptance
_MEMORY = 0.95
# A voice's first level and slope, for a draw and for its second choices, by how it was drawn. They are fitted to
# SmolLM2's 135M and 1.7B models, and each call corrects them.
_PRIORS = {
    "likeliest": ((1.0, 1.15), (1.0, 1.15)),  # comes more often than its probability says
    "random": ((0.8, 0.5), (-0.7, 0.8)),  # is often kept although it is unlikely
    "noise": ((-0.5, 0.9), (-0.5, 0.9)),  # the noise makes it look surer than it is
}


@dataclass(eq=False)
class Member:
    name: str
    start: Callable[[], object]  # for a further row
    states: list[DraftState]
    helpers: list["Member"] = field(default_factory=list)  # the members before it that can look ahead for it
    asked: bool = False  # whether it has had a turn
    failure: str | None = None  # why its model cannot draft, once a pass has shown that
    idle: int = 0  # rounds since it last drafted
    pause: int = 0  # rounds after which it is tried, even if it seems not to pay

    @property
    def state(self) -> DraftState:
        return self.states[0]

    @property
    def costly_helper(self) -> "Member | None":
        return next((each for each in reversed(self.helpers) if each.state.cost), None)

    @property
    def token_cost(self) -> float:
        """Of a drafted token: as of late, or as a helper's present acceptance would have it."""
        if (helper := self.costly_helper) is None:
            return self.step_cost.value / self.step_yield.value
        each = helper.token_cost + self.state.guess_cost
        yields = accumulate(helper.acceptance.value**count for count in range(MAX_GUESS))
        return min((self.state.cost + count * each) / tokens for count, tokens in enumerate(yields))

    def has_proposed(self, node: Node) -> bool:
        return any(voice.name == self.name for voice in node.votes)

    def learn(self, node: Node, token: int) -> None:
        """The output got `token` after `node`."""
        firsts = [child for child in node.children if self.draws in child.votes or self.proposals in child.votes]
        if firsts:
            self.acceptance.add(any(child.token == token for child in firsts))

    def begin(self, rows: int, place: int, output: Output) -> None:
        state = self.state
        for _ in range(rows - 1):
            more = state if state.supports_batches else self.start()
            if not isinstance(more, DraftState):
                raise PluginError(f"The drafter {self.name!r} must return a DraftState for every row.")
            self.states.append(more)
        expected = min(max(state.expected_acceptance, 0.01), 0.99)
        voice = partial(Voice, self.name, place + 1 if state.cost else 0, expected)
        # A drafter close to the target is right even where it is unsure, and so its second choices are not.
        level = log_odds(expected, 1 - expected) - log_odds(_USUAL, 1 - _USUAL)
        self.proposals = voice(level)
        first, second = _PRIORS["noise" if output.noise else "random" if output.sampling else "likeliest"]
        self.draws, self.seconds = voice(first[0] + level, first[1]), voice(second[0] - max(level, 0), second[1])
        self.acceptance = Mean(expected, 6, _MEMORY)  # of its first choices
        self.step_cost = Mean(state.cost, 2, _MEMORY)  # with all that its helpers spend
        self.step_yield = Mean(1, 2, _MEMORY)  # tokens that a step gives
