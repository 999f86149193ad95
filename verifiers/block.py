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
        tokens, target_probs, draft_probs = block.draft_tokens, block.target_probs, block.draft_probs
        weights, probs = stopping_probs(tokens, target_probs, draft_probs)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        num_accepted = (positions * (torch.rand_like(probs) < probs)).amax(1, keepdim=True)
        at_end = (positions == num_accepted)[..., None]
        after = torch.where(at_end, residual(weights[..., None] * target_probs, draft_probs), target_probs)
        return torch.where(positions < num_accepted, tokens, torch.multinomial(after.flatten(0, 1), 1).view_as(tokens))


def stopping_probs(tokens: Tensor, target_probs: Tensor, draft_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the paper's `w` and `h`, each [rows, positions], for accepting the tokens before a position.

    The draft is accepted up to the last position that passes a draw against its `h`. After a draft `p` is zero, so
    there `h` is `w`, and further on both are zero.
    """
    ratios = torch.where(tokens >= 0, of_tokens(target_probs, tokens) / of_tokens(draft_probs, tokens), 0)
    weights = [torch.ones_like(ratios[:, 0])]
    for ratio in ratios.T[:-1]:
        weights.append((weights[-1] * ratio).nan_to_num(nan=0).clamp_max(1))
    stacked = torch.stack(weights, dim=1)
    excess = F.relu(stacked[..., None] * target_probs - draft_probs).sum(-1)
    return stacked, (excess / (excess + (1 - stacked))).nan_to_num(nan=0)
