"""The adaptive policy for a batch that requests join and leave. Under load it leaves the costly drafters idle.

A draft model must read every prompt and every new token, whether or not it drafts from them. So where drafts gain
little they lose, and even trying them now and then costs all of that reading.
"""

from collections.abc import Callable, Sequence
from statistics import mean
from weakref import WeakKeyDictionary

from spec_plugins.request import Request
from spec_plugins.runner.costs import RoundCosts
from spec_plugins.spec_decode import tuning
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.policy import Paths
from spec_plugins.spec_decode.policy.adaptive import AdaptivePolicy


class ServingPolicy(AdaptivePolicy):
    def __init__(
        self, team: Sequence[DrafterSlot], costs: RoundCosts, vocab_size: int, horizon: int, load: Callable[[], int]
    ) -> None:
        """`load` gives the size that the batch is about to have."""
        super().__init__(team, costs, vocab_size, horizon, ends_together=False)
        self._load, self._num_read = load, {each: WeakKeyDictionary[Request, int]() for each in team}

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        return super().begin_round(requests, max(batch_size, self._load()), grouped)

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        costly = [each for each in costly if self._load() == 1 or self._repays_reading(each, list(roots))]
        chosen = super().choose_drafters(costly, roots, max_depth)
        for drafter in chosen[:1]:
            self._num_read[drafter].update({request: len(request.drafter_ids) for request in roots})
        return chosen

    def _repays_reading(self, drafter: DrafterSlot, requests: Sequence[Request]) -> bool:
        # An idle drafter learns nothing of its acceptance, so a low one must not keep it idle for good.
        throughput = self._prior_throughput(
            drafter, max(drafter.acceptance.value, drafter.declared.expected_acceptance)
        )
        tokens_left = mean(
            min(each.params.max_new_tokens - len(each.output_ids), tuning.LIKELY_LENGTH) for each in requests
        )
        unread = sum(len(each.drafter_ids) - self._num_read[drafter].get(each, each.num_cached) for each in requests)
        saved = tokens_left * (1 - 1 / throughput)
        return throughput >= tuning.MIN_GAIN_UNDER_LOAD and saved >= unread * drafter.declared.guess_cost
