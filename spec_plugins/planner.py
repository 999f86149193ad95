"""Decide how long each draft is. Choices depend on the tokens so far and on sizes, never on the clock."""

from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Literal

from spec_plugins.protocols import DraftState

AUTO_LIMIT = 24

# The cost of a draft step is a rough estimate, so a drafter that the user chose gets the benefit of the doubt.
_MAX_DRAFT_COST = 0.5
_MAX_PAUSE = 16
_BUCKET_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_DECAY = 0.97
_TRUST = 0.95  # the chance given at first to a token that the drafter is certain of
_PRIOR_WEIGHT = 6.0  # a first guess counts as this many observations


class Acceptance:
    """Learns, within one call, the chance that a token is kept, given the drafter's confidence in it."""

    def __init__(self, expected: float) -> None:
        self._kept, self._seen = expected * _PRIOR_WEIGHT, _PRIOR_WEIGHT
        # A drafter close to the target is right even where it is unsure, so its doubts are scaled down.
        self._misses, self._expected_misses = (1 - expected) / (1 - DraftState.expected_acceptance), 1.0
        self._buckets = [[0, 0] for _ in range(len(_BUCKET_EDGES) + 1)]  # kept, seen

    def chance(self, confidence: float | None = None) -> float:
        if confidence is None:
            return self._kept / self._seen
        prior = (_TRUST * confidence) ** (self._misses / self._expected_misses)
        kept, seen = self._buckets[bisect(_BUCKET_EDGES, confidence)]
        return (kept + _PRIOR_WEIGHT * prior) / (seen + _PRIOR_WEIGHT)

    def learn(self, confidence: float | None, kept: bool) -> None:
        self._kept = self._kept * _DECAY + kept
        self._seen = self._seen * _DECAY + 1
        if confidence is not None:
            self._misses += not kept
            self._expected_misses += 1 - _TRUST * confidence
            bucket = self._buckets[bisect(_BUCKET_EDGES, confidence)]
            bucket[0] += kept
            bucket[1] += 1


class Planner:
    """A fixed length is taken as given. With "auto", a token is drafted while its expected gain covers its cost.

    Costs are in single-token target passes, and a kept token is worth what a token has cost of late.
    """

    def __init__(
        self, draft_tokens: int | Literal["auto"], pass_cost: Callable[[int], float], state: DraftState
    ) -> None:
        self._fixed = None if draft_tokens == "auto" else int(draft_tokens)
        self._pass_cost = pass_cost
        self._draft_cost = min(state.cost, _MAX_DRAFT_COST)
        self._acceptance = Acceptance(state.expected_acceptance)
        self._spent, self._gained = 3.0, 4.0
        self._idle, self._pause = 0, 1  # rounds without a draft, and how many to wait before trying again

    def limit(self) -> int:
        """The most tokens to ask for in this round."""
        return AUTO_LIMIT if self._fixed is None else self._fixed

    def wants_more(self, confidence: Sequence[float | None]) -> bool:
        """Whether to spend a draft step on a token after these."""
        if self._fixed is not None or (not confidence and self._idle >= self._pause):
            return True
        return self._pays([*confidence, None], self._draft_cost)

    def worth_scoring(self, confidence: Sequence[float | None], at_least: int) -> int:
        """How many of these tokens, which are drafted already, to send to the target."""
        if self._fixed is not None:
            return len(confidence)
        count = max(at_least, self._idle >= self._pause)
        while count < len(confidence) and self._pays(confidence[: count + 1], 0.0):
            count += 1
        return min(count, len(confidence))

    def observe(self, confidence: Sequence[float | None], accepted: int) -> None:
        for index, value in enumerate(confidence[: accepted + 1]):
            self._acceptance.learn(value, index < accepted)
        drafted = len(confidence)
        self._spent = self._spent * _DECAY + self._pass_cost(drafted + 1) + drafted * self._draft_cost
        self._gained = self._gained * _DECAY + accepted + 1
        if accepted:
            self._pause = 1
        elif drafted and self._idle >= self._pause:
            self._pause = min(2 * self._pause, _MAX_PAUSE)
        self._idle = 0 if drafted else self._idle + 1

    def _pays(self, confidence: Sequence[float | None], draft_cost: float) -> bool:
        """Whether the last of these tokens is worth its row. It gains a token only if all of them are kept."""
        gain = min(1.0, self._spent / self._gained)
        for value in confidence:
            gain *= self._acceptance.chance(value)
        rows = len(confidence) + 1
        return gain > draft_cost + self._pass_cost(rows) - self._pass_cost(rows - 1)
