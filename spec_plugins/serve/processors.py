"""The logits processors that the server's protocols need and transformers lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_plugins.sampling.processors import stateless
from spec_plugins.serve.parsing.parser import OutputParser


@stateless
@dataclass
class Penalties:
    """Lowers each token of the answer so far: by `presence` once, and by `frequency` for each time."""

    prompt_length: int
    presence: float
    frequency: float

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        answer = ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        return scores - self.frequency * counts - self.presence * counts.sign()


@stateless
class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._ids = torch.tensor(list(biases))
        self._values = torch.tensor([list(biases.values())])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._ids.to(scores.device), self._values.to(scores))


class ReasoningBudget:
    """Closes the reasoning once the sequence has `max_length` tokens, and as soon as a grammar allows it."""

    def __init__(self, max_length: int, close: Sequence[int], parser: OutputParser) -> None:
        self._max_length = max_length
        self._unwritten = list(close)
        self._parser = parser

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        is_due = ids.shape[1] >= self._max_length and self._parser.is_reasoning and self._unwritten
        if not is_due or scores[0, self._unwritten[0]] == -torch.inf:
            return scores
        forced = torch.full_like(scores, -torch.inf)
        forced[0, self._unwritten.pop(0)] = 0
        return forced
