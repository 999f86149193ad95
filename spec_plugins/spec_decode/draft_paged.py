"""A native draft model on the block pool, which it shares with the target."""

from collections.abc import Hashable, Mapping, Set

import torch
from torch import Tensor

from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.prefix import HashedTokens
from spec_plugins.runner.native import MAX_ROLLBACK, PagedRunner
from spec_plugins.spec_decode.draft_batch import DraftBatch, Sequences
from spec_plugins.spec_decode.draft_runner import OwnCacheRunner

# Sliding windows keep so many more positions. A row that goes back further is read anew.
_ROLLBACK = 2 * MAX_DRAFT_TOKENS


class PagedDraftRunner(OwnCacheRunner[PagedRunner]):
    def __init__(self, traits: ModelTraits, runner: PagedRunner, scopes: Mapping[int, Hashable]) -> None:
        self._batch = DraftBatch(traits, runner, {})
        self._cache = runner.cache
        self._rollback = MAX_ROLLBACK if traits.is_recurrent else _ROLLBACK
        super().__init__(traits, [self._batch], scopes)

    def remember(self, rows: Set[int]) -> None:
        for row in rows & self._batch.tokens.keys():
            self._cache.publish(row, HashedTokens(self._batch.tokens[row]), is_final=True)

    def drop(self, rows: Set[int]) -> None:
        for row in rows & self._batch.tokens.keys():
            del self._batch.tokens[row]
            self._cache.free(row)

    def close(self) -> None:
        self._batch.tokens.clear()
        self._batch.runner.close()

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        batch = self._batch
        cache = self._cache
        self._check_scopes(sequences)
        prompts: dict[int, HashedTokens] = {}  # of the rows that have much to read, and so use the prefix cache
        for row, tokens in sequences.items():
            if row not in batch.tokens or not batch.truncate_for({row: tokens}, num_logits):
                self.drop({row})
                cache.add(row, self._row_scopes[row])
                batch.tokens[row] = []
            if not batch.tokens[row] or len(tokens) - num_logits - len(batch.tokens[row]) > BLOCK_SIZE:
                prompts[row] = HashedTokens(tokens)
                cache.reuse_prefix(row, prompts[row], len(tokens) - num_logits)
                batch.tokens[row] = tokens[: cache.lengths[row]]
        served = {row: tokens for row, tokens in sequences.items() if cache.reserve(row, len(tokens))}
        logits = batch.forward(served, num_logits) if served else {}
        for row in sequences.keys() - served.keys():  # the pool is full; flat logits spoil a draft, and nothing else
            self.drop({row})
            logits[row] = torch.zeros((num_logits, batch.runner.decoder.vocab_size), device="cpu")
        for row in served:
            if row in prompts:
                cache.publish(row, prompts[row])
            cache.slide(row, cache.lengths[row] - max(self._rollback, num_logits))
        return logits
