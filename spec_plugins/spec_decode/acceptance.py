"""Estimate the probability that a drafted token is accepted, from its drafter's confidence."""

import math

from spec_plugins.spec_decode import tuning

_TINY = 1e-9  # keeps logarithms and exponentials finite


def log_odds(probability: float, against: float) -> float:
    return math.log(max(probability, _TINY) / max(against, tuning.MIN_DOUBT))


class AcceptanceEstimator:
    """Estimates one kind of token from one drafter. Its log odds of acceptance are the drafter's plus a learnt bias."""

    def __init__(self, drafter: str, expected: float, bias: float) -> None:
        """`expected` is the prior probability of a token that comes with no confidence."""
        self.drafter = drafter
        self._bias = bias
        self.default_evidence = log_odds(expected, 1 - expected) - bias

    def odds(self, evidence: float) -> float:
        """`evidence` is the log odds that the drafter gave the token."""
        return math.exp(min(self._bias + evidence, -math.log(_TINY)))

    def update(self, predicted: float, accepted: bool, batch_size: int) -> None:
        """Take a gradient step on the log loss. A batch takes many steps in a round, so its steps are shorter."""
        self._bias += tuning.LEARNING_RATE / math.sqrt(batch_size) * (accepted - predicted)


class MovingAverage:
    """An exponential moving average, whose `prior` counts as `weight` observations."""

    def __init__(self, prior: float, weight: float) -> None:
        self.value = prior
        self._weight = weight

    def add(self, value: float) -> None:
        self._weight = self._weight * tuning.DECAY + 1
        self.value += (value - self.value) / self._weight

    def age(self) -> None:
        """Let the next observation count for more."""
        self._weight = max(tuning.COST_PRIOR_WEIGHT, self._weight * tuning.DECAY)
