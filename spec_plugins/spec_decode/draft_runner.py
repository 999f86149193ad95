"""Run a draft model on whole sequences, by working out what its KV cache holds of each already."""

import sys
import warnings
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor

from spec_plugins.api.drafter import DraftRequest
from spec_plugins.errors import PluginError, UnsupportedError, describe
from spec_plugins.hf import fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache import prefix
from spec_plugins.kv_cache.prefix import Owner, Prefix, PrefixCache
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.request import Request
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.parallel import Target
from spec_plugins.runner.state import DecoderState
from spec_plugins.spec_decode.batch_sampler import DeviceSampler
from spec_plugins.spec_decode.draft_batch import DraftBatch, Sequences
from spec_plugins.spec_decode.media import MediaPrompt


class BaseRunner:
    """Implements `DraftRunner` on the batches that a subclass provides."""

    def __init__(self, traits: ModelTraits, context_length: int, batches: list[DraftBatch]) -> None:
        self._traits, self._context_length, self._batches = traits, context_length, batches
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
        guess = () if self._traits.is_recurrent else guess[: self._context_length - len(tokens)]
        logits = self._forward({row: [*tokens, *guess]}, 1 + len(guess))[row]
        self._guessed = (row, [*tokens, *guess], logits.clone()) if guess else None  # a static pass reuses its output
        return {row: logits[0]}

    def draw_on_device(self, requests: Sequence[DraftRequest]) -> bool:
        if (sampler := DeviceSampler.of(requests)) is None:
            return False
        rows, num_read = [request.row for request in requests], 0
        logits = self.next_logits({request.row: request.tokens for request in requests})
        batches = [batch for batch in self._batches if not batch.tokens.keys().isdisjoint(rows)]
        while True:
            drawn = sampler.draw(torch.stack([logits[row] for row in rows]))
            is_full = any(batch.runner.state.cache.max_length >= self._context_length for batch in batches)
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
        excess, stride = len(tokens) - self._context_length, max(1, self._context_length // 2)
        return list(tokens[-(-excess // stride) * stride :] if excess > 0 else tokens)


class OwnCacheRunner(BaseRunner):
    """Caches each row that it is asked about. Rows that it is asked about together run as one batch."""

    def __init__(
        self,
        traits: ModelTraits,
        factory: RunnerFactory,
        sources: Mapping[int, Request] | None,
        media: MediaPrompt | None,
        prefixes: PrefixCache,
        scopes: Mapping[int, Hashable],
    ) -> None:
        """`sources` are the requests by row, for a model that attends to an encoder: its own, or the target's.

        `scopes` has that of each row's latest request. What a row has read serves no request of another scope.
        """
        super().__init__(traits, traits.first_boundary, [])
        self._scopes = scopes
        self._owners: dict[int, Owner] = {}  # of each row that has been read, as it was then
        self._factory, self._sources, self._unread_media = factory, sources, media
        self._keeps_rows = media is not None  # an image's positions cannot be taken apart by row
        self._is_ragged = traits.supports_ragged_rows and not traits.is_recurrent
        is_plain = sources is None and media is None and not traits.is_recurrent
        self._prefixes = prefixes if factory.engine.prefix_cache and is_plain else None
        # A stale entry would only spoil a draft, so a few values of each weight will do.
        self._version = self._prefixes and (id(traits.model), hash(repr(fingerprints.contents(traits.model))))

    def remember(self, rows: Set[int]) -> None:
        """Put what it has read of `rows` into the prefix cache."""
        for batch in self._batches:
            for row, tokens in batch.tokens.items():
                owner = self._owners.get(row)
                if self._prefixes and row in rows and owner and not self._prefixes.has_all(owner, tokens):
                    entry = Prefix.of(owner, tokens, cast(RaggedKVCache, batch.runner.state.cache), row)
                    self._prefixes.add(entry, self._factory.engine.prefix_cache_bytes)

    def free(self, rows: Set[int]) -> None:
        """Drop finished rows. A lone row stays, since a state that serves one request may number it as it likes."""
        self._guessed = None
        if sum(len(batch.tokens) for batch in self._batches) > 1 or self._sources is not None:
            self._drop(rows)

    def close(self) -> None:
        while self._batches:
            self._batches.pop().runner.close()

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        if (media := self._unread_media) is not None:
            self._unread_media = None
            self._read(media)
        owners = {row: Owner(self._version, self._scopes.get(row)) for row in sequences}
        self._drop({row for row, owner in owners.items() if self._owners.get(row, owner) != owner})
        self._owners |= owners
        if new := [row for row in sequences if not any(row in batch.tokens for batch in self._batches)]:
            if self._prefixes:
                self._batches += (self._resume(self._prefixes, row, sequences[row][:-num_logits]) for row in new)
            else:
                self._batches += map(self._start, [new] if self._is_ragged else [[row] for row in new])
        logits: dict[int, Tensor] = {}
        asked = [index for index, batch in enumerate(self._batches) if not batch.tokens.keys().isdisjoint(sequences)]
        for index in asked:
            batch = self._batches[index]
            if not (
                batch.truncate_for(sequences, num_logits) and batch.length_after(sequences) <= self._context_length
            ):
                batch.runner.close()
                self._batches[index] = batch = self._start(list(batch.tokens))
            logits |= batch.forward(sequences, num_logits)
        if (
            self._is_ragged and self._sources is None and not self._keeps_rows
        ):  # new rows have read their prompts by themselves
            for index in reversed(asked[1:]):
                self._batches[asked[0]].merge(self._batches.pop(index))
        return logits

    def _drop(self, rows: Set[int]) -> None:
        for batch in list(self._batches):
            if batch.tokens.keys() <= rows:
                self._batches.remove(batch)
                batch.runner.close()
            elif not (rows.isdisjoint(batch.tokens) or self._keeps_rows):
                batch.free(rows)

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

    def _resume(self, prefixes: PrefixCache, row: int, tokens: list[int]) -> DraftBatch:
        """Start a row on the longest start of `tokens` that the prefix cache holds."""
        state = DecoderState.empty(self._traits, [row], {})
        entry, length = prefixes.match(self._owners[row], tokens)
        if entry:
            prefix.fill(state.cache.hf_cache, [entry], [0], length)
            state.cache.lengths = {row: length}
        return DraftBatch(self._traits, self._factory.for_draft(self._traits, state), {row: tokens[:length]})

    def _start(self, rows: Sequence[int]) -> DraftBatch:
        state = DecoderState.empty(
            self._traits, rows, {} if self._sources is None else self._encode(self._sources, rows)
        )
        return DraftBatch(self._traits, self._factory.for_draft(self._traits, state), {row: [] for row in rows})

    def _encode(self, requests: Mapping[int, Request], rows: Sequence[int]) -> dict[str, Any]:
        if not requests.keys() >= set(rows):
            raise PluginError("A drafter may run an encoder-decoder only on the rows of the call, once it has begun.")
        model, model_kwargs = self._traits.model, {}
        if self._traits.borrows_encoder:
            outputs = torch.cat([output for row in rows if (output := requests[row].encoder_output) is not None])
            return {"encoder_outputs": (outputs.to(self._traits.input_device, model.dtype),)}
        sources = [each for row in rows if (each := requests[row].encoder_input) is not None]
        inputs = torch.cat([each.inputs for each in sources]).to(self._traits.input_device)
        if inputs.is_floating_point():
            inputs = inputs.to(model.dtype)
        else:
            inputs = torch.where(inputs < self._traits.config.vocab_size, inputs, 0)[:, : self._context_length]
            masks = [each.mask for each in sources if each.mask is not None]
            if masks and not torch.cat(masks).all():  # transformers would read it on the host in every pass
                model_kwargs["attention_mask"] = torch.cat(masks)[:, : self._context_length].to(inputs.device)
        return {"encoder_outputs": model.get_encoder()(inputs, **model_kwargs, return_dict=True), **model_kwargs}


class ForkedRunner(BaseRunner):
    """Runs a copy of the target on the target's cache, which holds all of each request's tokens but the last."""

    def __init__(self, traits: ModelTraits, target: Target, requests: Mapping[int, Request]) -> None:
        tokens = {slot: request.drafter_ids[:-1] for slot, request in requests.items()}
        self._shared_lens = {slot: len(each) for slot, each in tokens.items()}
        super().__init__(traits, sys.maxsize, [DraftBatch(traits, target.fork(traits), tokens)])

    def _forward(self, sequences: Sequences, num_logits: int) -> dict[int, Tensor]:
        (batch,), shared, size = self._batches, self._shared_lens, (num_logits, self._traits.config.vocab_size)
        # A batch drafter may go on asking about a row that has finished. Nothing reads its draft.
        finished = {row: torch.zeros(size, device=self._traits.input_device) for row in sequences if row not in shared}
        if not (padded := {row: tokens for row, tokens in sequences.items() if row in shared}):
            return finished
        for row, tokens in padded.items():  # or it would write over the target's own entries
            if batch.match_prefix(row, tokens, num_logits) < shared[row]:
                raise PluginError("A forked runner can only continue request.tokens.")
        if not batch.runner.state.cache.is_ragged:  # every row has to read as many tokens as the others
            extra = max(len(tokens) - shared[row] for row, tokens in padded.items())
            for row, tokens in batch.tokens.items():
                padded.setdefault(row, (tokens + [0] * extra)[: shared[row] + extra])
        if not batch.truncate_for(padded, num_logits):
            raise PluginError("A forked runner on a recurrent model cannot go back.")
        return finished | {row: each for row, each in batch.forward(padded, num_logits).items() if row in sequences}


class DraftRunners:
    """Makes the runners that drafters ask for, and drops a finished request's rows from all of them."""

    def __init__(self, factory: RunnerFactory, prefixes: PrefixCache) -> None:
        self._factory, self._prefixes = factory, prefixes
        self._runners: WeakSet[OwnCacheRunner] = WeakSet()
        self._requests: dict[int, Request] = {}  # the running ones, by slot
        self._encoded: dict[int, Request] = {}  # each slot's latest request, if the target has an encoder
        self._scopes: dict[int, Hashable] = {}  # of each slot's latest request
        self._target: Target | None = None

    def with_own_cache(self, traits: ModelTraits, has_encoder: bool, media: MediaPrompt | None) -> OwnCacheRunner:
        sources = self._encoded if has_encoder else None
        runner = OwnCacheRunner(traits, self._factory, sources, media, self._prefixes, self._scopes)
        self._runners.add(runner)
        return runner

    def forked(self, traits: ModelTraits) -> ForkedRunner:
        if self._target is None:
            raise PluginError("A drafter may fork the target only inside propose.")
        return ForkedRunner(traits, self._target, self._requests)

    def add(self, request: Request, target: Target) -> None:
        self._requests[request.slot], self._target = request, target
        self._scopes[request.slot] = request.scope
        if request.encoder_output is not None:
            self._encoded[request.slot] = request

    def remember(self, slots: Set[int]) -> None:
        for runner in self._runners:
            runner.remember(slots)

    def remove(self, slots: Set[int], free_rows: bool) -> None:
        self._requests = {slot: request for slot, request in self._requests.items() if slot not in slots}
        if not self._requests:  # an interrupt ends here too, and may have left a cache half moved
            self._target = None
            self.close()
        elif free_rows:
            for runner in self._runners:
                runner.free(slots)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
