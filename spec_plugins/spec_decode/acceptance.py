"""Estimate the probability that a drafted token is accepted, from its drafter's confidence."""

import math

_DRIFT = 0.003  # variance that the bias gains at each update, since a text changes as it goes
_MAX_LOG_ODDS = 6.0


def log_odds(probability: float, against: float) -> float:
    return math.log(max(probability, 1e-4) / max(against, 0.01))


class AcceptanceEstimator:
    """A logistic model for one kind of token from one drafter: `log odds = bias + slope * evidence`."""

    def __init__(self, drafter: str, priority: int, expected: float, bias: float, slope: float = 1.0) -> None:
        """`expected` is the prior probability of a token that comes with no confidence."""
        self.drafter, self.priority, self._bias, self._slope = drafter, priority, bias, slope
        self.default_evidence = (log_odds(expected, 1 - expected) - bias) / slope
        self._covariance = (0.6, 0.0, 0.04)

    def odds(self, evidence: float) -> float:
        return math.exp(min(self._bias + self._slope * evidence, _MAX_LOG_ODDS))

    def update(self, evidence: float, chance: float, kept: bool) -> None:
        level, both, slope = self._covariance
        towards = level + both * evidence, both + slope * evidence
        information = chance * (1 - chance)
        step = 1 / (1 + information * (towards[0] + towards[1] * evidence))
        self._bias += step * towards[0] * (kept - chance)
        self._slope = max(0.0, self._slope + step * towards[1] * (kept - chance))
        shrink = step * information
        self._covariance = (
            level - shrink * towards[0] ** 2 + _DRIFT,
            both - shrink * towards[0] * towards[1],
            slope - shrink * towards[1] ** 2,
        )


class MovingAverage:
    """An exponential moving average, whose `prior` counts as `weight` observations."""

    def __init__(self, prior: float, weight: float, decay: float) -> None:
        self.value, self._weight, self._decay = prior, weight, decay

    def add(self, value: float) -> None:
        self._weight = self._weight * self._decay + 1
        self.value += (value - self.value) / self._weight

    def age(self) -> None:
        """Let the next observation count for more."""
        self._weight = max(2.0, self._weight * self._decay)
