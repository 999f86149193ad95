"""The runner's path for a quantized draft on a CPU, whose step would otherwise be mostly Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins.config import Engine
from spec_plugins.kernels import decoder
from spec_plugins.kernels.formats import MAX_ROWS
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.running import masks
from spec_plugins.running.columns import ColumnCache
from spec_plugins.running.runner import Runner


def takes(model: Any, engine: Engine) -> bool:
    allowed = engine.fused and engine.kernels == "auto" and not engine.is_static
    return allowed and decoder.takes(model) and not any(masks.windows(model).values())


class FusedRunner(Runner):
    """Rows need no filler here. A prompt, and any other long block, still runs eagerly."""

    cache: ColumnCache

    def __init__(self, *arguments: Any, step: decoder.Decoder, on_fallback: Callable[[str], None]) -> None:
        """`on_fallback` hears why the native step refused the model's tensors."""
        super().__init__(*arguments)
        self._on_fallback = on_fallback
        self._step, rows = step, len(self.cache.lengths)
        self._offsets, self._firsts = self._positions.offsets(rows), self._positions.left_padding(rows)

    def extend(self, blocks: Sequence[Sequence[int]], keep: int) -> list[Tensor]:
        lengths, counts = self.cache.lengths, [len(block) for block in blocks]
        rooms = self.cache.reserve(max(counts)) if self._firsts is not None and sum(counts) <= MAX_ROWS else ()
        if self._firsts is None or not rooms:
            return super().extend(blocks, keep)
        tokens = [
            (step >= len(block) - keep, token, length + step + offset, row, length + step, first)
            for row, (block, length, offset, first) in enumerate(
                zip(blocks, lengths, self._offsets, self._firsts, strict=True)
            )
            for step, token in enumerate(block)
        ]
        table = torch.tensor(sorted(tokens, key=lambda token: token[0]), device="cpu")  # those with logits come last
        kept = [min(keep, count) for count in counts]
        try:
            logits = self._step(table[:, 1], table[:, 2], table[:, 3:], rooms, sum(kept))
        except LayoutError as error:  # as under autocast, where the values are 16-bit
            self._firsts = None  # which keeps later passes eager too
            self._on_fallback(str(error))
            return super().extend(blocks, keep)
        self.cache.lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        return list(logits.split(kept))
