"""The model's own log-probabilities of given tokens, before any temperature, penalty or constraint."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position, the likeliest first


def logprobs_of(tokens: Sequence[int], logits: Tensor, num_top: int) -> list[Logprob]:
    """Each token came from its row of `logits` [at least as many, vocab]."""
    entries = []
    for token, row in zip(tokens, logits, strict=False):
        logprobs = row.log_softmax(-1, torch.float32).nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
        values, ids = logprobs.topk(min(num_top, len(logprobs)))
        entries.append(Logprob(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True))))
    return entries
