"""Decide how long each draft is. Choices depend on the tokens so far and on sizes, never on the clock."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Literal

from spec_plugins.protocols import DraftState

Drafts = Sequence[Sequence[float | None]]

AUTO_LIMIT = 24

# The cost of a draft step is a rough estimate, so a drafter that the user chose gets the benefit of the doubt.
_MAX_DRAFT_COST = 0.5
_MAX_PAUSE = 16
_PROBE_GAIN = 1.5  # tokens a row from a round, at which drafting is tried again at once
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

    Costs are in passes over one token of each row, and a kept token is worth what a token has cost of late.
    `drafts` holds the drafter's confidence in each token, for each row that has not stopped.
    """

    def __init__(
        self,
        draft_tokens: int | Literal["auto"],
        pass_cost: Callable[[int], float],
        state: DraftState,
        batch: int,
        in_step: bool,
    ) -> None:
        self._fixed = None if draft_tokens == "auto" else int(draft_tokens)
        self._pass_cost = lambda width: pass_cost(batch * width) / pass_cost(batch)
        self._draft_cost = min(state.cost, _MAX_DRAFT_COST) * (
            1 if state.supports_batches else batch / pass_cost(batch)
        )
        self._in_step = in_step
        self._acceptance = Acceptance(state.expected_acceptance)
        self._spent, self._gained = 3.0, 4.0
        self._idle, self._pause = 0, 1  # rounds without a draft, and how many to wait before trying again

    def limit(self) -> int:
        """The most tokens to ask for in this round."""
        return AUTO_LIMIT if self._fixed is None else self._fixed

    def wants_more(self, drafts: Drafts, drawn: int) -> bool:
        """Whether to spend a draft step after `drawn` tokens. Rows that have not got so far count as average."""
        if self._fixed is not None or (not drawn and self._idle >= self._pause):
            return True
        chances = [self._chance([*draft[:drawn], None]) for draft in drafts if len(draft) >= drawn]
        mean = sum(chances) / len(chances)
        return self._pays(chances + [mean] * (len(drafts) - len(chances)), drawn + 1, self._draft_cost)

    def worth_scoring(self, drafts: Drafts, at_least: int) -> int:
        """How many tokens of each row, which are drafted already, to send to the target."""
        longest = max(map(len, drafts))
        if self._fixed is not None:
            return longest
        for count in range(max(at_least, self._idle >= self._pause), longest):
            chances = [self._chance(draft[: count + 1]) if len(draft) > count else 0.0 for draft in drafts]
            if not self._pays(chances, count + 1, 0.0):
                return count
        return longest

    def observe(self, drafts: Drafts, verdicts: Sequence[Sequence[bool]]) -> None:
        """`verdicts` says, of each token that a row gained, whether it was the draft's."""
        for draft, row in zip(drafts, verdicts, strict=True):
            for confidence, kept in zip(draft, row, strict=False):
                self._acceptance.learn(confidence, kept)
        drafted, gained = max(map(len, drafts)), sum(map(len, verdicts)) / len(verdicts)
        self._spent = self._spent * _DECAY + self._pass_cost(drafted + 1) + drafted * self._draft_cost
        self._gained = self._gained * _DECAY + gained
        if gained >= _PROBE_GAIN:
            self._pause = 1
        elif drafted and self._idle >= self._pause:
            self._pause = min(2 * self._pause, _MAX_PAUSE)
        self._idle = 0 if drafted else self._idle + 1

    def _chance(self, draft: Sequence[float | None]) -> float:
        return math.prod(map(self._acceptance.chance, draft))

    def _pays(self, chances: Sequence[float], place: int, draft_cost: float) -> bool:
        """Whether the `place`th token of the drafts is worth scoring, given each row's chance to keep it."""
        tokens = math.prod(chances) if self._in_step else sum(chances) / len(chances)
        gain = tokens * min(1.0, self._spent / self._gained)
        return gain > draft_cost + self._pass_cost(place + 1) - self._pass_cost(place)
