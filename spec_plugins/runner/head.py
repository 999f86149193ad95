"""A trained head's layers as native programs, on a paged KV cache of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.graph import Graph
from spec_plugins.kernels.kv_views import LayerCache, PagedView
from spec_plugins.kernels.segments import Segment
from spec_plugins.kv_cache.block_manager import BlockManager, BlockSpec
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.models.bound_graph import BoundGraph, buffer
from spec_plugins.models.builder import EXTRAS
from spec_plugins.models.decoder import MAX_TOKENS
from spec_plugins.models.heads import HEAD_BUILDERS


class NativeHead:
    """Implements the public `HeadRunner`. It raises `LayoutError` at once for a head whose tensors do not fit."""

    def __init__(self, traits: ModelTraits, shapes: Sequence[tuple[int, int, torch.dtype]]) -> None:
        """`shapes` has each layer's keys, and then its values."""
        specs = [BlockSpec(2, *shape) for shape in shapes[::2]]  # each layer is a group, so it can have its own mask
        dtype = specs[0].dtype
        self._cache = BlockManager(BlockPool(), specs)
        self._view = PagedView(range(len(specs)), [spec.shape for spec in specs], dtype)
        self._width = traits.config.hidden_size
        kind = HEAD_BUILDERS[traits.name]
        self._builders = [kind(traits, Graph(buffer(MAX_TOKENS, self._width)), dtype) for _ in range(2)]
        self._builders[0].context()
        self._builders[1].draft()
        self._bound = {1: self._bind(1, length=1)}

    def write(self, layer: int, rows: Sequence[int], starts: Sequence[int], keys: Tensor, values: Tensor) -> None:
        for row, start, *pair in zip(rows, starts, keys, values, strict=True):
            self._cache.write(self._slot(row), layer, start, torch.stack(pair))

    def run(
        self,
        rows: Sequence[int],
        starts: Sequence[int],
        inputs: Tensor,
        positions: Tensor,
        masks: Sequence[Tensor] = (),
        only_caches: bool = False,
    ) -> Tensor:
        count = inputs.shape[1]
        if count > MAX_TOKENS:
            raise ValueError(f"A head's pass takes at most {MAX_TOKENS} tokens of a row, not {count}.")
        index = int(not only_caches)
        segments = []
        for place, (row, start) in enumerate(zip(rows, starts, strict=True)):
            self._cache.allocate(self._slot(row), start, start + count)
            own_masks = {layer: mask[place].numpy() for layer, mask in enumerate(masks)}
            segments.append(Segment(row, start, start + count, masks=own_masks))
        length = max(starts) + count
        if index not in self._bound or not self._bound[index].serves(self._layers, length, []):
            self._bound[index] = self._bind(index, length)
        flat = inputs.flatten(0, 1)
        hidden = flat[:, : self._width].to(torch.float32, copy=True)
        by_token = self._builders[index].positional_inputs(positions.flatten())
        by_token[EXTRAS] = flat[:, self._width :]
        self._view.tables = {row: self._cache.tables(row) for row in rows}
        rows_at_once = MAX_TOKENS // count  # a row stays whole, since its tokens may see each other
        for first in range(0, len(rows), rows_at_once):
            chunk = [(segment, segment.positions()) for segment in segments[first : first + rows_at_once]]
            tokens = slice(first * count, (first + len(chunk)) * count)
            kept = [] if only_caches else list(range(len(chunk) * count))
            self._bound[index].run(chunk, self._view, tokens, hidden, by_token, {}, kept)
        self._view.tables = {}
        return hidden.view(len(rows), count, -1).to(inputs.dtype)

    def free(self, row: int) -> None:
        if row in self._cache.lengths:
            self._cache.free(row)

    @property
    def _layers(self) -> dict[int, LayerCache]:
        return dict(enumerate(self._view.layers))

    def _bind(self, index: int, length: int) -> BoundGraph:
        return BoundGraph(self._builders[index].graph, self._layers, None, length, [])

    def _slot(self, row: int) -> int:
        if row not in self._cache.lengths:
            self._cache.add(row)
        return row
