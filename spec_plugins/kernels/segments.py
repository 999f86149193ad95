"""The flat batch of a native pass: where each token lies in the KV cache, and which keys it sees."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from spec_plugins.kernels.attention import RowKeys, Spans
from spec_plugins.kernels.kv_views import KVView, LayerCache, window_start
from spec_plugins.kernels.operands import Operand, Strided, require
from spec_plugins.kernels.sizes import BLOCK_SIZE, KEY_TILE


class Segment(NamedTuple):
    """The tokens that one row reads in a pass: a prompt chunk, a chain or a tree. They go to `start` up to `stop`."""

    row: int
    start: int
    stop: int
    attended: np.ndarray | None = None  # the row's attention mask, as bools; later positions are visible
    ancestors: np.ndarray | None = None  # of a tree, as bools [tokens, tokens]; a token is its own ancestor
    num_settled: int = 0  # its first tokens, which no rollback will undo
    # By window, where an image's tokens see each other: the last position that each of its tokens sees.
    horizons: Mapping[int | None, np.ndarray] = {}
    # By group of layers, in the place of all the rules above: bools [tokens, at least `stop`] for what each token sees.
    masks: Mapping[Hashable, np.ndarray] = {}

    def positions(self) -> np.ndarray:
        return np.arange(self.start, self.stop)

    def mask(self) -> np.ndarray:
        """Return the attention mask of its own tokens."""
        mask = np.ones(self.stop - self.start, dtype=bool)
        if self.attended is not None:
            attended = self.attended[self.start : self.stop]
            mask[: len(attended)] = attended
        return mask

    def is_cuttable(self, position: int) -> bool:
        """Return whether the tokens before `position` see none from there on."""
        count = position - self.start
        return all(horizon[:count].max(initial=-1) < position for horizon in self.horizons.values())

    def bounds(self, queries: np.ndarray, window: int | None) -> tuple[np.ndarray | int, np.ndarray]:
        """Return the start and the stop of the positions that each of `queries` sees, unless a mask hides them."""
        last_keys = queries
        if window in self.horizons:
            last_keys = np.minimum(self.horizons[window][queries - self.start], queries[-1])
        if window is None:
            return 0, last_keys + 1
        along_path = queries if self.ancestors is None else self.start - 1 + self.ancestors[queries - self.start].sum(1)
        return np.maximum(0, along_path - window + 1), last_keys + 1

    def first_masked(self) -> int:
        """Return the first position that may be hidden within a token's `bounds`: padding, or a node of a tree."""
        first_node = self.stop if self.ancestors is None else self.start
        if self.attended is None or self.attended.all():
            return first_node
        return min(first_node, int(self.attended.argmin()))

    def visible(self, queries: np.ndarray, first_key: int, window: int | None) -> np.ndarray:
        """Return bools [queries, keys]: which positions, from `first_key` to the last of `queries`, each one sees."""
        keys = along_path = np.arange(first_key, queries[-1] + 1)
        last_keys = self.horizons[window][queries - self.start] if window in self.horizons else queries
        visible = keys <= last_keys[:, None]
        if self.ancestors is not None:
            root = self.start - first_key
            num_nodes = len(keys) - root
            visible[:, root:] = self.ancestors[queries - self.start, :num_nodes]
            along_path = np.concatenate([keys[:root], self.start - 1 + self.ancestors[:num_nodes].sum(1)])
        if window is not None:
            visible &= along_path > along_path[queries - first_key, None] - window
        if self.attended is not None:
            attended = self.attended[first_key : queries[-1] + 1]
            visible[:, : len(attended)] &= attended
        return visible


Chunk = list[tuple[Segment, np.ndarray]]  # segments, each with those of its positions that the chunk has


def chunks(segments: Sequence[Segment], max_tokens: int) -> Iterator[Chunk]:
    """Split the segments' tokens evenly, in order, so each token's ancestors are cached when it attends to them."""
    total = sum(segment.stop - segment.start for segment in segments)
    size = -(-total // -(-total // max_tokens))
    chunk: Chunk = []
    free = size
    for segment in segments:
        start = segment.start
        while start < segment.stop:
            stop = min(segment.stop, start + free)
            if segment.horizons:  # an image goes into one chunk, which may then be shorter or longer than the others
                longer = () if chunk else range(stop + 1, min(segment.stop, start + max_tokens) + 1)
                stop = next(filter(segment.is_cuttable, (*range(stop, start, -1), *longer)), start)
                require(stop > start or chunk, f"images of at most {max_tokens} tokens")
            if stop > start:
                chunk.append((segment, np.arange(start, stop)))
            free -= stop - start
            start = stop
            if free <= 0 or stop < segment.stop:
                yield chunk
                chunk = []
                free = size
    if chunk:
        yield chunk


def subset(chunk: Chunk, tokens: Sequence[int]) -> Chunk:
    """Return the chunk with only these of its tokens, which are the last ones of their segments."""
    result = []
    stop = 0
    for segment, positions in chunk:
        start = stop
        stop += len(positions)
        if count := bisect_left(tokens, stop) - bisect_left(tokens, start):
            result.append((segment, positions[-count:]))
    return result


class AttentionMetadata:
    """A chunk's block tables, slot mapping and mask, for the layers of one group and window.

    The operators index with these, so only `assign` writes them. A segment's table and mask begin at the first block
    that it can see. A chain with no padding needs no mask.
    """

    def __init__(self, tokens: int, capacity: int, cache: LayerCache, query_heads: int, window: int | None) -> None:
        """No segment may reach past the position `capacity`, a multiple of the block size."""
        self.spans = Spans(tokens, tokens, cache.heads, query_heads // cache.heads, capacity)
        self._group: Hashable = cache.group
        self._position_bytes = cache.head_size * cache.dtype.itemsize
        self._window = window
        self._block_tables = np.zeros((tokens, capacity // BLOCK_SIZE), dtype=np.int64)
        self._slot_mapping = np.zeros(tokens, dtype=np.int64)
        self._mask = np.empty((tokens, capacity + KEY_TILE), dtype=np.float32)
        self.block_tables = Operand(torch.from_numpy(self._block_tables))
        self.slot_mapping = Operand(torch.from_numpy(self._slot_mapping))
        self.mask = Strided(torch.from_numpy(self._mask)[:, None].expand(-1, query_heads, -1))

    def assign(self, chunk: Chunk, view: KVView) -> None:
        rows = []
        token = 0
        for index, (segment, positions) in enumerate(chunk):
            earliest_query = int(positions[0]) if segment.ancestors is None else segment.start
            own_mask = segment.masks.get(self._group)
            start = window_start(earliest_query, self._window) if own_mask is None else 0
            stop = int(positions[-1]) + 1
            require(earliest_query >= 0 and stop <= self.spans.max_keys, "positions within the capacity")
            entries = view.block_table(self._group, segment.row, start, stop)
            table = self._block_tables[index]
            table[: len(entries)] = entries

            first_key = start - start % BLOCK_SIZE
            tokens = slice(token, token + len(positions))
            blocks, offsets = np.divmod(positions - first_key, BLOCK_SIZE)
            self._slot_mapping[tokens] = table[blocks] + offsets * self._position_bytes
            starts: np.ndarray | int
            if own_mask is None:
                starts, stops = segment.bounds(positions, self._window)
                first_masked = max(start, segment.first_masked())
            else:
                starts, stops = 0, np.full(len(positions), stop)
                first_masked = 0
            if first_masked < stop:
                first_masked = min(first_masked, earliest_query)
                visible = segment.visible(positions, first_masked, self._window) if own_mask is None else own_mask
                mask = self._mask[tokens, first_masked - first_key : stop - first_key]
                mask.fill(-np.inf)
                np.copyto(mask, 0, where=visible[:, : stop - first_masked])
            rows.append(RowKeys(starts - first_key, stops - first_key, first_masked - first_key))
            token = tokens.stop
        self.spans.assign(rows)
