"""Choose each round's drafter and the size of its draft, for the most expected tokens per unit of time.

Time is counted in plain steps of the target, and is worth the tokens that it has yielded of late. So a choice pays
if the tokens that it is expected to add are more than `rate` times its cost. Choices depend on the tokens so far and
on costs that are known beforehand, never on the clock.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, repeat
from typing import Literal

from spec_plugins.costs import RoundCosts, max_query_len
from spec_plugins.drafting import tree
from spec_plugins.drafting.acceptance import Mean
from spec_plugins.drafting.member import Member
from spec_plugins.drafting.tree import Node
from spec_plugins.output import Output, Row

AUTO_LIMIT = 31

_MAX_LONE_COST = 0.5  # costs are rough, so a drafter that the user chose alone gets the benefit of the doubt
_MAX_PAUSE = 16  # rounds, unless a try costs more than the share below
_PROBE_SHARE = 0.015
_START_SHARE = 0.02  # of a call's time, that may go into starting a drafter that seems not to pay
_LAG = 6.0  # a batch ends with its slowest row, so one that leads by this many tokens counts 1/e as much
_LAG_ROWS = 4  # past so many rows the lag shrinks in proportion, since some row is then likely to gain nothing
_MEMORY = 0.95

Paths = Mapping[Row, Sequence[Node]]  # from the root of each row's tree


class Planner:
    """A fixed length is taken as given."""

    def __init__(
        self, draft_tokens: int | Literal["auto"], costs: RoundCosts, members: Sequence[Member], output: Output
    ) -> None:
        self.fixed = draft_tokens != "auto"
        auto_limit = min(AUTO_LIMIT, max_query_len(len(output.rows), output.vocab_size) - 1)
        self.limit = auto_limit if draft_tokens == "auto" else int(draft_tokens)
        self._costs, self._output, self._alone = costs, output, len(members) == 1
        self._gained, self._spent, self._width = (Mean(guess, 2, _MEMORY) for guess in (1.0, 1.0, 2.0))
        self._weights: dict[Row, float] = {}
        self._surplus, self._rest, self._next_rest = 1.0, 0, 2
        self.members = [each for each in members if self.fixed or self._alone or self._is_worth_starting(each)]
        self._gained.value = max([4 / 3, *map(self._first_rate, self.members)])

    def begin(self, rows: Sequence[Row]) -> bool:
        """Start a round. False for a plain step, while looking for drafts costs more than it gains."""
        self._costs.at(self._output.settled)
        shortest = min(len(row.new) for row in rows)
        lag = _LAG * min(1, _LAG_ROWS / len(rows))
        weights = [math.exp((shortest - len(row.new)) / lag) for row in rows]
        self._weights = dict(zip(rows, (weight / sum(weights) for weight in weights), strict=True))
        self._rest -= 1
        return self._rest < 0 and self.limit > 0

    def drafters(self, members: Sequence[Member], roots: Paths, depth: int) -> list[Member]:
        """Of the `members` that cost something, those to try, the most promising first.

        If none pays, each is still probed at growing intervals.
        """
        if self.fixed:
            return list(reversed(members))
        worth = {each: max(self._totals(each, roots, 0, depth, False), default=0) for each in members}
        if paying := sorted((each for each in members if worth[each] > 0), key=worth.__getitem__, reverse=True):
            paying[0].pause = 0
            return paying
        for member in members:
            longest = max(_MAX_PAUSE, round(member.state.cost / _PROBE_SHARE))
            if member.idle >= max(member.pause, 0 if self._alone else longest // 4):
                member.pause = min(max(2, 2 * member.idle), longest)
                return [member]
        return []

    def wants_more(self, member: Member, paths: Paths, drawn: int, depth: int, prepaid: bool) -> bool:
        """Whether to draw after `drawn` tokens. Rows that have not got so far count as average."""
        if self.fixed or (not drawn and member.idle >= _MAX_PAUSE):
            return True
        return any(total > 0 for total in self._totals(member, paths, drawn, depth, prepaid))

    def width(self, chances: Mapping[Row, Sequence[float]], at_least: int) -> int:
        """How many nodes of each row to score, given their chances in the order to score them."""
        longest = max(map(len, chances.values()))
        if self.fixed or not longest:
            return longest
        gains = (
            self._joint({row: each[place] if place < len(each) else 0.0 for row, each in chances.items()})
            for place in range(longest)
        )
        rate = self._rate
        worth = [gain - rate * self._costs(count + 1) for count, gain in enumerate(accumulate(gains, initial=0.0))]
        return max(range(at_least, longest + 1), key=worth.__getitem__)

    def observe(self, gained: Mapping[Row, int], width: int, drafting_cost: float, looked: bool) -> None:
        """A round has scored `width` nodes of each row. It `looked` for drafts unless it was a plain step."""
        tokens = sum(self._weights[row] * count for row, count in gained.items())
        cost = self._costs(width + 1) + drafting_cost + looked * self._costs.looking * len(self.members)
        self._gained.add(tokens)
        self._spent.add(cost)
        self._width.add(width)
        if looked and not self.fixed and self._costs.looking > _PROBE_SHARE / 4:
            self._surplus = self._surplus * 0.9 + tokens - cost
            if tokens > cost:
                self._next_rest = 2
            elif self._surplus < 0:
                self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, 2 * _MAX_PAUSE)

    @property
    def _rate(self) -> float:
        return max(1.0, self._gained.value / self._spent.value)

    def _totals(self, member: Member, paths: Paths, drawn: int, depth: int, prepaid: bool) -> Iterator[float]:
        """What one more draw is worth, then two, and so on: the tokens that they add to the trees, less their cost."""
        rate, state, total = self._rate, member.state, 0.0
        step = min(member.token_cost, _MAX_LONE_COST) if self._alone else member.token_cost
        outlooks = {row: _outlook(path[: drawn + 1], member) for row, path in paths.items() if len(path) > drawn}
        cost = 0.0 if prepaid else step
        for place in range(drawn + 1, depth + 1):
            seen = {row: next(outlook) for row, outlook in outlooks.items()}
            with_draw, without = (self._joint({row: each[i] for row, each in seen.items()}) for i in (0, 1))
            price = rate * self._costs.slope(max(place, round(self._width.value)))
            if with_draw <= price:
                return
            total += with_draw - max(without, price) - rate * cost
            yield total
            guessed = next(iter(seen.values()))[2] if member.helpers else 0.0
            cost = min(step, state.guess_cost + (1 - guessed) * state.cost) if member.helpers else step

    def _joint(self, chances: Mapping[Row, float]) -> float:
        """The tokens that the batch gains from a token of each row. Rows that are left out count as average."""
        if len(self._weights) == 1:
            return next(iter(chances.values()))
        if self._output.rows_wait:
            return math.prod(chances.values()) ** (len(self._weights) / len(chances))
        weights = [self._weights[row] + 1e-12 for row in chances]
        return sum(map(float.__mul__, weights, chances.values())) / sum(weights)

    def _first_rate(self, member: Member) -> float:
        """The rate of `member` alone, if its first guess at its acceptance holds."""
        if not member.state.cost:
            return 1.0
        gains = accumulate(member.acceptance.value**count for count in range(AUTO_LIMIT))
        return max(gain / (self._costs(count + 1) + count * member.state.cost) for count, gain in enumerate(gains))

    def _is_worth_starting(self, member: Member) -> bool:
        saved = self._output.limit * max(_START_SHARE, 1 - 1 / self._first_rate(member))
        return member.state.start_cost <= saved


def _outlook(path: Sequence[Node], member: Member) -> Iterator[tuple[float, float, float]]:
    """For each depth below `path`: the chance to get there with `member`'s draws, without them, and in one step."""
    with_draws = without = tree.chance(path)
    for chance in chain((chance for _, chance in path[-1].likeliest()), repeat(0.0)):
        with_draws *= 1 - (1 - chance) * (1 - member.acceptance.value)
        without *= chance
        yield with_draws, without, chance
