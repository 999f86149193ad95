"""A key-value cache for attention layers, in which each row of a batch has its own length.

Every row keeps its entries in the columns where plain decoding would, so cutting it back only lowers a number, and
no dead entry stays. A pass writes its block after the longest row, which leaves the others a gap before it. The
mask hides the gap, and after the pass each block moves up to its row. Where a gap would distort the distances that
the model sees, the pass gets a copy instead, in which the gaps have become left padding.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from spec_plugins import compat
from spec_plugins.errors import UnsupportedError

_HEADROOM = 256


class GrowingLayer(DynamicLayer):
    """Writes into spare room, where a `DynamicLayer` copies all that it holds at every step."""

    keys: Tensor
    values: Tensor

    def __init__(self, window: int | None = None, first: int = 0) -> None:
        super().__init__()
        self.window, self.is_sliding = window, window is not None
        self.rooms: tuple[Tensor, ...] = ()  # keys and values, [batch, heads, columns, size]
        self.first = first  # the column at which the rooms start
        self.end = first  # the column at which the next block is written
        self.floor = 0  # no row will be cut to fewer columns
        self.shifts: Tensor | None = None  # [batch]: how far right each row is to be shown

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        seen, stop = self._first_seen(), self.end + keys.shape[-2]
        self.reserve((keys, values), stop)
        for room, block in zip(self.rooms, (keys, values), strict=True):
            room[..., self.end - self.first : stop - self.first, :] = block
        self.keys, self.values = self.span(seen, stop) if self.shifts is None else self._shifted(seen, stop)
        self.end = stop
        if (self.keys.dtype, self.values.dtype) == (keys.dtype, values.dtype):
            return self.keys, self.values
        return self.keys.to(keys.dtype), self.values.to(values.dtype)  # for a fork of a target that runs in autocast

    def reserve(self, like: Sequence[Tensor], stop: int) -> None:
        """Make room up to column `stop`, for keys and values `like` these."""
        if not self.rooms or self.first + self.rooms[0].shape[-2] < stop:
            self._grow(like, stop)

    def get_seq_length(self) -> int:
        return self.end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self._first_seen()
        return self.end - seen + query_length, seen

    def span(self, start: int, stop: int) -> list[Tensor]:
        return [room[..., start - self.first : stop - self.first, :] for room in self.rooms]

    def move(self, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
        device = self.rooms[0].device
        rows, sources, targets = rows.to(device), (sources - self.first).to(device), (targets - self.first).to(device)
        for room in self.rooms:
            by_column = room.transpose(1, -2)
            by_column[rows, targets] = by_column[rows, sources]

    def _first_seen(self) -> int:
        return 0 if self.window is None else max(0, self.end - self.window + 1)

    def _grow(self, blocks: Sequence[Tensor], stop: int) -> None:
        """Move to larger rooms, leaving behind what no window can reach any more."""
        first = self.first if self.window is None else max(self.first, self.floor - self.window)
        size = stop - first + max(_HEADROOM, (stop - first) // 16)
        rooms = tuple(block.new_empty((*block.shape[:-2], size, block.shape[-1])) for block in blocks)
        for room, held in zip(rooms, self.span(first, self.end), strict=False):
            room[..., : self.end - first, :] = held
        self.rooms, self.first = rooms, first

    def _shifted(self, start: int, stop: int) -> list[Tensor]:
        assert self.shifts is not None
        shifts = self.shifts.to(self.rooms[0].device)[:, None]
        columns = torch.arange(start, stop, device=shifts.device)
        # What the clamp repeats is padding, or lies outside the window.
        sources = (columns - shifts * (columns < self.end) - self.first).clamp_min(0)
        rows = torch.arange(len(shifts), device=shifts.device)[:, None]
        return [room.transpose(1, -2)[rows, sources].transpose(1, -2) for room in self.rooms]


class ColumnCache:
    """`cache` is what the model is given, and `lengths` is the number of columns that each row holds."""

    is_ragged = True
    shortest_cut = 0

    def __init__(self, cache: Any, lengths: list[int], originals: Sequence[Any] = ()) -> None:
        self.cache, self.lengths = cache, lengths
        self._originals = originals

    @classmethod
    def empty(cls, rows: int) -> "ColumnCache":
        """It keeps every position, so it rolls back any distance. Masks do the windowing."""
        cache = DynamicCache()
        cache.layer_class_to_replicate = GrowingLayer
        return cls(cache, [0] * rows)

    @classmethod
    def borrow(cls, cache: Any, rows: int, length: int, windows: Mapping[int, int | None]) -> "ColumnCache":
        """Take over what a dynamic or static cache holds, until `hand_back`. `windows` are the model's, by layer."""
        shell = copy.copy(cache)
        shell.layers = [
            _taken_over(layer, length, windows.get(index)) if compat.holds_keys(layer) else layer
            for index, layer in enumerate(cache.layers)
        ]
        return cls(shell, [length] * rows, cache.layers)

    @contextmanager
    def reading(self, counts: Sequence[int], keep: int, shifts: Tensor | None) -> Iterator[None]:
        """Around a pass in which each row reads its count of tokens. If the pass fails, nothing was read."""
        end = max(self.lengths)
        for layer in self._layers():
            layer.end, layer.shifts = end, shifts
        yield
        if {layer.end for layer in self._layers() if layer.rooms} != {end + max(counts)}:
            raise UnsupportedError("The model did not cache one position for each token, so it cannot be rolled back.")
        moves = [
            (row, end + step, length + step)
            for row, (length, count) in enumerate(zip(self.lengths, counts, strict=True))
            for step in range(count if length < end else 0)
        ]
        self.move(moves)
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a row, a column of it, and the column to copy that to."""
        if moves:
            indices = torch.tensor(moves, device="cpu").T
            for layer in self._layers():
                if layer.rooms:
                    layer.move(*indices)

    def reserve(self, count: int) -> list[tuple[Tensor, ...]]:
        """Each layer's rooms, with space for `count` more columns. None of them before a first pass, or in a window."""
        layers, end = self._layers(), max(self.lengths)
        if not all(layer.rooms and layer.window is None for layer in layers):
            return []
        for layer in layers:
            layer.end = end
            layer.reserve(layer.rooms, end + count)
        return [layer.rooms for layer in layers]

    def cut(self, lengths: list[int], floor: int = 0) -> None:
        """Shorten the rows to `lengths`. No later cut goes below `floor`."""
        self.lengths = lengths
        for layer in self._layers():
            layer.floor = floor

    def fork(self) -> "ColumnCache":
        """A cache that reads what this one holds now, and writes only past it. It is void once this one grows."""
        shell = copy.copy(self.cache)
        shell.layers = [copy.copy(layer) for layer in self.cache.layers]
        return ColumnCache(shell, list(self.lengths))

    def hand_back(self, length: int) -> None:
        """Leave the borrowed cache holding the first `length` columns."""
        for original, layer in zip(self._originals, self.cache.layers, strict=True):
            if layer is not original:
                held = int(original.get_seq_length())
                start = max(held, layer.first)
                if start < length:
                    original.update(*layer.span(start, length))
                    compat.count_dropped_columns(original, start - held)
                layer.rooms, layer.keys, layer.values = (), original.keys, original.values  # frees a layer at a time

    def layer_shapes(self) -> tuple[tuple[tuple[int, int, torch.dtype], ...], ...]:
        """The heads, size and dtype of each layer's keys and values."""
        rooms = (getattr(layer, "rooms", ()) for layer in self.cache.layers)
        return tuple(tuple((room.shape[1], room.shape[3], room.dtype) for room in pair) for pair in rooms)

    def move_to(self, rooms: Sequence[tuple[Tensor, ...]]) -> None:
        """Keep the entries in these rooms from now on, which start at column 0."""
        end = max(self.lengths)
        for layer, pair in zip(self.cache.layers, rooms, strict=True):
            if pair:
                for room, held in zip(pair, layer.span(layer.first, end), strict=True):
                    room[..., layer.first : end, :] = held
                layer.rooms, layer.first, (layer.keys, layer.values) = pair, 0, pair

    def lies_in(self, rooms: Sequence[tuple[Tensor, ...]]) -> bool:
        """False once an eager pass has outgrown them."""
        return all(layer.rooms is pair for layer, pair in zip(self.cache.layers, rooms, strict=True) if pair)

    def void(self) -> None:
        """Let go of the rooms, which another call may now use."""
        for layer in self._layers():
            layer.rooms = ()

    def _layers(self) -> list[GrowingLayer]:
        return [layer for layer in self.cache.layers if isinstance(layer, GrowingLayer)]


def _taken_over(original: Any, length: int, window: int | None) -> GrowingLayer:
    keys, values = original.keys[..., :length, :], original.values[..., :length, :]
    # The original's own limit may be a static length below the window. If it is above, the caller gets as much back.
    window = max(window, original.get_max_length()) if window and original.is_sliding else None
    layer = GrowingLayer(window, length - keys.shape[-2])
    layer.update(keys, values)
    if type(original) is DynamicLayer:  # or the prompt would be held twice
        original.keys, original.values = keys[..., :0, :].clone(), values[..., :0, :].clone()
    return layer
