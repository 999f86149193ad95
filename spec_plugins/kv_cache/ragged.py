"""A KV cache for attention layers, in which each row has its own length.

Every row holds its entries at the indices where plain decoding would, so truncation only lowers a number. A pass
writes its block after the longest row, which leaves the other rows a gap before it. The mask hides the gap, and after
the pass each block moves up to its row. Where a gap would distort the distances that the model sees, the pass gets a
right-aligned copy instead.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import caches, compat
from spec_plugins.kv_cache.layer import GrowingLayer
from spec_plugins.kv_cache.slab import BufferShape, KVSlab
from spec_plugins.utils.transfers import to_device

KVBuffers = Sequence[tuple[Tensor, ...]]  # each layer's keys and values, [batch, heads, capacity, head_size]


class RaggedKVCache:
    """Implements `RowCache`, and lends its buffers to the runners that write into them directly."""

    is_ragged = True

    def __init__(self, hf_cache: Any, lengths: dict[int, int], original: Any = None) -> None:
        self.hf_cache = hf_cache
        self.lengths = lengths
        self._original = original
        self._dropped: dict[int, int] = {}  # as `num_dropped` was when the buffers last came to start earlier
        self._slab: KVSlab | None = None  # the last one that it was moved to

    @classmethod
    def empty(cls, slots: Iterable[int]) -> "RaggedKVCache":
        """Return a cache that drops no position, so it rolls back any distance. Masks do the windowing."""
        hf_cache = DynamicCache()
        hf_cache.layer_class_to_replicate = GrowingLayer
        return cls(hf_cache, dict.fromkeys(slots, 0))

    @classmethod
    def from_hf_cache(
        cls, original: Any, slots: Iterable[int], length: int, windows: Mapping[int, int | None]
    ) -> "RaggedKVCache":
        """Take over what a dynamic or static cache holds, until `write_back`. `windows` are the model's, by layer."""
        hf_cache = copy.copy(original)
        hf_cache.layers = [
            GrowingLayer.from_hf_layer(layer, length, windows.get(index)) if compat.holds_keys(layer) else layer
            for index, layer in enumerate(original.layers)
        ]
        return cls(hf_cache, dict.fromkeys(slots, length), original)

    @property
    def max_length(self) -> int:
        return max(self.lengths.values())

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        return True

    def num_dropped(self, slot: int) -> int:
        """Return how many of the slot's first positions a sliding window has lost. The buffers may still span them."""
        return max([self._dropped.get(slot, 0), *(layer.start for layer in self._layers())])

    @contextmanager
    def append(self, counts: Sequence[int], num_undoable: int, shifts: Tensor | None) -> Iterator[None]:
        end = self.max_length
        for layer in self._layers():
            layer.end = end
            layer.shifts = shifts
        yield
        if {layer.end for layer in self._layers() if layer.kv_buffers} != {end + max(counts)}:
            raise UnsupportedError("The model did not cache one position for each token, so it cannot be rolled back.")
        self._move(
            (row, end + step, length + step)
            for row, (length, count) in enumerate(zip(self.lengths.values(), counts, strict=True))
            for step in range(count if length < end else 0)
        )
        self.advance(counts)

    def advance(self, counts: Sequence[int]) -> None:
        """Lengthen each row by its count of tokens, whose entries are in the buffers already."""
        self.lengths = {slot: old + count for (slot, old), count in zip(self.lengths.items(), counts, strict=True)}

    def commit_path(self, paths: Mapping[int, Sequence[int]]) -> None:
        self._move(
            (row, length + index, length + depth)
            for row, (slot, length) in enumerate(self.lengths.items())
            for depth, index in enumerate(paths.get(slot, ()))
            if index != depth
        )
        self.advance([len(paths.get(slot, ())) for slot in self.lengths])

    def truncate(self, lengths: Mapping[int, int], committed_len: int = 0) -> None:
        self.lengths = {**self.lengths, **lengths}
        for layer in self._layers():
            layer.committed_len = committed_len

    def allocate(self, other: "RaggedKVCache") -> None:
        self._dropped = {slot: cache.num_dropped(slot) for cache in (self, other) for slot in cache.lengths}
        try:
            for layer, added in zip(self.hf_cache.layers, other.hf_cache.layers, strict=True):
                if getattr(layer, "kv_buffers", ()):
                    layer.add_rows(self.max_length, added, other.max_length)
        except BaseException:  # memory may run out halfway, and the rows that run must be able to go on
            for layer in self._layers():
                layer.kv_buffers = tuple(buffer[: len(self.lengths)] for buffer in layer.kv_buffers)
            raise
        self.lengths = self.lengths | other.lengths

    def free(self, slots: Collection[int]) -> list[int]:
        entries = list(self.lengths.items())
        rows = [row for row, slot in enumerate(self.lengths) if slot not in slots]
        if slab := self._current_slab():  # the last rows fill the holes, so no other row is copied
            kept = set(rows)
            rows = [row if row in kept else rows.pop() for row in range(len(kept))]
            for new, old in enumerate(rows):
                if new != old:
                    slab.copy_row(old, new)
        for layer in self._layers():
            layer.select_rows(range(len(rows)) if slab else rows, self.max_length)
        self.lengths = dict(entries[row] for row in rows)
        if self.lengths and not slab:
            for layer in self._layers():
                layer.shrink(self.max_length)
        return rows

    def fork(self) -> "RaggedKVCache":
        fork = copy.copy(self)
        fork.hf_cache = caches.shallow_copy(self.hf_cache)
        fork.lengths = dict(self.lengths)
        return fork

    def write_back(self, length: int) -> None:
        for index, layer in enumerate(self.hf_cache.layers):
            if isinstance(layer, GrowingLayer) and layer.kv_buffers:
                first = max(caches.num_held(self._original, index), layer.start)
                if first < length:
                    caches.extend(self._original, index, first, *layer.span(first, length))
                # Free one layer before the next is copied.
                layer.kv_buffers = layer.with_spare_rows = ()
                layer.keys = self._original.layers[index].keys
                layer.values = self._original.layers[index].values

    def empty_original(self) -> None:
        """For a cache that no one will read. It shares the first buffers, and would keep them when outgrown."""
        for layer in self._original.layers:
            if type(layer) is DynamicLayer and compat.holds_keys(layer):
                layer.keys = layer.keys[..., :0, :].clone()
                layer.values = layer.values[..., :0, :].clone()

    def reserve(self, count: int, shapes: Sequence[tuple[int, int, torch.dtype]]) -> list[GrowingLayer]:
        """Return a layer for each of `shapes`, with capacity for `count` more positions.

        One that is empty is made on the CPU, and takes its heads, head size and dtype from there.
        """
        layers = self.hf_cache.layers
        end = self.max_length
        layers += (GrowingLayer() for _ in range(len(shapes) - len(layers)))
        for index, (heads, size, dtype) in enumerate(shapes):
            if not getattr(layers[index], "kv_buffers", ()):
                like = torch.empty((len(self.lengths), heads, 0, size), dtype=dtype, device="cpu")
                layers[index] = GrowingLayer()
                layers[index].lazy_initialization(like, like)
                layers[index].reserve((like, like), end + count)
            layers[index].end = end
            layers[index].reserve(layers[index].kv_buffers, end + count)
        return layers[: len(shapes)]

    def layer_shapes(self) -> tuple[tuple[BufferShape, ...], ...]:
        """Return the shapes of each layer's keys and values."""
        pairs = (getattr(layer, "kv_buffers", ()) for layer in self.hf_cache.layers)
        return tuple(tuple(BufferShape(x.shape[1], x.shape[3], x.dtype, x.device) for x in pair) for pair in pairs)

    def move_to(self, slab: KVSlab) -> None:
        """Hold the entries in the first rows of `slab` from now on. Its index 0 is position 0."""
        self._dropped = {slot: self.num_dropped(slot) for slot in self.lengths}
        self._slab = slab
        for layer, pair in zip(self.hf_cache.layers, slab.layers, strict=True):
            if pair:
                layer.copy_into([buffer[: len(self.lengths)] for buffer in pair], 0, self.max_length)
                layer.use_first_rows(pair, len(self.lengths))
                layer.start = 0
                (layer.keys, layer.values) = layer.kv_buffers

    def lies_in(self, slab: KVSlab) -> bool:
        """Return False once an eager pass or a new row has outgrown `slab`."""
        return self._current_slab() is slab

    def drop_buffers(self) -> None:
        """Let go of the buffers, which another call may now use."""
        self._slab = None
        for layer in self._layers():
            layer.kv_buffers = layer.with_spare_rows = ()
            layer.keys = layer.values = torch.empty(0, device="cpu")

    def _current_slab(self) -> KVSlab | None:
        pairs = zip(self.hf_cache.layers, self._slab.layers if self._slab else (), strict=False)
        if not all(layer.with_spare_rows is pair for layer, pair in pairs if pair):
            self._slab = None
        return self._slab

    def _move(self, moves: Iterable[tuple[int, int, int]]) -> None:
        """Each move is a row, a position in it, and the position to copy that to."""
        if not (listed := list(moves)):
            return
        indices = torch.tensor(listed, device="cpu").T
        if slab := self._current_slab():
            return slab.move(indices)
        layers = [layer for layer in self._layers() if layer.kv_buffers]
        by_device = {device: to_device(indices, device) for device in {layer.kv_buffers[0].device for layer in layers}}
        for layer in layers:
            layer.move(by_device[layer.kv_buffers[0].device])

    def _layers(self) -> list[GrowingLayer]:
        return [layer for layer in self.hf_cache.layers if isinstance(layer, GrowingLayer)]
