"""Verification without sampling."""

from spec_plugins import Position, Verifier


class GreedyVerifier(Verifier):
    """Keeps a token if it is the target's most likely one. The default without sampling."""

    supports_sampling = False

    def choose(self, position: Position) -> int:
        return int(position.target_scores.argmax())
