"""The small layers that condition each position of a block on the token drawn before it, from left to right.

Each takes one position of each row: `previous` [rows] are token ids, and `hidden` [rows, width] the block's output.
"""

from typing import Any

import torch
from torch import Tensor, nn


class CandidateSelector(nn.Module):
    """DFlash 2's selector, which keeps a position's likeliest tokens and scores each against the previous token."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k = config.selector_top_k
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, config.selector_rank))
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def forward(self, logits: Tensor, previous: Tensor, hidden: Tensor) -> Tensor:
        scores, candidates = logits.topk(self.top_k)
        query = self.predecessor_codebook[previous] * self.hidden_projection(hidden)
        scores = scores + (self.successor_codebook[candidates] * query[:, None]).sum(-1)
        return torch.full_like(logits, -torch.inf).scatter_(-1, candidates, scores)


class MarkovHead(nn.Module):
    """DSpark's low-rank table of what follows each token. Its variants add a gate on `hidden`, or a recurrent state."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        rank = config.markov_rank
        width = config.hidden_size
        kind = config.markov_head_type
        if kind not in ("vanilla", "gated", "rnn"):
            raise ValueError(f"its markov_head_type is {kind!r}, and not vanilla, gated or rnn.")
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)
        self.gate_proj = nn.Linear(width + rank, rank) if kind == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + width, 3 * rank) if kind == "rnn" else None

    def forward(self, previous: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return what to add to the logits, and the `state` for the next position."""
        code = self.markov_w1(previous)
        if self.gate_proj is not None:
            code = code * self.gate_proj(torch.cat([hidden, code], dim=-1)).sigmoid()
        elif self.joint_proj is not None:
            if state is None:
                state = torch.zeros_like(code)
            gate, update, output = self.joint_proj(torch.cat([state, code, hidden], dim=-1)).chunk(3, dim=-1)
            code = output.tanh()
            state = torch.lerp(update.tanh(), state, gate.sigmoid())
        return self.markov_w2(code), state


class ConfidenceHead(nn.Module):
    """DSpark's estimate of the probability that a position's token is accepted, given that those before it are."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.reads_previous = config.confidence_head_with_markov
        if self.reads_previous and not config.markov_rank:
            raise ValueError("its confidence head reads a Markov head, and markov_rank is 0.")
        self.proj = nn.Linear(config.hidden_size + self.reads_previous * config.markov_rank, 1)

    def forward(self, previous: Tensor, hidden: Tensor, markov: Any) -> Tensor:
        inputs = torch.cat([hidden, markov.markov_w1(previous)], dim=-1) if self.reads_previous else hidden
        return self.proj(inputs)[:, 0].sigmoid()
