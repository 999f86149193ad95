"""Where the tokens of a native pass lie in the KV cache, and which keys each one sees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from spec_plugins.kernels.attention import MASK_SLACK
from spec_plugins.kernels.layer_calls import Slots
from spec_plugins.kernels.operands import Strided
from spec_plugins.kernels.program import Count


class Block(NamedTuple):
    """The tokens that one row reads in a pass. They are cached at the positions from `start` to `stop`."""

    row: int
    start: int
    stop: int
    attended: np.ndarray | None = None  # the row's attention mask, as bools; later positions are visible
    ancestors: np.ndarray | None = None  # of a tree, as bools [tokens, tokens]; a token is its own ancestor

    def visible(self, queries: np.ndarray, window: int | None) -> np.ndarray:
        """Return [queries, keys]: which positions, up to the last of `queries`, each one sees."""
        keys = along_path = np.arange(queries[-1] + 1)
        visible = keys <= queries[:, None]
        if self.ancestors is not None:
            in_block = len(keys) - self.start
            visible[:, self.start :] = self.ancestors[queries - self.start, :in_block]
            along_path = np.concatenate([keys[: self.start], self.start - 1 + self.ancestors[:in_block].sum(1)])
        if window is not None:
            visible &= along_path > along_path[queries, None] - window
        if self.attended is not None:
            visible[:, : len(self.attended)] &= self.attended[: len(keys)]
        return visible


Chunk = list[tuple[Block, np.ndarray]]  # blocks, each with the positions of it that the chunk has


def chunks(blocks: Sequence[Block], max_tokens: int) -> Iterator[Chunk]:
    """Split the blocks' tokens evenly, in order, so each token's ancestors are cached when it attends to them."""
    total = sum(block.stop - block.start for block in blocks)
    size = -(-total // -(-total // max_tokens))
    chunk, free = [], size
    for block in blocks:
        start = block.start
        while start < block.stop:
            chunk.append((block, positions := np.arange(start, min(block.stop, start + free))))
            start, free = start + len(positions), free - len(positions)
            if not free:
                yield chunk
                chunk, free = [], size
    if chunk:
        yield chunk


class CacheLayout:
    """The slots and the mask of a chunk, for the layers whose buffers have one shape, first position and window."""

    def __init__(self, tokens: int, rows: int, capacity: int, start: int, window: int | None) -> None:
        self.slots, self.length = Slots(tokens, rows, capacity), Count(capacity)
        self._start, self._window = start, window
        self._mask = np.empty((tokens, capacity + MASK_SLACK), dtype=np.float32)

    def mask(self, heads: int) -> Strided:
        return Strided(torch.from_numpy(self._mask)[:, None].expand(-1, heads, -1))

    def assign(self, chunk: Chunk) -> None:
        rows = np.repeat([block.row for block, _ in chunk], [len(positions) for _, positions in chunk])
        indices = np.concatenate([positions for _, positions in chunk]) - self._start
        self.slots.assign(np.stack([rows, indices], axis=1))
        self.length.set(length := int(indices.max()) + 1)
        self._mask[: len(rows), :length], first = -np.inf, 0
        for block, positions in chunk:
            visible = block.visible(positions, self._window)[:, self._start :]
            np.copyto(self._mask[first : first + len(positions), : visible.shape[1]], 0, where=visible)
            first += len(positions)
