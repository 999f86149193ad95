"""A trained head's layers as native programs, on a paged KV cache of their own."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spec_plugins.errors import ForwardError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.graph import Graph
from spec_plugins.kernels.kv_views import PagedView
from spec_plugins.kernels.operands import LayoutError, require
from spec_plugins.kernels.segments import Segment
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_manager import BlockManager, BlockSpec
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.models.bound_graph import BoundGraph, buffer
from spec_plugins.models.builder import EXTRAS, Builder
from spec_plugins.models.decoder import MAX_TOKENS
from spec_plugins.models.heads import HEAD_BUILDERS


@dataclass
class _Stage:
    """One of a head's two passes."""

    builder: Builder
    bound: BoundGraph


class NativeHead:
    """Implements the public `HeadRunner`. It raises `LayoutError` at once for a head whose tensors do not fit."""

    def __init__(self, traits: ModelTraits, shapes: Sequence[tuple[int, int, torch.dtype]]) -> None:
        """`shapes` has (heads, head size, dtype) twice for each layer: for its keys, and the same for its values."""
        require(shapes[::2] == shapes[1::2], "keys and values of one shape")
        specs = [BlockSpec(2, *shape) for shape in shapes[::2]]  # each layer is a group, so it can have its own mask
        dtype = specs[0].dtype
        self._cache = BlockManager(BlockPool(), specs)
        self._view = PagedView(range(len(specs)), [spec.shape for spec in specs], dtype)
        self._layers = dict(enumerate(self._view.layers))
        self._width = traits.config.hidden_size
        kind = HEAD_BUILDERS[traits.name]
        context, draft = (kind(traits, Graph(buffer(MAX_TOKENS, self._width)), dtype) for _ in range(2))
        context.context()
        draft.draft()
        self._context = _Stage(context, self._bind(context, length=1))
        self._draft = _Stage(draft, self._bind(draft, length=1))

    def write(self, layer: int, rows: Sequence[int], starts: Sequence[int], keys: Tensor, values: Tensor) -> None:
        for row, start, *pair in zip(rows, starts, keys, values, strict=True):
            self._grow(row, start + keys.shape[2])
            self._cache.write(row, layer, start, torch.stack(pair))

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
        segments = []
        for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
            self._grow(row, start + count)
            own_masks: dict[Hashable, np.ndarray] = {layer: mask[index].numpy() for layer, mask in enumerate(masks)}
            segments.append(Segment(row, start, start + count, masks=own_masks))
        self._view.tables = {row: self._cache.tables(row) for row in rows}
        try:
            hidden = self._run(segments, inputs.flatten(0, 1), positions.flatten(), only_caches)
        except LayoutError as error:  # such as a weight whose memory has moved; the call goes on without the head
            raise ForwardError(str(error)) from error
        finally:
            self._view.tables = {}
        return hidden.view(len(rows), count, -1).to(inputs.dtype)

    def free(self, row: int) -> None:
        if row in self._cache.lengths:
            self._cache.free(row)

    def _run(self, segments: list[Segment], inputs: Tensor, positions: Tensor, only_caches: bool) -> Tensor:
        stage = self._context if only_caches else self._draft
        length = max(segment.stop for segment in segments)
        if not stage.bound.serves(self._layers, length, []):
            stage.bound = self._bind(stage.builder, length)
        hidden = inputs[:, : self._width].to(torch.float32, copy=True)
        by_token = stage.builder.positional_inputs(positions) | {EXTRAS: inputs[:, self._width :]}
        count = len(inputs) // len(segments)
        rows_at_once = MAX_TOKENS // count  # a row stays whole, since its tokens may see each other
        for first in range(0, len(segments), rows_at_once):
            chunk = [(segment, segment.positions()) for segment in segments[first : first + rows_at_once]]
            tokens = slice(first * count, (first + len(chunk)) * count)
            kept = [] if only_caches else list(range(len(chunk) * count))
            stage.bound.run(chunk, self._view, tokens, hidden, by_token, {}, kept)
        return hidden

    def _bind(self, builder: Builder, length: int) -> BoundGraph:
        return BoundGraph(builder.graph, self._layers, None, length, [])

    def _grow(self, row: int, length: int) -> None:
        """Give a row blocks up to `length`. They start as zeros, since a tree's mask may show a slot that never ran."""
        cache = self._cache
        if row not in cache.lengths:
            cache.add(row)
        held = len(cache.tables(row)[0])
        cache.allocate(row, held * BLOCK_SIZE, length)
        for table in cache.tables(row):
            for block in filter(None, table[held:]):
                block.data.zero_()
