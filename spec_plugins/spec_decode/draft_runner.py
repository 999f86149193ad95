"""Run a draft model on whole sequences, by working out what its KV cache holds of each already."""

import sys
from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from typing import Generic

import torch
from torch import Tensor

from spec_plugins.api.drafter import DraftRequest
from spec_plugins.errors import PluginError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.request import Request
from spec_plugins.runner.interface import ModelRunner
from spec_plugins.runner.native import PagedRunner
from spec_plugins.spec_decode.batch_sampler import DeviceSampler
from spec_plugins.spec_decode.draft_batch import DraftBatch, Runner, Sequences
from spec_plugins.target import Target


class BaseRunner(Generic[Runner]):
    """Implements `DraftRunner` on the batches that a subclass provides."""

    def __init__(self, traits: ModelTraits, context_length: int, batches: list[DraftBatch[Runner]]) -> None:
        self._traits = traits
        self._context_length = context_length
        self._batches = batches
        self._guessed: tuple[int, list[int], Tensor] | None = None  # the row, tokens and logits of a pass with a guess

    def next_logits(self, sequences: Mapping[int, Sequence[int]], guess: Sequence[int] = ()) -> dict[int, Tensor]:
        windows = {row: self._window(tokens) for row, tokens in sequences.items()}
        if len(windows) > 1:
            return {row: logits[0] for row, logits in self._forward(windows, 1).items()}
        ((row, tokens),) = windows.items()
        if self._guessed is not None:
            guessed_row, read, logits = self._guessed
            if row == guessed_row and 0 <= len(read) - len(tokens) < len(logits) and read[: len(tokens)] == tokens:
                return {row: logits[len(tokens) - len(read) - 1]}
        can_undo = not self._traits.is_recurrent or all(
            isinstance(batch.runner, PagedRunner) for batch in self._batches
        )
        guess = guess[: self._context_length - len(tokens)] if can_undo else ()
        logits = self._forward({row: [*tokens, *guess]}, 1 + len(guess))[row]
        self._guessed = (row, [*tokens, *guess], logits.clone()) if guess else None  # a static pass reuses its output
        return {row: logits[0]}

    def draw_on_device(self, requests: Sequence[DraftRequest]) -> bool:
        if (sampler := DeviceSampler.of(requests)) is None:
            return False
        rows = [request.row for request in requests]
        num_read = 0
        logits = self.next_logits({request.row: request.tokens for request in requests})
        batches = [batch for batch in self._batches if not batch.tokens.keys().isdisjoint(rows)]
        while True:
            drawn = sampler.draw(torch.stack([logits[row] for row in rows]))
            is_full = any(batch.runner.cache.max_length >= self._context_length for batch in batches)
            if is_full or not sampler.wants_more():
                break
            draws = dict(zip(rows, drawn.clamp_max(self._traits.config.vocab_size - 1).unbind(), strict=True))
            for batch in batches:
                logits |= batch.forward_draws(draws)
            num_read += 1
        sampler.finish()
        for batch in batches:
            batch.note_draws({row: tokens[:num_read] for row, tokens in zip(rows, sampler.tokens, strict=True)})
        return True

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        """Return, by row, the logits after each of the sequence's last `num_logits` tokens."""
        raise NotImplementedError

    def _window(self, tokens: Sequence[int]) -> list[int]:
        """Return the end of `tokens` that fits the context. It slides by half a context, since a slide is read anew."""
        if not tokens:
            raise PluginError("A runner needs at least one token in each sequence.")
        excess = len(tokens) - self._context_length
        stride = max(1, self._context_length // 2)
        return list(tokens[-(-excess // stride) * stride :] if excess > 0 else tokens)


class OwnCacheRunner(BaseRunner[Runner]):
    """A draft model with a KV cache of its own, which has a row for each row that it is asked about."""

    def __init__(self, traits: ModelTraits, batches: list[DraftBatch[Runner]], scopes: Mapping[int, Hashable]) -> None:
        """`scopes` has that of each row's latest request. What a row has read serves no request of another scope."""
        super().__init__(traits, traits.first_boundary, batches)
        self._scopes = scopes
        self._row_scopes: dict[int, Hashable] = {}  # of each row that has been read, as it was then

    def remember(self, rows: Set[int]) -> None:
        """Put what it has read of `rows` into the prefix cache."""
        raise NotImplementedError

    def drop(self, rows: Set[int]) -> None:
        """Free the memory of `rows`. If it is asked about one again, it reads that anew."""
        raise NotImplementedError

    def free(self, rows: Set[int]) -> None:
        """Drop finished rows. A lone row stays, since a state that serves one request may number it as it likes."""
        self._guessed = None
        if sum(len(batch.tokens) for batch in self._batches) > 1:
            self.drop(rows)

    def close(self) -> None:
        raise NotImplementedError

    def _check_scopes(self, rows: Collection[int]) -> None:
        scopes = {row: self._scopes.get(row) for row in rows}
        self.drop({row for row, scope in scopes.items() if self._row_scopes.get(row, scope) != scope})
        self._row_scopes |= scopes


class ForkedRunner(BaseRunner[ModelRunner]):
    """Runs a copy of the target on the target's cache, which holds all of each request's tokens but the last."""

    def __init__(self, traits: ModelTraits, target: Target, requests: Mapping[int, Request]) -> None:
        tokens = {slot: request.drafting.token_ids[:-1] for slot, request in requests.items()}
        self._shared_lens = {slot: len(ids) for slot, ids in tokens.items()}
        super().__init__(traits, sys.maxsize, [DraftBatch(traits, target.fork(traits), tokens)])

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        (batch,) = self._batches
        shared = self._shared_lens
        size = (num_logits, self._traits.config.vocab_size)
        # A batch drafter may go on asking about a row that has finished. Nothing reads its draft.
        finished = {row: torch.zeros(size, device=self._traits.input_device) for row in sequences if row not in shared}
        if not (padded := {row: tokens for row, tokens in sequences.items() if row in shared}):
            return finished
        for row, tokens in padded.items():  # or it would write over the target's own entries
            if batch.match_prefix(row, tokens, num_logits) < shared[row]:
                raise PluginError("A forked runner can only continue request.tokens.")
        if not batch.runner.cache.is_ragged:  # every row has to read as many tokens as the others
            extra = max(len(tokens) - shared[row] for row, tokens in padded.items())
            for row, tokens in batch.tokens.items():
                padded.setdefault(row, (tokens + [0] * extra)[: shared[row] + extra])
        if not batch.truncate_for(padded, num_logits):
            raise PluginError("A forked runner on a recurrent model cannot go back.")
        return finished | {row: logits for row, logits in batch.forward(padded, num_logits).items() if row in sequences}
