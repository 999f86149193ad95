"""Modified rejection sampling (Chen et al. 2023, arXiv 2302.01318)."""

import torch
from torch import Tensor

from spec_plugins import Block, Position, Verifier


class RejectionVerifier(Verifier):
    """The paper's rule, which gives the target's distribution for any draft. The default with sampling."""

    def choose(self, position: Position) -> int:
        token = position.draft_token
        target_probs = position.target_probs
        draft_probs = position.draft_probs
        if token is None or draft_probs is None:
            return int(torch.multinomial(target_probs, 1))
        uniform = float(torch.rand((), dtype=torch.float64, device="cpu"))
        if accepts(token, target_probs, draft_probs, uniform):
            return token
        return int(torch.multinomial(residual(target_probs, draft_probs), 1))

    def choose_block(self, block: Block) -> Tensor:
        tokens = block.draft_tokens
        target_probs = block.target_probs
        draft_probs = block.draft_probs
        target_token_probs = of_tokens(target_probs, tokens)
        draft_token_probs = of_tokens(draft_probs, tokens)
        accepted = (torch.rand_like(draft_token_probs) * draft_token_probs < target_token_probs) & (tokens >= 0)
        recovered = torch.multinomial(residual(target_probs, draft_probs).flatten(0, 1), 1).view_as(tokens)
        return torch.where(accepted, tokens, recovered)


def accepts(token: int, target_probs: Tensor, draft_probs: Tensor, uniform: float) -> bool:
    """Test `u < q(x) / p(x)` with no division, where q is the target's distribution and p the draft's.

    The inequality is strict, so a draw of 0 accepts no token that the target forbids.
    """
    return uniform * float(draft_probs[token]) < float(target_probs[token])


def of_tokens(probs: Tensor, tokens: Tensor) -> Tensor:
    """Each token's own probability, [rows, positions]. Where a token is -1, the value means nothing."""
    return probs.gather(-1, tokens.clamp_min(0)[..., None])[..., 0]


def residual(target_probs: Tensor, draft_probs: Tensor) -> Tensor:
    """Return `max(0, q - p)`, not normalised. Where rounding makes it all zero, p equals q, so return q to sample."""
    excess = (target_probs - draft_probs).clamp_min(0)
    return torch.where(excess.sum(-1, keepdim=True) > 0, excess, target_probs)
