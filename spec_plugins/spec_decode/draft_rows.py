"""A draft model on contiguous rows, for the eager and static runners."""

import warnings
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from spec_plugins.errors import PluginError, UnsupportedError, describe
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.prefix import HashedTokens
from spec_plugins.kv_cache.row_prefixes import RowContents, RowPrefixCache
from spec_plugins.request import Request
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import RowRunner
from spec_plugins.runner.state import DecoderState
from spec_plugins.spec_decode.draft_batch import DraftBatch, Sequences
from spec_plugins.spec_decode.draft_runner import OwnCacheRunner
from spec_plugins.spec_decode.media import MediaPrompt


class RowDraftRunner(OwnCacheRunner[RowRunner]):
    """New rows read their prompts by themselves. Rows that it is then asked about together run as one batch."""

    def __init__(
        self,
        traits: ModelTraits,
        factory: RunnerFactory,
        scopes: Mapping[int, Hashable],
        sources: Mapping[int, Request] | None,
        media: MediaPrompt | None,
        prefixes: RowPrefixCache | None,
    ) -> None:
        """`sources` are the requests by row, for a model that attends to an encoder: its own, or the target's."""
        super().__init__(traits, [], scopes)
        self._factory = factory
        self._sources = sources
        self._unread_media = media
        self._prefixes = prefixes
        self._keeps_rows = media is not None  # an image's positions cannot be taken apart by row
        self._is_ragged = traits.supports_ragged_rows and not traits.is_recurrent

    def remember(self, rows: Set[int]) -> None:
        for batch in self._batches if self._prefixes else ():
            cache = batch.runner.cache
            for index, row in enumerate(cache.lengths):
                if self._prefixes and row in rows:
                    tokens = batch.tokens[row]
                    contents = RowContents(cache.hf_cache.layers, index)
                    self._prefixes.save(HashedTokens(tokens), self._row_scopes[row], len(tokens), contents, True)

    def free(self, rows: Set[int]) -> None:
        super().free(rows)
        if self._sources is not None:  # even a lone row attends to its own request's encoder
            self.drop(rows)

    def drop(self, rows: Set[int]) -> None:
        for batch in list(self._batches):
            if batch.tokens.keys() <= rows:
                self._batches.remove(batch)
                batch.runner.close()
            elif not (rows.isdisjoint(batch.tokens) or self._keeps_rows):
                batch.runner.state.free(rows)
                batch.tokens = {row: tokens for row, tokens in batch.tokens.items() if row not in rows}

    def close(self) -> None:
        while self._batches:
            self._batches.pop().runner.close()

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        if (media := self._unread_media) is not None:
            self._unread_media = None
            self._read(media)
        self._check_scopes(sequences)
        if new := [row for row in sequences if not any(row in batch.tokens for batch in self._batches)]:
            if self._prefixes:
                self._batches += (self._resume(self._prefixes, row, sequences[row][:-num_logits]) for row in new)
            else:
                self._batches += map(self._start, [new] if self._is_ragged else [[row] for row in new])
        logits: dict[int, Tensor] = {}
        asked = [index for index, batch in enumerate(self._batches) if not batch.tokens.keys().isdisjoint(sequences)]
        for index in asked:
            batch = self._batches[index]
            if not batch.truncate_for(sequences, num_logits) or batch.length_after(sequences) > self._context_length:
                batch.runner.close()
                self._batches[index] = batch = self._start(list(batch.tokens))
            logits |= batch.forward(sequences, num_logits)
        if self._is_ragged and self._sources is None and not self._keeps_rows:
            for index in reversed(asked[1:]):
                merged = self._batches[asked[0]]
                added = self._batches.pop(index)
                merged.runner.state.allocate(added.runner.state)
                merged.tokens |= added.tokens
                added.runner.close()
        return logits

    def _read(self, media: MediaPrompt) -> None:
        """Start all rows on the prompts with their media. A draft that cannot read them goes on from the text."""
        try:
            if not self._is_ragged and len(media.ids) * media.copies > 1:
                raise UnsupportedError("its rows cannot share a cache")
            state, tokens = media.read(self._traits, self._factory.engine.kernels)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from the draft's own code
            warnings.warn(f"The draft {self._traits.name} sees only the text ({describe(error)}).", stacklevel=1)
        else:
            self._batches.append(DraftBatch(self._traits, self._factory.for_draft(self._traits, state), tokens))

    def _resume(self, prefixes: RowPrefixCache, row: int, tokens: list[int]) -> DraftBatch[RowRunner]:
        """Start a row on the longest start of `tokens` that the prefix cache holds."""
        state = DecoderState.empty(self._traits, [row], {})
        match = prefixes.match(HashedTokens(tokens), self._row_scopes[row], len(tokens))
        prefixes.restore(match, state.cache.hf_cache.layers)
        state.cache.lengths = {row: match.length}
        return DraftBatch(self._traits, self._factory.for_draft(self._traits, state), {row: tokens[: match.length]})

    def _start(self, rows: Sequence[int]) -> DraftBatch[RowRunner]:
        state = DecoderState.empty(
            self._traits, rows, {} if self._sources is None else self._encode(self._sources, rows)
        )
        return DraftBatch(self._traits, self._factory.for_draft(self._traits, state), {row: [] for row in rows})

    def _encode(self, requests: Mapping[int, Request], rows: Sequence[int]) -> dict[str, Any]:
        if not requests.keys() >= set(rows):
            raise PluginError("A drafter may run an encoder-decoder only on the rows of the call, once it has begun.")
        model = self._traits.model
        model_kwargs = {}
        if self._traits.borrows_encoder:
            outputs = torch.cat([output for row in rows if (output := requests[row].encoder_output) is not None])
            return {"encoder_outputs": (outputs.to(self._traits.input_device, model.dtype),)}
        sources = [source for row in rows if (source := requests[row].encoder_input) is not None]
        inputs = torch.cat([source.inputs for source in sources]).to(self._traits.input_device)
        if inputs.is_floating_point():
            inputs = inputs.to(model.dtype)
        else:
            inputs = torch.where(inputs < self._traits.config.vocab_size, inputs, 0)[:, : self._context_length]
            masks = [source.mask for source in sources if source.mask is not None]
            if masks and not torch.cat(masks).all():  # transformers would read it on the host in every pass
                model_kwargs["attention_mask"] = torch.cat(masks)[:, : self._context_length].to(inputs.device)
        return {"encoder_outputs": model.get_encoder()(inputs, **model_kwargs, return_dict=True), **model_kwargs}
