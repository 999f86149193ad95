"""A target on the native runner and the block pool. Prompt chunks, chains and trees are segments of one flat batch."""

import hashlib
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.segments import Segment
from spec_plugins.kv_cache.prefix import HashedTokens
from spec_plugins.runner.eager import EagerRunner
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.runner.native import FlatBatch, PagedRunner, Placement
from spec_plugins.runner.positions import Positions
from spec_plugins.runner.state import DecoderState
from spec_plugins.target import Chunk, Chunks, Prompt, PromptOutput, PromptOutputs
from spec_plugins.target.cache_adapter import CallerCache
from spec_plugins.target.logprobs import Logprob

_UNKNOWN_TOKEN = -1  # at a position that a caller's cache or an embedding stands for
_FEATURE_GROUP = -1  # its blocks are [layers, 1 head, positions, width]


@dataclass
class _Slot:
    prompt: Prompt
    sequence: HashedTokens  # the prompt, and then the tokens that are cached
    hidden_states: list[dict[int, Tensor]] = field(default_factory=list)  # of the prompt so far, in parts
    logprobs: list[Logprob] = field(default_factory=list)  # of the prompt so far
    has_tried_disk: bool = False

    @property
    def max_cached(self) -> int:
        """The most tokens that may come from the prefix cache. The last is always read, for its logits."""
        return self.prompt.length - 1 if self.prompt.num_top_logprobs is None else 0


class PagedTarget:
    """Implements `Target`."""

    is_paged = True
    splits_prompts = True
    max_query_len = sys.maxsize

    def __init__(self, runner: PagedRunner, factory: RunnerFactory, features: Sequence[int] = ()) -> None:
        """The last group of the runner's blocks holds the hidden states of the layers `features`, if there are any."""
        self.runner = runner
        self.caller_cache: CallerCache | None = None  # gets the contents at the end
        self._cache = runner.cache
        self._factory = factory
        self._feature_layers = features
        self._slots: dict[int, _Slot] = {}
        self._last_batch = ForwardBatch({})

    @property
    def batch_size(self) -> int:
        return len(self._running())

    def add(self, slot: int, prompt: Prompt, scope: Hashable, start: int = 0) -> None:
        """The caller's cache has the first `start` positions."""
        self._slots[slot] = _Slot(prompt, HashedTokens(_cache_keys(prompt)))
        self._cache.add(slot, scope, start)
        self.runner.placements[slot] = Placement(prompt.attended, prompt.position_offset)

    def load_from_disk(self, slot: int, required_length: int) -> None:
        cache = self._cache
        row = self._slots[slot]
        if cache.disk is None or row.has_tried_disk or not self._has_room(slot, required_length, step=1):
            return
        row.has_tried_disk = True
        with cache.loaded_from_disk(slot, row.sequence, row.max_cached):
            self._skip_cached(slot, row.prompt.length)

    def num_computed(self, slot: int) -> int:
        row = self._slots[slot]
        return max(self._cache.lengths[slot], self._cache.match(slot, row.sequence, row.max_cached).length)

    def reserve(self, slot: int, length: int, required_length: int) -> bool:
        """A prompt first takes its blocks from the prefix cache. Only a prompt is held to `required_length`."""
        cache = self._cache
        if cache.lengths[slot] < self._slots[slot].prompt.length:
            self._skip_cached(slot, length)
            if not self._has_room(slot, required_length, step=length - cache.lengths[slot]):
                return False
        return cache.reserve(slot, length)

    def forward(self, batch: ForwardBatch, chunks: Chunks) -> tuple[ForwardOutput, PromptOutputs]:
        flat = self.runner.flatten(batch)
        embeddings = [self._add_chunk(flat, slot, chunk.stop) for slot, chunk in chunks.items()]
        given = [part for part in embeddings if part is not None]
        before = {slot: self._cache.lengths[slot] for slot in flat.tokens}
        output, states = self.runner.run(flat, batch.layers, torch.cat(given) if given else None)
        if self._feature_layers:
            features = torch.stack([states[layer] for layer in self._feature_layers])[:, None]
            for slot, tokens in flat.tokens.items():
                self._cache.write(slot, _FEATURE_GROUP, before[slot], features[:, :, tokens])
        # Until `commit`, no draft token counts as cached, so an interrupt leaves none in the caller's cache.
        self._cache.truncate({slot: before[slot] for slot in batch.tokens})
        self._last_batch = batch
        ended: PromptOutputs = {}
        for slot, chunk in chunks.items():
            self._slots[slot].hidden_states.append({layer: state[flat.tokens[slot]] for layer, state in states.items()})
            ended |= self._after_chunk(slot, chunk, output)
        return output, ended

    def commit(self, paths: Mapping[int, Sequence[int]], lengths: Mapping[int, int], num_committed: int) -> None:
        for slot, path in paths.items():
            self._cache.commit_path(slot, path)
            self._slots[slot].sequence.tokens += [int(self._last_batch.tokens[slot][index]) for index in path]
        self._cache.truncate(lengths)
        for slot, length in lengths.items():
            row = self._slots[slot]
            row.sequence.truncate(length)
            self._cache.publish(slot, row.sequence)
            # Only a caller's cache takes a row that has run ahead back to an earlier column.
            self._cache.slide(slot, min(length, row.prompt.length + num_committed) if self.caller_cache else length)

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        for slot in slots:
            if is_intact:
                self._cache.publish(slot, self._slots[slot].sequence, is_final=True)
            if self.caller_cache is None:  # otherwise `close` still needs the blocks, to write them back
                self._cache.free(slot)
                del self._slots[slot], self.runner.placements[slot]

    def fork(self, traits: ModelTraits) -> ModelRunner:
        decoder = self._factory.fork_decoder(traits, {}, has_rows=False)
        own = self.runner.decoder
        if decoder is not None and decoder.cache_layout == own.cache_layout:
            return self.runner.fork(decoder)
        return EagerRunner(traits, self._as_rows(), self._factory.engine.kernels)

    def close(self, num_committed: int) -> None:
        caller_cache = self.caller_cache
        self.caller_cache = None
        try:
            if caller_cache is not None:
                caller_cache.write_back(self.runner, num_committed)
        finally:
            self.runner.close()
            self._slots.clear()

    def _running(self) -> list[int]:
        return [slot for slot, row in self._slots.items() if self._cache.lengths[slot] >= row.prompt.length]

    def _has_room(self, slot: int, length: int, step: int) -> bool:
        cache = self._cache
        return cache.pool.has_room(cache.peak_bytes(length, step) - cache.held_bytes(slot))

    def _skip_cached(self, slot: int, stop: int) -> None:
        """Take what the prefix cache has of a chunk that ends at `stop`, but for its last token."""
        row = self._slots[slot]
        num_read = self._cache.lengths[slot]
        self._cache.reuse_prefix(slot, row.sequence, min(stop - 1, row.max_cached))
        if self._feature_layers and self._cache.lengths[slot] > num_read:
            states = self._cache.read(slot, _FEATURE_GROUP, num_read, self._cache.lengths[slot])[:, 0]
            row.hidden_states.append(dict(zip(self._feature_layers, states, strict=True)))

    def _add_chunk(self, flat: FlatBatch, slot: int, stop: int) -> Tensor | None:
        """Return the chunk's embeddings, if the prompt has any."""
        row = self._slots[slot]
        prompt = row.prompt
        self._skip_cached(slot, stop)
        start = self._cache.lengths[slot]
        from_end = slice(start - prompt.length, (stop - prompt.length) or None)
        position_ids = prompt.position_ids[from_end] if prompt.position_ids else range(start, stop)
        horizons = {window: horizon[from_end] for window, horizon in prompt.horizons.items()}
        segment = Segment(slot, start, stop, prompt.attended, num_settled=stop - start, horizons=horizons)
        ids = [max(0, key) for key in row.sequence.tokens[start:stop]]
        num_outputs = int(stop == prompt.length) if prompt.num_top_logprobs is None else len(ids)
        flat.images |= {len(flat.ids) + index: rows for index, rows in _images_within(prompt, start, stop)}
        flat.add(slot, segment, ids, position_ids, num_outputs)
        return None if prompt.embeddings is None else prompt.embeddings[from_end]

    def _after_chunk(self, slot: int, chunk: Chunk, output: ForwardOutput) -> PromptOutputs:
        row = self._slots[slot]
        length = self._cache.lengths[slot]
        self._cache.publish(slot, row.sequence)
        self._cache.slide(slot, length)
        if row.prompt.num_top_logprobs is not None:
            row.logprobs += row.prompt.logprobs(output.logits_of(slot), start=len(row.logprobs))
        if length < row.prompt.length:
            return {}
        parts = row.hidden_states
        row.hidden_states = []
        states = {layer: torch.cat([part[layer] for part in parts]) for layer in parts[-1]}
        for twin in chunk.twins:
            self._cache.share(slot, twin)
            self._slots[twin].hidden_states = []
        return dict.fromkeys([slot, *chunk.twins], PromptOutput(output.logits_of(slot)[-1], states, row.logprobs))

    def _as_rows(self) -> DecoderState:
        """Copy the running slots into contiguous rows, for a copy of the target that is not native."""
        traits = self.runner.decoder.traits
        lengths = {slot: self._cache.lengths[slot] for slot in self._running()}
        longest = max(lengths.values())
        paddings = {slot: longest - length for slot, length in lengths.items()}
        cache = caches.default(traits.model)
        CallerCache(cache, longest, paddings).write_back(self.runner, 0)
        mask = torch.ones((len(lengths), longest), dtype=torch.long, device="cpu")
        offsets = []
        for row, (slot, padding) in enumerate(paddings.items()):
            attended, offset = self.runner.placements[slot]
            mask[row, :padding] = 0
            if attended is not None:
                mask[row, padding : padding + len(attended)] = torch.from_numpy(attended)
            offsets.append([offset - padding])
        positions = Positions(traits, len(lengths), mask, torch.tensor(offsets, device="cpu"), {})
        model_kwargs = {compat.CACHE_KEY: cache, "use_cache": True}
        return DecoderState.from_hf_cache(model_kwargs, positions, list(lengths), longest, is_returned=False)


def _images_within(prompt: Prompt, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
    """Yield the part of each image that a chunk holds, with its index in the chunk."""
    for image_start, rows in prompt.images.items():
        first = max(start, image_start)
        if first < min(stop, image_start + len(rows)):
            yield first - start, rows[first - image_start : stop - image_start]


def _cache_keys(prompt: Prompt) -> list[int]:
    """Return what the prefix cache knows each position by: its token, or a negative digest of its whole image."""
    known = prompt.token_ids[-prompt.length :]  # a prompt's lists align with its end, and may be shorter than it
    keys = [_UNKNOWN_TOKEN] * (prompt.length - len(known)) + known
    for start, rows in prompt.images.items():
        image = slice(start, start + len(rows))
        digest = hashlib.sha256(rows.view(torch.uint8).numpy().data)
        digest.update(repr(prompt.position_ids and prompt.position_ids[image]).encode())
        number = int.from_bytes(digest.digest(), "little") % 2**63  # a key has 64 bits, with its sign
        keys[image] = [-1 - number] * len(rows)
    return keys
