"""Verification without sampling."""

from torch import Tensor

from spec_plugins import Block, Position, Verifier


class GreedyVerifier(Verifier):
    """Keeps a token if it is the target's most likely one. The default without sampling."""

    supports_sampling = False

    def choose(self, position: Position) -> int:
        return int(position.target_scores.argmax())

    def choose_block(self, block: Block) -> Tensor:
        return block.target_scores.argmax(-1)
