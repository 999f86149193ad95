"""Block verification (Sun et al. 2025, arXiv 2403.10444)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins import Block

from .rejection import RejectionVerifier, of_tokens, residual


class BlockVerifier(RejectionVerifier):
    """Rules on a whole draft, and accepts at least as many tokens as `rejection` on average."""

    needs_whole_draft = True

    def choose_block(self, block: Block) -> Tensor:
        tokens = block.draft_tokens
        target_probs = block.target_probs
        draft_probs = block.draft_probs
        weights, stop_probs = stopping_probs(tokens, target_probs, draft_probs)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        num_accepted = (positions * (torch.rand_like(stop_probs) < stop_probs)).amax(1, keepdim=True)
        at_end = (positions == num_accepted)[..., None]
        next_probs = torch.where(at_end, residual(weights[..., None] * target_probs, draft_probs), target_probs)
        is_accepted = positions < num_accepted
        return torch.where(is_accepted, tokens, torch.multinomial(next_probs.flatten(0, 1), 1).view_as(tokens))


def stopping_probs(tokens: Tensor, target_probs: Tensor, draft_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the paper's `w` and `h`, each [rows, positions], for accepting the tokens before a position.

    The draft is accepted up to the last position whose uniform draw is below its `h`. The draft's probabilities are
    zero at the position after a row's draft, so there `h` equals `w`, and further on both are zero.
    """
    ratios = torch.where(tokens >= 0, of_tokens(target_probs, tokens) / of_tokens(draft_probs, tokens), 0)
    weights = [torch.ones_like(ratios[:, 0])]
    for ratio in ratios.T[:-1]:
        weights.append((weights[-1] * ratio).nan_to_num(nan=0).clamp_max(1))
    stacked = torch.stack(weights, dim=1)
    excess = F.relu(stacked[..., None] * target_probs - draft_probs).sum(-1)
    return stacked, (excess / (excess + (1 - stacked))).nan_to_num(nan=0)
