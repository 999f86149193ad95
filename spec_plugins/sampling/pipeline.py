"""One request's logits processors, applied to the target's logits and to a drafter's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins.sampling.processors import apply_to_draft, ignores_ids, is_stateless
from spec_plugins.utils.transfers import Token, pad_tokens


class LogitsPipeline:
    """Each method takes the `tokens` after the prompt. Only `process` calls a processor that may keep state."""

    def __init__(self, processors: Sequence[Any], prompt: Tensor) -> None:
        """`prompt` [1, length] is the start of the `input_ids` that the processors get."""
        self.device = prompt.device
        self._processors, self._prompt = processors, prompt
        self._stateless = list(filter(is_stateless, processors))
        self.is_stateless = len(self._stateless) == len(processors)
        self.ignores_ids = all(map(ignores_ids, processors))

    def input_ids(self, tokens: Sequence[Token]) -> Tensor:
        """Return [1, prompt + tokens]."""
        return torch.cat([self._prompt, pad_tokens([tokens], len(tokens), 0, self.device)], dim=1)

    def process(self, tokens: Sequence[Token], logits: Tensor) -> Tensor:
        """Return the target's scores for `logits` [1, vocab]. If the pipeline `ignores_ids`, any number of rows do."""
        ids = self._prompt if self.ignores_ids else self.input_ids(tokens)
        for processor in self._processors:
            logits = processor(ids, logits)
        return logits

    def process_block(self, tokens: Sequence[Token], logits: Tensor) -> Tensor:
        """Run a stateless pipeline on `logits` [positions, vocab], of which the last row follows `tokens`."""
        if self.ignores_ids:
            return self.process((), logits)
        ids, scores = self.input_ids(tokens), list(logits.split(1))
        for index, length in enumerate(range(ids.shape[1] - len(logits) + 1, ids.shape[1] + 1)):
            for processor in self._processors:
                scores[index] = processor(ids[:, :length], scores[index])
        return torch.cat(scores)

    def process_draft(self, tokens: Sequence[Token], logits: Tensor) -> Tensor:
        """Return a drafter's scores for `logits` [vocab], under the stateless processors alone."""
        ids = self._prompt if self.ignores_ids else self.input_ids(tokens)
        return apply_to_draft(self._stateless, ids, logits[None])[0]


def process_blocks(pipelines: Sequence[LogitsPipeline], tokens: Sequence[Sequence[Token]], logits: Tensor) -> Tensor:
    """Run `process_block` on each row of `logits` [batch, positions, vocab]. All pipelines have the same settings."""
    if pipelines[0].ignores_ids:
        return pipelines[0].process((), logits.flatten(0, 1)).view_as(logits)
    return torch.stack(list(map(LogitsPipeline.process_block, pipelines, tokens, logits)))
