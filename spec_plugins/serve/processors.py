"""The logits processors that OpenAI's API needs and transformers lacks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_plugins.sampling.processors import stateless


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
