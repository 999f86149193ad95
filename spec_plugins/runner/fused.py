"""The runner for a quantized draft on a CPU, whose eager step would be mostly Python."""

from collections.abc import Callable

import torch

from spec_plugins.config import EngineConfig
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import decoder
from spec_plugins.kernels.formats import MAX_ROWS
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner


def supports(traits: ModelTraits, engine: EngineConfig) -> bool:
    """A static engine asks for static drafts too."""
    allowed = engine.fused and engine.kernels == "auto" and not engine.is_static
    return allowed and decoder.supports(traits.model) and not any(traits.mask_windows.values())


class FusedRunner:
    """Runs a pass as one native program, with no padding. Long blocks, trees and hidden states go to `inner`."""

    def __init__(self, inner: ModelRunner, step: decoder.Decoder, on_fallback: Callable[[str], None]) -> None:
        """`on_fallback` hears why the native program refused the model's tensors."""
        self.state = inner.state
        self._inner, self._on_fallback = inner, on_fallback
        self._step: decoder.Decoder | None = step

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        cache, positions = self.state.cache, self.state.positions
        assert isinstance(cache, RaggedKVCache)
        fits = not (batch.parents or batch.layers) and sum(map(len, batch.tokens.values())) <= MAX_ROWS
        if not (self._step and fits and positions.left_padding and (kv_buffers := cache.reserve(batch.query_len))):
            return self._inner.forward(batch)
        # Each entry is a token, its position id, and its slot mapping: row, index in the cache, first visible index.
        without_logits: list[tuple[int, ...]] = []
        with_logits: list[tuple[int, ...]] = []
        spans = {}
        for row, (slot, length) in enumerate(cache.lengths.items()):
            if slot in batch.tokens:
                offset, padding, first = (
                    positions.row_offsets[row],
                    positions.left_padding[row],
                    batch.first_output(slot),
                )
                block = enumerate(batch.tokens[slot], length)
                entries = [(int(token), index + offset, row, index, padding) for index, token in block]
                spans[slot] = slice(len(with_logits), len(with_logits) + len(entries) - first)
                without_logits += entries[:first]
                with_logits += entries[first:]
        table = torch.tensor(without_logits + with_logits, device="cpu")
        try:
            logits = self._step(table[:, 0], table[:, 1], table[:, 2:], kv_buffers, len(with_logits))
        except LayoutError as error:  # as under autocast, where the values are 16-bit
            self._step = None
            self._on_fallback(str(error))
            return self._inner.forward(batch)
        cache.advance([len(batch.tokens.get(slot, ())) for slot in cache.lengths])
        return ForwardOutput(logits, spans)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        return self._inner.fork(traits)

    def close(self) -> None:
        self._inner.close()
