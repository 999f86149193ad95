"""The runner whose pass is one native program. A CPU's eager pass spends much of its time in Python."""

from collections.abc import Callable

import numpy as np
import torch

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.blocks import Block
from spec_plugins.kernels.decoder import Decoder, LayerCache
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner


class NativeRunner:
    """Takes chains, trees and rows of any lengths, with no padding. `inner` takes over if the tensors do not fit."""

    def __init__(self, inner: ModelRunner, decoder: Decoder, on_fallback: Callable[[str], None]) -> None:
        """`on_fallback` hears why they did not."""
        self.state = inner.state
        self._inner, self._on_fallback = inner, on_fallback
        self._decoder: Decoder | None = decoder

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        if self._decoder is not None:
            try:
                return self._forward(self._decoder, batch)
            except LayoutError as error:
                self._decoder = None
                self._on_fallback(str(error))
        return self._inner.forward(batch)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        return self._inner.fork(traits)

    def close(self) -> None:
        if self._decoder is not None:
            self._decoder.release()
        self._inner.close()

    def _forward(self, decoder: Decoder, batch: ForwardBatch) -> ForwardOutput:
        cache, positions = self.state.cache, self.state.positions
        assert isinstance(cache, RaggedKVCache)
        blocks, spans = [], {}
        ids: list[int] = []
        position_ids: list[int] = []
        outputs: list[int] = []
        for row, (slot, length) in enumerate(cache.lengths.items()):
            if count := len(batch.tokens.get(slot, ())):
                ancestors = np.array(batch.ancestors(slot, count)) if slot in batch.parents else None
                blocks.append(Block(row, length, length + count, positions.attended[row], ancestors))
                wanted = range(len(ids) + batch.first_output(slot), len(ids) + count)
                spans[slot] = slice(len(outputs), len(outputs) + len(wanted))
                outputs += wanted
                ids += map(int, batch.tokens[slot])
                position_ids += (positions.row_offsets[row] + length + depth for depth in batch.depths(slot))
        # LongRoPE takes every row's frequencies from the highest position in the batch, an idle row's too.
        position_ids.append(max(map(sum, zip(positions.row_offsets, cache.lengths.values(), strict=True))) - 1)
        embeddings, rope_ids = decoder.embed(torch.tensor(ids, device="cpu")), torch.tensor(position_ids, device="cpu")
        caches = layer_caches(cache, decoder, batch.query_len)
        logits, states = decoder(embeddings, rope_ids, blocks, caches, outputs, batch.layers)
        cache.advance([len(batch.tokens.get(slot, ())) for slot in cache.lengths])
        by_layer = {layer: each[outputs] for layer, each in zip(batch.layers, states, strict=True)}
        return ForwardOutput(logits, spans, by_layer)


def layer_caches(cache: RaggedKVCache, decoder: Decoder, count: int) -> list[LayerCache]:
    """Return the buffers of `cache`, with capacity for `count` more positions in each row."""
    layers = cache.reserve(count, decoder.kv_shapes)
    return [LayerCache(each.kv_buffers[0], each.kv_buffers[1], each.start) for each in layers]
