"""Requests' logits processors, applied to the target's logits and to a drafter's: for one position, or for many."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spec_plugins.sampling.processors import apply_to_draft, ignores_ids, is_stateless, reads_id_set, settings_of
from spec_plugins.utils.transfers import Token, pad_tokens, upload


class LogitsPipeline:
    """One request's logits processors. Only `process` calls those that may keep state.

    Each method takes the `tokens` after the prompt.
    """

    def __init__(self, processors: Sequence[Any], prompt: Tensor) -> None:
        """`prompt` [1, length] is the start of the `input_ids` that the processors get."""
        self.device = prompt.device
        self.prompt = prompt
        self._processors = processors
        self.stateless = list(filter(is_stateless, processors))
        self.is_stateless = len(self.stateless) == len(processors)
        self.ignores_ids = all(map(ignores_ids, processors))

    @cached_property
    def settings(self) -> Hashable | None:
        """Equal for pipelines whose stateless processors are known to act alike, and None if that is not known."""
        settings = tuple(map(settings_of, self.stateless))
        return None if None in settings else settings

    def input_ids(self, tokens: Sequence[Token]) -> Tensor:
        """Return [1, prompt + tokens]."""
        return torch.cat([self.prompt, pad_tokens([tokens], len(tokens), 0, self.device)], dim=1)

    def process(self, tokens: Sequence[Token], logits: Tensor) -> Tensor:
        """Return the target's scores for `logits` [1, vocab]."""
        ids = self.prompt if self.ignores_ids else self.input_ids(tokens)
        for processor in self._processors:
            logits = processor(ids, logits)
        return logits

    def process_draft(self, tokens: Sequence[Token], logits: Tensor) -> Tensor:
        """Return a drafter's scores for `logits` [vocab], under the stateless processors alone."""
        ids = self.prompt if self.ignores_ids else self.input_ids(tokens)
        return apply_to_draft(self.stateless, ids, logits[None])[0]


class BatchPipeline:
    """Runs the stateless processors of requests with the same settings, each in one call where it allows that."""

    def __init__(self, pipelines: Sequence[LogitsPipeline], outputs: Sequence[Sequence[Token]]) -> None:
        """`outputs` are the tokens after each request's prompt."""
        self._pipelines = pipelines
        self._outputs = outputs
        self._device = pipelines[0].device

    def process(
        self, owners: Sequence[int], drafts: Sequence[Sequence[Token]], logits: Tensor, for_draft: bool = False
    ) -> Tensor:
        """Return the scores for `logits` [positions, vocab]. Each follows its owner's output, and then its draft."""
        processors = self._pipelines[0].stateless
        prompt = self._pipelines[0].prompt
        num_reading = max(
            (index + 1 for index, processor in enumerate(processors) if not ignores_ids(processor)), default=0
        )
        texts: list[Tensor] = []
        for index, processor in enumerate(processors[:num_reading]):
            if ignores_ids(processor):
                logits = processor(prompt, logits)
            elif reads_id_set(processor):
                logits = processor(self._id_sets(owners, drafts), logits)
            else:
                texts = texts or self._texts(owners, drafts)
                rows = zip(owners, texts, logits.split(1), strict=True)
                logits = torch.cat([self._pipelines[owner].stateless[index](ids, row) for owner, ids, row in rows])
        if for_draft:
            return apply_to_draft(processors[num_reading:], prompt, logits)
        for processor in processors[num_reading:]:
            logits = processor(prompt, logits)
        return logits

    @cached_property
    def _ids(self) -> list[Tensor]:
        """Each request's prompt and output, [1, length]."""
        return list(map(LogitsPipeline.input_ids, self._pipelines, self._outputs))

    @cached_property
    def _padded_ids(self) -> Tensor:
        """`_ids` as [requests, longest], each row padded with its last token."""
        lengths = [ids.shape[1] for ids in self._ids]
        firsts, lasts = upload([[sum(lengths[:row]) for row in range(len(lengths))], lengths], self._device)[..., None]
        columns = torch.arange(max(lengths), device=self._device).minimum(lasts - 1)
        return torch.cat(self._ids, dim=1)[0, firsts + columns]

    def _texts(self, owners: Sequence[int], drafts: Sequence[Sequence[Token]]) -> list[Tensor]:
        """Return the `input_ids` [1, length] of each position."""
        padded = pad_tokens(drafts, max(map(len, drafts)), 0, self._device).split(1)
        rows = zip(owners, drafts, padded, strict=True)
        return [torch.cat([self._ids[owner], row[:, : len(draft)]], dim=1) for owner, draft, row in rows]

    def _id_sets(self, owners: Sequence[int], drafts: Sequence[Sequence[Token]]) -> Tensor:
        """Return [positions, length]: each position's `input_ids`, with some of them repeated to fill the row."""
        before = self._padded_ids[upload(owners, self._device)]
        padded = pad_tokens(drafts, max(map(len, drafts)), -1, self._device)
        return torch.cat([before, torch.where(padded < 0, before[:, -1:], padded)], dim=1)
