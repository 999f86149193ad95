"""Grow a round's trees. The free drafters go first, then one that costs something, helped by those before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spec_plugins.drafting import proposals, tree
from spec_plugins.drafting.member import MAX_GUESS, Member
from spec_plugins.drafting.planner import Planner
from spec_plugins.drafting.sampler import Sampler
from spec_plugins.drafting.tree import Node
from spec_plugins.errors import PluginError
from spec_plugins.output import Output, Row
from spec_plugins.protocols import DraftRequest
from spec_plugins.running.runner import BlockError

_SECOND_CHOICES = 7
_GUESS_WORTH = 0.7  # of a step that a right guess saves, since the draft may have ended before it
_MIN_CHANCE = 0.01


@dataclass
class Lane:
    """What the drafters have of one row. The lists are their own copies."""

    tokens: list[int]  # the prompt without its padding, and the output
    source: list[int]  # an encoder's input
    known: int = 0  # how many new tokens are among `tokens`

    def catch_up(self, row: Row) -> None:
        self.tokens += row.new[self.known :]
        self.known = len(row.new)


@dataclass(frozen=True)
class Setting:
    """What stays the same in all turns of a call."""

    lanes: Sequence[Lane]
    planner: Planner
    output: Output
    barred: frozenset[int]
    branches: bool  # whether the target can score a tree


class Turn:
    """One member's turn, for the target or for a costlier member that it `serves`."""

    def __init__(
        self, setting: Setting, member: Member, depths: Mapping[Row, int], serves: Member | None = None
    ) -> None:
        self._setting, self.member, self._depths, self._serves = setting, member, depths, serves
        self.output, self.barred = setting.output, setting.barred
        self.cost = 0.0
        self.samplers: dict[Row, Sampler] = {}
        self._decided: dict[int, bool] = {}  # by the number of draws before; it holds for all rows

    def take(self, paths: Mapping[Row, list[Node]], lead: bool = False) -> bool:
        """Add the member's proposals at the end of `paths`. False if it has none.

        A drafter that may `lead` draws at random, where no other has. The draws of the rest are mere guesses.
        """
        setting, member, output, fixed = self._setting, self.member, self.output, self._setting.planner.fixed
        lead = lead and all(path[-1].drawn is None for path in paths.values())
        self.at_random = lead and output.sampling and not output.noise
        self.binding = lead and (self.at_random or fixed or output.on_device or output.rows_wait)
        self.second_choices = _SECOND_CHOICES if setting.branches and not fixed else 0
        requests = [self._request(row, path) for row, path in paths.items()]
        bounds = proposals.Bounds(output.vocab_size, self.barred, output.eos_tokens, 0 if fixed else _MIN_CHANCE)
        proposed = False
        for (row, path), request, proposal in zip(paths.items(), requests, self._ask(requests), strict=True):
            drawn = self.samplers[row]._drawn
            proposals.add(proposal, member.proposals, path[-1], drawn, request.max_tokens, self._depths[row], bounds)
            proposed = proposed or any(member.has_proposed(child) for child in path[-1].children)
        self._count_costs(paths)
        self.samplers = {}  # they refer back to the turn
        return proposed

    def pays(self, sampler: Sampler) -> bool:
        drawn = len(sampler._drawn)
        if not drawn and (self.member.state.cost or not self.binding):  # that came with the turn, or is free
            return True
        if self._serves is not None:
            return _guess_pays(self._serves, tree.chance(sampler._path[-drawn - 1 :]), self.member)
        if drawn not in self._decided:
            paths = {row: each._path for row, each in self.samplers.items()}
            depth, prepaid = max(self._depths.values()), sampler._guessed is not None
            self._decided[drawn] = self._setting.planner.wants_more(self.member, paths, drawn, depth, prepaid)
        return self._decided[drawn]

    def guess(self, sampler: Sampler) -> list[int]:
        member, path, row = self.member, sampler._path, sampler._row
        if not member.helpers:
            return []
        room = min(MAX_GUESS, sampler._limit - len(sampler._drawn) - 1)
        helper = member.costly_helper
        if helper is not None and room and _guess_pays(member, 1.0, helper):
            turn = Turn(self._setting, helper, {row: path[-1].depth + room}, serves=member)
            turn.take({row: path})
            self.cost += turn.cost
        guess: list[int] = []
        reach = 1.0
        for node, chance in path[-1].likeliest():
            if len(guess) == room or not _guess_pays(member, reach := reach * chance):
                break
            guess.append(node.token)
        self.cost += len(guess) * member.state.guess_cost
        return guess

    def drew(self, sampler: Sampler) -> None:
        """The free helpers say what follows the draw, if they have not yet."""
        row, tip = sampler._row, sampler._path[-1]
        if tip.depth >= self._depths[row] or tip.token in self.output.eos_tokens:
            return
        for helper in self.member.helpers:
            if not helper.state.cost and not any(map(helper.has_proposed, tip.children)):
                Turn(self._setting, helper, self._depths, serves=self.member).take({row: sampler._path})

    def _request(self, row: Row, path: list[Node]) -> DraftRequest:
        setting, lane, ahead = self._setting, self._setting.lanes[row.index], [node.token for node in path[1:]]
        limit = min(setting.planner.limit, self._depths[row] - len(ahead))
        self.samplers[row] = sampler = Sampler(self, row, path, limit)
        return DraftRequest(
            tokens=lane.tokens + ahead if ahead else lane.tokens,
            max_tokens=setting.planner.limit if setting.branches and self.member.state.supports_trees else limit,
            sampler=sampler,
            row=row.index,
            source=lane.source,
            ahead=len(ahead),
        )

    def _ask(self, requests: list[DraftRequest]) -> Sequence[Any]:
        """A member whose model cannot read a block passes from then on. What it has drawn is still verified."""
        self.member.asked = True
        try:
            if self.member.failure is None:
                return self._propose(requests)
        except BlockError as error:
            self.member.failure = str(error)
        return [[] for _ in requests]

    def _propose(self, requests: list[DraftRequest]) -> Sequence[Any]:
        member = self.member
        if not member.state.supports_batches:
            return [member.states[request.row].propose(request) for request in requests]
        proposed = member.state.propose_batch(requests)
        if not isinstance(proposed, Sequence) or len(proposed) != len(requests):
            raise PluginError(f"The drafter {member.name!r} must return a list with a proposal for each request.")
        return proposed

    def _count_costs(self, paths: Mapping[Row, list[Node]]) -> None:
        member, samplers = self.member, self.samplers.values()
        steps, tokens = max(each._steps for each in samplers), max(len(each._drawn) for each in samplers)
        if tokens or member.state.cost:
            member.idle = 0
        if not member.state.cost:
            return
        if not tokens:  # it returned ids without drawing them
            steps = tokens = max(1, *(len(list(path[-1].likeliest())) for path in paths.values()))
        self.cost += steps * member.state.cost * (1 if member.state.supports_batches else len(paths))
        member.step_cost.add(self.cost / steps)
        member.step_yield.add(tokens / steps)


def _guess_pays(reader: Member, reach: float, helper: Member | None = None) -> bool:
    """Whether a guessed token saves `reader` more than it costs. It is one at `reach`, or `helper`'s next after it."""
    saved, cost = _GUESS_WORTH * reach * reader.state.cost, reader.state.guess_cost
    if helper is not None:
        saved, cost = saved * helper.acceptance.value, cost + helper.token_cost
    return saved > cost
