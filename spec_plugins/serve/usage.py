"""What a request has read and written, and what speculation has spared it."""

from dataclasses import astuple, dataclass

from spec_plugins.serve.fields import Json


@dataclass(frozen=True)
class Usage:
    """All but the passes count tokens. A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0  # of the prompt, that came from the prefix cache
    output: int = 0
    reasoning: int = 0  # of the output
    passes: int = 0  # of the target, in which the output grew
    drafted: int = 0
    accepted: int = 0
    prediction_drafted: int = 0
    prediction_accepted: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(own + added for own, added in zip(astuple(self), astuple(other), strict=True)))

    @property
    def tokens_per_pass(self) -> float:
        return self.output / self.passes if self.passes else 0.0

    def speculation(self) -> Json:
        """Return what every protocol adds to its usage."""
        gain = {
            "target_passes": self.passes,
            "drafted_tokens": self.drafted,
            "accepted_tokens": self.accepted,
            "tokens_per_pass": round(self.tokens_per_pass, 2),
        }
        return {"speculation": gain}
