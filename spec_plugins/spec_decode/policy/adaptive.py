"""The policy of `draft_tokens="auto"`: the most expected tokens per unit of time.

Time is counted in plain decode steps of the target. The `throughput` is the recent number of tokens per such step. So
a choice is profitable if its expected tokens exceed its cost times the throughput. Choices depend on the tokens so far
and on costs that are known beforehand, never on the clock.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, repeat

from spec_plugins.request import Request
from spec_plugins.runner.costs import RoundCosts, max_query_len
from spec_plugins.spec_decode import tuning
from spec_plugins.spec_decode.acceptance import MovingAverage
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.policy import DraftPolicy, Paths
from spec_plugins.spec_decode.tree import Node, path_probability

MAX_DRAFT_LEN = 31


class AdaptivePolicy(DraftPolicy):
    verifies_every_draw = False

    def __init__(
        self, team: Sequence[DrafterSlot], costs: RoundCosts, vocab_size: int, max_new_tokens: int, ends_together: bool
    ) -> None:
        """With `ends_together`, the requests' results are returned together, so the slowest requests count most."""
        self._costs = costs
        self._vocab_size = vocab_size
        self._ends_together = ends_together
        self._is_alone = len(team) == 1
        self._max_new_tokens = self._tokens_left = max_new_tokens
        self.drafters = list(filter(self._is_worth_starting, team))
        self.num_alternatives = tuning.NUM_ALTERNATIVES
        prior_throughput = max([1.0, *map(self._prior_throughput, self.drafters)])
        self._tokens = MovingAverage(prior_throughput, tuning.COST_PRIOR_WEIGHT)
        self._time = MovingAverage(1.0, tuning.COST_PRIOR_WEIGHT)
        self._draft_len = MovingAverage(1.0, tuning.COST_PRIOR_WEIGHT)
        self._retry_after = dict.fromkeys(team, 0)  # idle rounds after which an unprofitable drafter is tried
        self._weights: dict[Request, float] = {}  # of this round's requests; they sum to 1
        self._grouped = False
        self._surplus = 1.0  # tokens that asking the drafters has gained recently, less its cost
        self._cooldown = 0  # rounds left in which no drafter is asked
        self._next_cooldown = 2

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        """It rests during a cooldown, which follows rounds in which asking the drafters cost more than it gained."""
        shortest = min(requests, key=lambda request: len(request.output_ids))
        self._costs.resize(batch_size, shortest.inputs.ids.shape[1], len(shortest.output_ids))
        lag = tuning.BATCH_LAG / len(requests) if self._ends_together else math.inf
        weights = [math.exp((len(shortest.output_ids) - len(request.output_ids)) / lag) for request in requests]
        self._weights = dict(zip(requests, (weight / sum(weights) for weight in weights), strict=True))
        self._grouped = grouped
        self._tokens_left = self._max_new_tokens - len(shortest.output_ids)
        self._cooldown -= 1
        self.is_resting = self._cooldown >= 0
        return min(MAX_DRAFT_LEN, max_query_len(batch_size, self._vocab_size) - 1)

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        """Return the profitable drafters, best first. If there is none, each is still tried at growing intervals."""
        costly = [drafter for drafter in costly if drafter.was_asked or self._is_worth_starting(drafter)]
        profit = {drafter: max(self._profits(drafter, roots, 0, max_depth, False), default=0) for drafter in costly}
        profitable = [drafter for drafter in costly if profit[drafter] > 0]
        if profitable:
            profitable.sort(key=profit.__getitem__, reverse=True)
            self._retry_after[profitable[0]] = 0
            return profitable
        for drafter in costly:
            cost = drafter.declared.cost + drafter.declared.round_cost
            longest = max(tuning.MAX_IDLE_ROUNDS, round(cost / tuning.RETRY_SHARE))
            if drafter.idle_rounds >= max(self._retry_after[drafter], 0 if self._is_alone else longest // 4):
                self._retry_after[drafter] = min(max(2, 2 * drafter.idle_rounds), longest)
                return [drafter]
        return []

    def wants_more(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int, prepaid: bool) -> bool:
        if not num_drawn and drafter.idle_rounds >= tuning.MAX_IDLE_ROUNDS:
            return True
        return any(profit > 0 for profit in self._profits(drafter, paths, num_drawn, max_depth, prepaid))

    def num_draws(self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int) -> int:
        """A drafter that was chosen draws at least once, since that is how an unprofitable one is tried."""
        profits = [0.0, *self._profits(drafter, paths, num_drawn, max_depth, False)]
        return max(int(not num_drawn), profits.index(max(profits)))

    def draft_len(self, probabilities: Mapping[Request, Sequence[float]], at_least: int) -> int:
        longest = max(map(len, probabilities.values()))
        throughput = self._throughput
        gains = (
            self._batch_gain(
                {request: ranked[index] if index < len(ranked) else 0.0 for request, ranked in probabilities.items()}
            )
            for index in range(longest)
        )
        profits = [
            gain - throughput * self._costs(1 + size) for size, gain in enumerate(accumulate(gains, initial=0.0))
        ]
        return max(range(at_least, longest + 1), key=profits.__getitem__)

    def update(self, num_emitted: Mapping[Request, int], draft_len: int, drafting_cost: float) -> None:
        tokens = sum(self._weights[request] * count for request, count in num_emitted.items())
        asked = not self.is_resting
        cost = self._costs(1 + draft_len) + drafting_cost + asked * self._costs.asking * len(self.drafters)
        self._tokens.add(tokens)
        self._time.add(cost)
        self._draft_len.add(draft_len)
        if asked and self._costs.asking > tuning.RETRY_SHARE / 4:
            self._surplus = self._surplus * tuning.DECAY + tokens - cost
            if tokens > cost:
                self._next_cooldown = 2
            elif self._surplus < 0:
                self._cooldown = self._next_cooldown
                self._next_cooldown = 2 * min(self._cooldown, tuning.MAX_IDLE_ROUNDS)

    @property
    def _throughput(self) -> float:
        return max(1.0, self._tokens.value / self._time.value)

    def _profits(
        self, drafter: DrafterSlot, paths: Paths, num_drawn: int, max_depth: int, prepaid: bool
    ) -> Iterator[float]:
        """Yield the profit, in tokens, of one more draw, then of two, and so on."""
        throughput = self._throughput
        declared = drafter.declared
        is_trusted = self._is_alone and not self._costs.is_timed_whole  # the user's choice outweighs an estimate
        token_cost = min(drafter.token_cost, tuning.MAX_LONE_COST) if is_trusted else drafter.token_cost
        forecasts = {
            request: _forecast(path[: num_drawn + 1], drafter) for request, path in paths.items() if path[num_drawn:]
        }
        profit = 0.0
        cost = (0.0 if prepaid else token_cost) + (0.0 if num_drawn else declared.round_cost)
        for depth in range(num_drawn + 1, max_depth + 1):
            at_depth = {request: next(forecast) for request, forecast in forecasts.items()}
            with_draws = self._batch_gain({request: chances[0] for request, chances in at_depth.items()})
            without = self._batch_gain({request: chances[1] for request, chances in at_depth.items()})
            verify_cost = throughput * self._costs.slope(max(depth, round(self._draft_len.value)))
            if with_draws <= verify_cost:
                return
            profit += with_draws - max(without, verify_cost) - throughput * cost
            yield profit
            cost = token_cost
            if drafter.helpers:  # a step whose token the helpers have guessed costs only the reading of that token
                cost = min(cost, declared.guess_cost + (1 - next(iter(at_depth.values()))[2]) * declared.cost)

    def _batch_gain(self, probabilities: Mapping[Request, float]) -> float:
        """Return the tokens that the batch gains from one token of each request. Absent requests count as average."""
        if len(self._weights) == 1:
            return next(iter(probabilities.values()))
        if self._grouped:
            return math.prod(probabilities.values()) ** (len(self._weights) / len(probabilities))
        weights = [self._weights[request] + 1e-12 for request in probabilities]
        worth = tuning.BATCH_WORTH ** (1 - 1 / len(self._weights)) if self._ends_together else 1.0
        return worth * sum(map(float.__mul__, weights, probabilities.values())) / sum(weights)

    def _prior_throughput(self, drafter: DrafterSlot, acceptance: float | None = None) -> float:
        """Return the throughput of `drafter` alone at its best fixed length, by default at its recent acceptance."""
        if drafter.is_free:
            return 1.0
        acceptance = acceptance or drafter.acceptance.value
        gains = accumulate(acceptance**size for size in range(MAX_DRAFT_LEN))
        times = (
            self._costs(1 + size) + size * drafter.declared.cost + (size > 0) * drafter.declared.round_cost
            for size in range(MAX_DRAFT_LEN)
        )
        return max(gain / time for gain, time in zip(gains, times, strict=True))

    def _is_worth_starting(self, drafter: DrafterSlot) -> bool:
        """Return whether the rest of the call repays the drafter's start, at the present batch size."""
        saved = self._tokens_left * max(tuning.RETRY_SHARE, 1 - 1 / self._prior_throughput(drafter))
        return self._is_alone or drafter.declared.start_cost <= saved


def _forecast(path: Sequence[Node], drafter: DrafterSlot) -> Iterator[tuple[float, float, float]]:
    """Yield three probabilities for each depth below `path`.

    They are: to be accepted that deep with `drafter`'s draws; with only the nodes that are in the tree already; and for
    the tree's node at that depth, given its parent.
    """
    with_draws = without = path_probability(path)
    for probability in chain((given_parent for _, given_parent in path[-1].likeliest_chain()), repeat(0.0)):
        with_draws *= 1 - (1 - probability) * (1 - drafter.acceptance.value)
        without *= probability
        yield with_draws, without, probability
