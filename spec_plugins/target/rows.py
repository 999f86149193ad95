"""A target on contiguous rows, as the eager and static runners need. Each prompt has passes of its own."""

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.prefix import HashedTokens
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.kv_cache.row_prefixes import RowContents, RowPrefixCache
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill
from spec_plugins.target import Chunk, Chunks, Prompt, PromptOutput, PromptOutputs
from spec_plugins.target.row_batch import RowBatch
from spec_plugins.target.row_prompt import RowPrompt
from spec_plugins.utils.transfers import upload


class RowSize(NamedTuple):
    position_bytes: int
    state_bytes: int  # of the recurrent layers

    @classmethod
    def of(cls, sample: Prefill) -> "RowSize":
        layers = caches.self_attention(sample.model_kwargs[compat.CACHE_KEY]).layers
        planes = [plane for layer in filter(compat.holds_keys, layers) for plane in (layer.keys, layer.values)]
        states = [state for layer in layers for state in compat.states(layer).values()]
        position_bytes = sum(plane[0, ..., 0, :].nbytes for plane in planes if plane.numel())
        return cls(position_bytes, sum(state[0].nbytes for state in states))

    def batch_bytes(self, lengths: Collection[int]) -> int:
        """The rows are a rectangle as long as the longest, with spare ones up to a power of two."""
        rows = 1 << (len(lengths) - 1).bit_length() if lengths else 0
        return rows * (max(lengths, default=0) * self.position_bytes + self.state_bytes)


class PromptSource(NamedTuple):
    """What a target needs to take prompts while others run."""

    prepare: Callable[[list[int]], ModelInputs]  # as `generate` would hand them to its decoding method
    pool: BlockPool  # counts the rows' memory
    size: RowSize
    splits_prompts: bool


@dataclass
class _Row:
    prompt: Prompt
    scope: Hashable
    sequence: HashedTokens  # the prompt, without padding
    reader: RowPrompt | None = None  # while the prompt is being read in chunks
    features: list[Mapping[int, Tensor]] = field(default_factory=list)  # in parts, for the prefix cache


class RowTarget:
    """Implements `Target`. `layers` are the hidden states that the drafters read."""

    is_paged = False

    def __init__(
        self,
        traits: ModelTraits,
        factory: RunnerFactory,
        plan: ExecutionPlan,
        layers: Sequence[int],
        prefixes: RowPrefixCache | None,
        source: PromptSource | None = None,
    ) -> None:
        self.splits_prompts = source is not None and source.splits_prompts
        self._traits = traits
        self._factory = factory
        self._plan = plan
        self._layers = layers
        self._prefixes = prefixes
        self._source = source
        self._rows: dict[int, _Row] = {}
        self._batch: RowBatch | None = None
        self._reserved: dict[int, int] = {}  # positions, by slot
        self._output: ForwardOutput | None = None  # of the last round, until its paths are committed

    @property
    def max_query_len(self) -> int:
        return self._running().max_query_len

    @property
    def batch_size(self) -> int:
        return self._running().batch_size

    def add(self, slot: int, prompt: Prompt, scope: Hashable) -> None:
        self._rows[slot] = _Row(prompt, scope, HashedTokens(prompt.unpadded_ids))

    def join(self, slots: Sequence[int], prefilled: Prefill, returns_cache: bool = False) -> PromptOutputs:
        """Let the rows of `prefilled` run in these slots."""
        if self._batch is None:
            self._batch = RowBatch(slots, prefilled, self._plan, self._factory, returns_cache)
        else:
            self._batch.allocate(slots, prefilled)
        outputs = {}
        for index, slot in enumerate(slots):
            row = self._rows[slot]
            row.reader = None
            chunks = prefilled.hidden_states
            states = {
                layer: torch.cat([chunk[layer][..., index, :, :] for chunk in chunks], -2) for layer in self._layers
            }
            outputs[slot] = PromptOutput(prefilled.logits[index], states)
            if self._saves_answers:
                row.features = [{layer: state[..., -len(row.sequence.tokens) :, :] for layer, state in states.items()}]
        return outputs

    def num_cached(self, slot: int) -> int:
        row = self._rows[slot]
        num_read = row.reader.num_read if row.reader else 0
        if self._prefixes is None:
            return num_read
        return max(num_read, self._prefixes.match(row.sequence, row.scope, row.prompt.length - 1).length)

    def reserve(self, slot: int, length: int, final_length: int) -> bool:
        return self._set_reserved(self._reserved | {slot: max(final_length, self._reserved.get(slot, 0))})

    def forward(self, batch: ForwardBatch, chunks: Chunks) -> tuple[ForwardOutput, PromptOutputs]:
        if not chunks:
            self._output = self._running().forward(batch)
            return self._output, {}
        ((slot, chunk),) = chunks.items()
        return ForwardOutput(torch.empty(0, device="cpu"), {}), self._read(slot, chunk)

    def commit(self, paths: Mapping[int, Sequence[int]], lengths: Mapping[int, int], num_committed: int) -> None:
        batch = self._running()
        batch.commit_accepted_path(paths)
        batch.truncate(
            {slot: length - self._rows[slot].prompt.length for slot, length in lengths.items()}, num_committed
        )
        output, self._output = self._output, None
        if self._saves_answers and self._layers and output is not None:
            for slot, path in paths.items():
                positions = [output.spans[slot].start + index for index in path]
                states = {layer: output.hidden_states[layer] for layer in self._layers}
                self._rows[slot].features.append(
                    {layer: state.index_select(-2, upload(positions, state.device)) for layer, state in states.items()}
                )

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        batch = self._batch
        running = [slot for slot in slots if batch and slot in batch.new_tokens]
        if is_intact and self._saves_answers:
            for slot in running:
                self._save(slot)
        for slot in slots:
            del self._rows[slot]
        self._set_reserved({slot: length for slot, length in self._reserved.items() if slot not in slots})
        if batch is None or not running or batch.returns_cache:
            return
        if self._rows.keys().isdisjoint(batch.new_tokens):
            self._close_batch(sys.maxsize)
        elif self._plan.allows(Feature.LEAVE):
            batch.free(running)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        return self._running().fork(traits)

    def close(self, num_committed: int) -> None:
        self._rows.clear()
        self._set_reserved({})
        self._close_batch(num_committed)

    @property
    def _saves_answers(self) -> bool:
        """Recurrent states are saved only within prompts, and keys past the last state are of no use."""
        return self._prefixes is not None and not self._prefixes.is_recurrent

    def _running(self) -> RowBatch:
        assert self._batch is not None
        return self._batch

    def _close_batch(self, num_committed: int) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.close(num_committed)

    def _set_reserved(self, lengths: dict[int, int]) -> bool:
        if self._source is not None:
            pool, size = self._source.pool, self._source.size
            growth = size.batch_bytes(lengths.values()) - size.batch_bytes(self._reserved.values())
            if growth > 0 and not pool.has_room(growth):
                return False
            pool.charge(growth)
            self._reserved = lengths
        return True

    def _reader(self, slot: int) -> RowPrompt:
        assert self._source is not None
        row = self._rows[slot]
        if row.reader is None:
            ids = row.prompt.token_ids
            inputs = self._source.prepare(ids)
            kernels = self._factory.engine.kernels
            row.reader = RowPrompt(self._traits, kernels, ids, inputs, self._layers, self._prefixes, row.scope)
        return row.reader

    def _read(self, slot: int, chunk: Chunk) -> PromptOutputs:
        assert self._source is not None
        prompt = self._rows[slot].prompt
        with self._factory.prefill_context(self._traits, self._plan):
            if self.splits_prompts:
                prefilled = self._reader(slot).read(chunk.stop)
                if chunk.stop < prompt.length:
                    return {}
            else:
                kernels = self._factory.engine.kernels if self._plan.allows(Feature.DRAFTS) else "off"
                prefilled = prefill(self._traits, kernels, self._source.prepare(prompt.token_ids), bool(self._layers))
        outputs: PromptOutputs = {}
        for twin in (slot, *chunk.twins):
            cache = caches.shallow_copy(prefilled.model_kwargs[compat.CACHE_KEY]) if chunk.twins else None
            model_kwargs = prefilled.model_kwargs | ({} if cache is None else {compat.CACHE_KEY: cache})
            outputs |= self.join([twin], replace(prefilled, model_kwargs=model_kwargs))
        return outputs

    def _save(self, slot: int) -> None:
        """Put all that a running slot has read into the prefix cache."""
        batch, row = self._running(), self._rows[slot]
        cache = batch.cache
        if self._prefixes is None or not isinstance(cache, RaggedKVCache):
            return
        row.sequence.tokens += map(int, batch.new_tokens[slot])
        length = len(row.sequence.tokens)
        features = {layer: torch.cat([part[layer] for part in row.features], dim=-2) for layer in self._layers}
        index = list(cache.lengths).index(slot)
        contents = RowContents(
            cache.hf_cache.layers, index, cache.lengths[slot] - length, cache.num_dropped(slot), features
        )
        self._prefixes.save(row.sequence, row.scope, length, contents, is_final=True)
