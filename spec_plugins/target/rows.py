"""A target on contiguous rows, as the eager and static runners need. Each prompt has passes of its own."""

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.layer import HEADROOM, padded_rows
from spec_plugins.kv_cache.prefix import HashedTokens
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.kv_cache.row_prefixes import RowContents, RowPrefixCache
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill
from spec_plugins.target import Chunk, Chunks, Prompt, PromptOutput, PromptOutputs
from spec_plugins.target.logprobs import Logprob
from spec_plugins.target.row_batch import RowBatch
from spec_plugins.target.row_prompt import RowPrompt
from spec_plugins.utils.transfers import upload


class RowSize(NamedTuple):
    position_bytes: int
    fixed_bytes: int  # the recurrent states, and on an accelerator the spare positions, which on a CPU take no memory

    @classmethod
    def of(cls, sample: Prefill) -> "RowSize":
        layers = caches.self_attention(sample.model_kwargs[compat.CACHE_KEY]).layers
        planes = [plane for layer in filter(compat.holds_keys, layers) for plane in (layer.keys, layer.values)]
        states = [state for layer in layers for state in compat.states(layer).values()]
        position_bytes = sum(plane[0, ..., 0, :].nbytes for plane in planes if plane.numel())
        spare_positions = 0 if sample.positions.traits.input_device.type == "cpu" else HEADROOM
        return cls(position_bytes, spare_positions * position_bytes + sum(state[0].nbytes for state in states))

    def batch_bytes(self, lengths: Collection[int]) -> int:
        """The rows are a rectangle as long as the longest, with spare ones up to a power of two."""
        rows = padded_rows(len(lengths)) if lengths else 0
        return rows * (max(lengths, default=0) * self.position_bytes + self.fixed_bytes)


class PromptSource(NamedTuple):
    """What a target needs to take prompts while others run."""

    prepare: Callable[[Prompt], ModelInputs]  # as `generate` would hand it to its decoding method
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
    logprobs: list[Logprob] = field(default_factory=list)  # of the prompt so far

    @property
    def on_logits(self) -> Callable[[Tensor], None] | None:
        return None if self.prompt.num_top_logprobs is None else self._score

    def _score(self, logits: Tensor) -> None:
        self.logprobs += self.prompt.logprobs(logits, start=len(self.logprobs))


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

    def load_from_disk(self, slot: int, required_length: int) -> None:
        row = self._rows[slot]
        if self._prefixes is None or self._source is None or row.reader or not row.prompt.is_shareable:
            return
        if self._source.pool.has_room(self._growth(self._reserved | {slot: required_length})):
            self._prefixes.load_from_disk(row.sequence, row.scope, row.prompt.length - 1)

    def join(self, slots: Sequence[int], prefill_result: Prefill, returns_cache: bool = False) -> PromptOutputs:
        """Let the rows of `prefill_result` run in these slots."""
        if self._batch is None:
            self._batch = RowBatch(slots, prefill_result, self._plan, self._factory, returns_cache)
        else:
            self._batch.allocate(slots, prefill_result)
        outputs = {}
        for index, slot in enumerate(slots):
            row = self._rows[slot]
            row.reader = None
            chunks = prefill_result.hidden_states
            states = {
                layer: torch.cat([chunk[layer][..., index, :, :] for chunk in chunks], -2) for layer in self._layers
            }
            outputs[slot] = PromptOutput(prefill_result.logits[index], states, row.logprobs)
            if self._saves_answers:
                row.features = [{layer: state[..., -len(row.sequence.tokens) :, :] for layer, state in states.items()}]
        return outputs

    def num_computed(self, slot: int) -> int:
        row = self._rows[slot]
        num_read = row.reader.num_read if row.reader else 0
        if self._prefixes is None or not row.prompt.is_shareable:
            return num_read
        return max(num_read, self._prefixes.match(row.sequence, row.scope, row.prompt.length - 1).length)

    def reserve(self, slot: int, length: int, required_length: int) -> bool:
        """A row is charged for all of `required_length` at once."""
        return self._set_reserved(self._reserved | {slot: max(required_length, self._reserved.get(slot, 0))})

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
        output = self._output
        self._output = None
        if self._saves_answers and self._layers and output is not None:
            for slot, path in paths.items():
                positions = [output.spans[slot].start + index for index in path]
                states = {layer: output.hidden_states[layer] for layer in self._layers}
                self._rows[slot].features.append(
                    {layer: state.index_select(-2, upload(positions, state.device)) for layer, state in states.items()}
                )

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        running = self._in_batch(slots)
        if is_intact and self._saves_answers:
            for slot in running:
                self._save(slot)
        for slot in slots:
            row = self._rows.pop(slot)
            if is_intact and row.reader:
                row.reader.save_progress()
            row.reader = None  # it may refer back to the row, and a cycle would keep its cache
        self._set_reserved({slot: length for slot, length in self._reserved.items() if slot not in slots})
        self._leave_batch(running)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        return self._running().fork(traits)

    def close(self, num_committed: int) -> None:
        self._rows.clear()
        self._set_reserved({})
        self._close_batch(num_committed)

    @property
    def _saves_answers(self) -> bool:
        """Whether generated tokens go into the prefix cache. A hybrid saves states only within prompts."""
        return self._prefixes is not None and not self._prefixes.is_recurrent

    def _running(self) -> RowBatch:
        assert self._batch is not None
        return self._batch

    def _in_batch(self, slots: Collection[int]) -> list[int]:
        return [slot for slot in slots if self._batch and slot in self._batch.new_tokens]

    def _leave_batch(self, slots: Collection[int]) -> None:
        """Rows stay, idle, where the plan lets none leave, or where the caller gets the cache back."""
        batch = self._batch
        if batch is None or not slots or batch.returns_cache:
            return
        staying = (batch.new_tokens.keys() & self._rows.keys()).difference(slots)
        if not staying:
            self._close_batch(num_committed=sys.maxsize)
        elif self._plan.allows(Feature.LEAVE):
            batch.free(slots)

    def _close_batch(self, num_committed: int) -> None:
        batch = self._batch
        self._batch = None
        if batch is not None:
            batch.close(num_committed)

    def _set_reserved(self, lengths: dict[int, int]) -> bool:
        if self._source is not None:
            pool = self._source.pool
            growth = self._growth(lengths)
            if growth > 0 and not pool.has_room(growth):
                return False
            pool.charge(growth)
            self._reserved = lengths
        return True

    def _growth(self, lengths: Mapping[int, int]) -> int:
        """Return the bytes that rows of these `lengths` take beyond the reserved ones."""
        assert self._source is not None
        return self._source.size.batch_bytes(lengths.values()) - self._source.size.batch_bytes(self._reserved.values())

    def _reader(self, slot: int) -> RowPrompt:
        assert self._source is not None
        row = self._rows[slot]
        if row.reader is None:
            ids = row.prompt.token_ids
            inputs = self._source.prepare(row.prompt)
            kernels = self._factory.engine.kernels
            row.reader = RowPrompt(
                self._traits, kernels, ids, inputs, self._layers, self._prefixes, row.scope, row.on_logits
            )
        return row.reader

    def _read(self, slot: int, chunk: Chunk) -> PromptOutputs:
        assert self._source is not None
        row = self._rows[slot]
        prompt = row.prompt
        takes_drafts = self._plan.allows(Feature.DRAFTS)
        with self._factory.prefill_context(self._traits, self._plan):
            if prompt.media and takes_drafts:
                prefill_result = self._read_with_media(prompt)
            elif self.splits_prompts and not prompt.media:
                reader = self._reader(slot)
                row.reader = None  # if the pass fails, the reader's cache is in an unknown state
                prefill_result = reader.read(chunk.stop)
                row.reader = reader
                if chunk.stop < prompt.length:
                    return {}
            else:
                kernels = self._factory.engine.kernels if takes_drafts else "off"
                inputs = self._source.prepare(prompt)
                prefill_result = prefill(self._traits, kernels, inputs, bool(self._layers), row.on_logits)
        outputs: PromptOutputs = {}
        try:
            for member in (slot, *chunk.twins):
                self._rows[member].logprobs = row.logprobs
                model_kwargs = dict(prefill_result.model_kwargs)
                if chunk.twins:
                    model_kwargs[compat.CACHE_KEY] = caches.shallow_copy(model_kwargs[compat.CACHE_KEY])
                outputs |= self.join([member], replace(prefill_result, model_kwargs=model_kwargs))
        except Exception:  # only this request fails; its twins are prefilled anew
            self._leave_batch(self._in_batch([slot, *chunk.twins]))
            raise
        return outputs

    def _read_with_media(self, prompt: Prompt) -> Prefill:
        """An earlier output has a pass of its own, since a placeholder in it stands for no image."""
        assert self._source is not None
        read = partial(prefill, self._traits, self._factory.engine.kernels, with_hidden_states=bool(self._layers))
        inputs = self._source.prepare(
            replace(prompt, token_ids=prompt.token_ids[: prompt.length - prompt.num_generated])
        )
        result = read(inputs).without_media()
        if not prompt.num_generated:
            return result
        model_kwargs = compat.continued(self._traits.model, result.model_kwargs, prompt.num_generated)
        ids = inputs.ids.new_tensor([prompt.token_ids])
        model_kwargs["attention_mask"] = torch.ones_like(ids)  # with it, transformers skips what the cache holds
        return read(replace(inputs, ids=ids, model_kwargs=model_kwargs))

    def _save(self, slot: int) -> None:
        """Put all that a running slot has read into the prefix cache."""
        batch = self._running()
        row = self._rows[slot]
        cache = batch.cache
        if self._prefixes is None or row.prompt.media or not isinstance(cache, RaggedKVCache):
            return
        row.sequence.tokens += map(int, batch.new_tokens[slot])
        length = len(row.sequence.tokens)
        features = {layer: torch.cat([part[layer] for part in row.features], dim=-2) for layer in self._layers}
        index = list(cache.lengths).index(slot)
        contents = RowContents(
            cache.hf_cache.layers, index, cache.lengths[slot] - length, cache.num_dropped(slot), features
        )
        self._prefixes.save(row.sequence, row.scope, length, contents, is_final=True)
