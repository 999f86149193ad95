"""The adaptive policy for a batch that requests join and leave. Under load it leaves the costly drafters idle.

A draft model must prefill every prompt and read every new token, whether or not it drafts from them. So drafts that
gain little lower the throughput, and even an occasional trial of the drafter pays for all of those tokens.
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
        self._load = load
        self._num_read = {drafter: WeakKeyDictionary[Request, int]() for drafter in team}

    def begin_round(self, requests: Sequence[Request], batch_size: int, grouped: bool) -> int:
        return super().begin_round(requests, max(batch_size, self._load()), grouped)

    def choose_drafters(self, costly: Sequence[DrafterSlot], roots: Paths, max_depth: int) -> Sequence[DrafterSlot]:
        costly = [drafter for drafter in costly if self._load() == 1 or self._repays_reading(drafter, list(roots))]
        chosen = super().choose_drafters(costly, roots, max_depth)
        if chosen:
            self._num_read[chosen[0]].update({request: len(request.drafting.token_ids) for request in roots})
        return chosen

    def _repays_reading(self, drafter: DrafterSlot, requests: Sequence[Request]) -> bool:
        # An idle drafter learns nothing of its acceptance, so a low estimate must not keep it idle for good.
        throughput = self._prior_throughput(
            drafter, max(drafter.acceptance.value, drafter.declared.expected_acceptance)
        )
        tokens_left = mean(
            min(request.params.max_new_tokens - len(request.output_ids), tuning.LIKELY_LENGTH) for request in requests
        )
        unread = sum(
            len(request.drafting.token_ids) - self._num_read[drafter].get(request, request.usage.num_cached)
            for request in requests
        )
        saved = tokens_left * (1 - 1 / throughput)
        return throughput >= tuning.MIN_GAIN_UNDER_LOAD and saved >= unread * drafter.declared.guess_cost
