"""The runners whose pass is one native program. A CPU's eager pass spends much of its time in Python."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.kv_views import KVView, PagedView, RowView
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.kernels.segments import Segment
from spec_plugins.kv_cache.block_manager import BlockManager, BlockSpec
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.hybrid_blocks import HybridBlockManager
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.models.decoder import Decoder
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, RowRunner

MAX_ROLLBACK = 32  # tokens that a draft model's recurrent layers can go back, besides those that got logits

Position = float | list[float]  # a position id, or one for each of Qwen-VL's axes


class Placement(NamedTuple):
    """What a row's prompt decides of the tokens after it."""

    attended: np.ndarray | None = None  # its attention mask, as bools
    position_offset: float = 0  # a token's position id, less its index in the KV cache


class FlatBatch:
    """The tokens of one native pass, end to end and with no padding."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.ids: list[int] = []
        self.position_ids: list[Position] = []
        self.images: dict[int, Tensor] = {}  # embeddings that take the place of the tokens from an index on
        self.outputs: list[int] = []  # the tokens that need logits
        self.tokens: dict[int, slice] = {}  # by slot
        self.spans: dict[int, slice] = {}  # by slot, in `outputs`

    def add(
        self, slot: int, segment: Segment, ids: Sequence[int], position_ids: Sequence[Position], num_outputs: int
    ) -> None:
        stop = len(self.ids) + len(ids)
        self.tokens[slot] = slice(len(self.ids), stop)
        self.spans[slot] = slice(len(self.outputs), len(self.outputs) + num_outputs)
        self.segments.append(segment)
        self.ids += ids
        self.position_ids += position_ids
        self.outputs += range(stop - num_outputs, stop)

    def add_tokens(self, batch: ForwardBatch, slot: int, row: int, length: int, placement: Placement) -> None:
        """Add a slot's chain or tree, which follows `length` cached positions."""
        ids = list(map(int, batch.tokens[slot]))
        ancestors = np.array(batch.ancestors(slot, len(ids))) if slot in batch.parents else None
        num_settled = max(0, min(batch.first_output(slot), len(ids) - MAX_ROLLBACK))
        segment = Segment(row, length, length + len(ids), placement.attended, ancestors, num_settled)
        position_ids = [placement.position_offset + length + depth for depth in batch.depths(slot)]
        self.add(slot, segment, ids, position_ids, len(ids) - batch.first_output(slot))

    def run(
        self, decoder: Decoder, view: KVView, layers: Sequence[int], embeddings: Tensor | None = None
    ) -> tuple[ForwardOutput, dict[int, Tensor]]:
        """Return the outputs, and by layer the hidden states of all tokens."""
        if embeddings is None:
            embeddings = decoder.embed(self.ids)
        for start, rows in self.images.items():
            embeddings[start : start + len(rows)] = rows
        logits, states = decoder(embeddings, self._position_tensor(), self.segments, view, self.outputs, layers)
        by_layer = dict(zip(layers, states, strict=True))
        output = ForwardOutput(logits, self.spans, {layer: state[self.outputs] for layer, state in by_layer.items()})
        return output, by_layer

    def _position_tensor(self) -> Tensor:
        """Beside a position with several axes, a plain one has the same value on each."""
        positions = self.position_ids
        if axes := next((len(position) for position in positions if isinstance(position, list)), 0):
            positions = [position if isinstance(position, list) else [position] * axes for position in positions]
        return torch.tensor(positions, device="cpu")


class PagedRunner:
    """A native model on blocks of the pool. Layers with the same shape and window form a group."""

    def __init__(self, decoder: Decoder, cache: BlockManager) -> None:
        self.decoder = decoder
        self.cache = cache
        self.placements: dict[int, Placement] = {}  # by slot, where the prompt has padding or positions of its own
        self.histories = cache.histories if isinstance(cache, HybridBlockManager) else {}  # by slot
        kinds = list(dict.fromkeys(decoder.kv_specs.values()))
        self.groups = {layer: kinds.index(kind) for layer, kind in decoder.kv_specs.items()}
        self._view = PagedView(list(self.groups.values()), [spec.shape for spec in cache.specs], decoder.dtype)
        self._view.histories = self.histories

    @classmethod
    def on_pool(
        cls,
        decoder: Decoder,
        pool: BlockPool,
        model_key: Hashable,
        num_features: int = 0,
        slides: bool = True,
        disk: DiskCache | None = None,
    ) -> "PagedRunner":
        """With `num_features`, a last group holds so many hidden states. Unless it `slides`, no position is dropped."""
        specs = [
            BlockSpec(2 * num_layers, kind.heads, kind.head_size, decoder.dtype, kind.window)
            for kind, num_layers in Counter(decoder.kv_specs.values()).items()
        ]
        if not slides:
            specs = [spec._replace(window=None) for spec in specs]
        if num_features:
            specs.append(BlockSpec(num_features, 1, decoder.width, decoder.dtype))
        if decoder.recurrent_spec:
            return cls(decoder, HybridBlockManager(pool, specs, decoder.recurrent_spec, model_key, disk))
        return cls(decoder, BlockManager(pool, specs, model_key, disk))

    def planes(self, layer: int) -> slice:
        """Return where a layer's keys and values lie in the blocks of its group."""
        first = 2 * sum(earlier < layer and group == self.groups[layer] for earlier, group in self.groups.items())
        return slice(first, first + 2)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        return self.run(self.flatten(batch), batch.layers)[0]

    def flatten(self, batch: ForwardBatch) -> FlatBatch:
        flat = FlatBatch()
        for slot, tokens in batch.tokens.items():
            if tokens:
                flat.add_tokens(batch, slot, slot, self.cache.lengths[slot], self.placements.get(slot, Placement()))
        return flat

    def run(
        self, flat: FlatBatch, layers: Sequence[int], embeddings: Tensor | None = None
    ) -> tuple[ForwardOutput, dict[int, Tensor]]:
        """Append the segments of `flat`, whose rows are slots, to the cache."""
        for segment in flat.segments:
            self.cache.allocate(segment.row, segment.start, segment.stop)
        self._view.tables = {slot: self.cache.tables(slot) for slot in flat.tokens}
        try:
            result = flat.run(self.decoder, self._view, layers, embeddings)
        except LayoutError:  # a callback has moved a weight's memory, as `share_memory_` does
            self.decoder = Decoder(self.decoder.traits)
            result = flat.run(self.decoder, self._view, layers, embeddings)
        finally:
            self._view.tables = {}
        self.cache.lengths.update((segment.row, segment.stop) for segment in flat.segments)
        return result

    def fork(self, decoder: Decoder) -> "PagedRunner":
        """Return a runner for a copy of the model with the same layers, which writes past this one's sequences."""
        fork = PagedRunner(decoder, self.cache.fork())
        fork.placements = self.placements
        return fork

    def close(self) -> None:
        for slot in list(self.cache.lengths):
            self.cache.free(slot)


class NativeRowRunner:
    """A native model on the contiguous rows of `inner`, which takes over if the tensors do not fit.

    It serves the quantized copy of an eager target, and a call whose RoPE frequencies change on the way.
    """

    def __init__(self, inner: RowRunner, decoder: Decoder, on_fallback: Callable[[str], None]) -> None:
        """`on_fallback` hears why they did not."""
        self.state = inner.state
        self.cache = inner.cache
        self._inner = inner
        self._on_fallback = on_fallback
        self._decoder: Decoder | None = decoder

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if self._decoder is not None:
            try:
                return self._forward(self._decoder, batch)
            except LayoutError as error:
                self._decoder = None
                self._on_fallback(str(error))
        return self._inner.forward(batch)

    def fork(self, traits: ModelTraits) -> RowRunner:
        return self._inner.fork(traits)

    def close(self) -> None:
        self._inner.close()

    def _forward(self, decoder: Decoder, batch: ForwardBatch) -> ForwardOutput:
        cache = self.cache
        positions = self.state.positions
        assert isinstance(cache, RaggedKVCache)
        flat = FlatBatch()
        for row, (slot, length) in enumerate(cache.lengths.items()):
            if batch.tokens.get(slot):
                flat.add_tokens(
                    batch, slot, row, length, Placement(positions.attended[row], positions.row_offsets[row])
                )
        # LongRoPE takes every row's frequencies from the highest position in the batch, an idle row's too.
        flat.position_ids.append(max(map(sum, zip(positions.row_offsets, cache.lengths.values(), strict=True))) - 1)
        shapes = [(spec.heads, spec.head_size, decoder.dtype) for spec in decoder.kv_specs.values()]
        layers = cache.reserve(batch.query_len, shapes)
        view = RowView([(layer.kv_buffers[0], layer.kv_buffers[1], layer.start) for layer in layers])
        output, _ = flat.run(decoder, view, batch.layers)
        cache.advance([len(batch.tokens.get(slot, ())) for slot in cache.lengths])
        return output
