"""One attention layer's keys and values, in buffers that grow in place."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from spec_plugins.hf import caches
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.sizes import BLOCK_SIZE

HEADROOM = 256  # spare positions of each row, at least


class GrowingLayer(DynamicLayer):
    """Writes into spare capacity, where a `DynamicLayer` copies all that it holds at every step."""

    keys: Tensor
    values: Tensor

    def __init__(self, window: int | None = None, start: int = 0) -> None:
        super().__init__()
        self.window = window
        self.is_sliding = window is not None
        self.kv_buffers: tuple[Tensor, ...] = ()  # keys and values, [batch, heads, capacity, head_size]
        self.with_spare_rows: tuple[Tensor, ...] = ()  # of which they are the first rows, once requests have joined
        self.start = start  # the position at index 0 of the buffers; a window has dropped those before it
        self.end = start  # the position at which the next block is written
        self.committed_len = 0  # no row will be truncated below it
        self.shifts: Tensor | None = None  # [batch]: how far to move each row to the right in what `update` returns

    @classmethod
    def from_hf_layer(cls, original: Any, length: int, window: int | None) -> "GrowingLayer":
        """Take over what a dynamic or static layer holds. `window` is the model's."""
        if isinstance(original, cls):
            return copy.copy(original)
        keys, values, start = caches.contents(original, length)
        # The original's limit may be a static length below the window. If it is above, the caller gets as much back.
        window = max(window, original.get_max_length()) if window and original.is_sliding else None
        layer = cls(window, start)
        layer.update(keys, values)
        if type(original) is DynamicLayer:  # so the prompt is held once, and no interrupt can find the original empty
            original.keys = layer.keys
            original.values = layer.values
        return layer

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """Start with no position, and with no upload."""
        self.keys, self.values = (new.new_empty((*new.shape[:-2], 0, new.shape[-1])) for new in (keys, values))
        self.dtype = keys.dtype
        self.device = keys.device
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        first = self._first_visible()
        stop = self.end + keys.shape[-2]
        self.reserve((keys, values), stop)
        for buffer, block in zip(self.kv_buffers, (keys, values), strict=True):
            buffer[..., self.end - self.start : stop - self.start, :] = block
        self.keys, self.values = self.span(first, stop) if self.shifts is None else self._shifted(first, stop)
        self.end = stop
        if (self.keys.dtype, self.values.dtype) == (keys.dtype, values.dtype):
            return self.keys, self.values
        return self.keys.to(keys.dtype), self.values.to(values.dtype)  # for a fork of a target that runs in autocast

    def get_seq_length(self) -> int:
        return self.end

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self.end - first + query_length, first

    def reserve(self, like: Sequence[Tensor], stop: int) -> None:
        """Make the buffers reach position `stop`. New ones leave behind what no window can reach any more."""
        if self.kv_buffers and self.start + self.kv_buffers[0].shape[-2] >= stop:
            return
        start = self.start
        if self.window is not None:  # the prefix cache takes the window's first block whole
            start = max(start, self.committed_len - self.window - BLOCK_SIZE)
        size = _capacity(stop - start)
        allocate = Tensor.new_zeros if len(like[0]) > 1 else Tensor.new_empty  # a mask does not hide a NaN in a gap
        buffers = tuple(allocate(tensor, (*tensor.shape[:-2], size, tensor.shape[-1])) for tensor in like)
        self.copy_into(buffers, start, self.end)
        self.kv_buffers = buffers
        self.with_spare_rows = ()
        self.start = start

    def span(self, first: int, stop: int) -> list[Tensor]:
        return [buffer[..., first - self.start : stop - self.start, :] for buffer in self.kv_buffers]

    def copy_into(self, buffers: Sequence[Tensor], start: int, stop: int) -> None:
        """Copy the positions below `stop` into `buffers`, whose index 0 is position `start`."""
        first = max(start, self.start)
        for buffer, held in zip(buffers, self.span(first, stop), strict=False):
            buffer[..., first - start : stop - start, :] = held

    def move(self, moves: Tensor) -> None:
        """`moves` [3, count] holds rows, positions in them, and the positions to copy those to."""
        rows = moves[0]
        (sources, targets) = moves[1:] - self.start
        for buffer in self.kv_buffers:
            by_position = buffer.transpose(1, -2)
            by_position[rows, targets] = by_position[rows, sources]

    def use_first_rows(self, buffers: tuple[Tensor, ...], count: int) -> None:
        """Hold the entries in the first `count` rows of `buffers`. The others are spare."""
        self.kv_buffers = tuple(buffer[:count] for buffer in buffers)
        self.with_spare_rows = buffers

    def select_rows(self, rows: Sequence[int], stop: int) -> None:
        """Move `rows`, which are in ascending order, to the front of the buffers, and drop the others."""
        for held in self.span(self.start, stop):
            for new, old in enumerate(rows):
                if new != old:
                    held[new] = held[old]
        self.kv_buffers = tuple(buffer[: len(rows)] for buffer in self.kv_buffers)

    def shrink(self, stop: int) -> None:
        """Give up buffers that are far larger than the rows need, as they are once a long row or many have left."""
        if not self.kv_buffers:
            return
        keys = self.kv_buffers[0]
        rows = len(keys)
        capacity = _capacity(max(0, stop - self.start))
        if keys.untyped_storage().nbytes() > 2 * padded_rows(rows) * capacity * keys[0, ..., 0, :].nbytes:
            buffers = tuple(_zeros(buffer, rows, capacity) for buffer in self.kv_buffers)
            self.copy_into(buffers, self.start, max(stop, self.start))
            self.use_first_rows(buffers, rows)
            self.keys, self.values = self.kv_buffers

    def add_rows(self, stop: int, other: "GrowingLayer", other_stop: int) -> None:
        """Append the rows of `other`. Spare rows are kept, so that most joins copy no other row."""
        start = min(self.start, other.start)
        count = len(self.kv_buffers[0])
        whole = self.with_spare_rows
        rows = count + len(other.kv_buffers[0])
        stop_of_both = max(stop, other_stop)
        is_current = whole and whole[0].data_ptr() == self.kv_buffers[0].data_ptr() and start == self.start
        length = stop_of_both - start  # and buffers that a long row has left behind are given up
        if not (is_current and rows <= len(whole[0]) and length <= whole[0].shape[-2] <= 2 * _capacity(length)):
            shape = padded_rows(rows), _capacity(length)
            whole = tuple(_zeros(buffer, *shape) for buffer in self.kv_buffers)  # a mask does not hide a NaN in a gap
            self.copy_into([buffer[:count] for buffer in whole], start, stop)
        else:
            for buffer in whole:
                buffer[count:rows] = 0  # of the request that has left
        other.copy_into([buffer[count:rows] for buffer in whole], start, other_stop)
        self.use_first_rows(whole, rows)
        self.start = start
        self.committed_len = 0

    def _first_visible(self) -> int:
        return 0 if self.window is None else max(0, self.end - self.window + 1)

    def _shifted(self, first: int, stop: int) -> list[Tensor]:
        assert self.shifts is not None
        shifts = self.shifts.to(self.kv_buffers[0].device)[:, None]
        positions = torch.arange(first, stop, device=shifts.device)
        # What the clamp repeats is masked, or lies outside the window.
        sources = (positions - shifts * (positions < self.end) - self.start).clamp_min(0)
        rows = torch.arange(len(shifts), device=shifts.device)[:, None]
        return [buffer.transpose(1, -2)[rows, sources].transpose(1, -2) for buffer in self.kv_buffers]


def growing_cache(traits: ModelTraits) -> Any:
    """Return the model's default cache, empty, with attention layers that grow in place."""
    cache = caches.default(traits.model)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            cache.layers[index] = GrowingLayer(traits.cache_windows[index])
    return cache


def padded_rows(count: int) -> int:
    """Return the rows that buffers have once so many have joined: a power of two."""
    return 1 << (count - 1).bit_length()


def _capacity(length: int) -> int:
    return length + max(HEADROOM, length // 16)


def _zeros(like: Tensor, rows: int, capacity: int) -> Tensor:
    """On a CPU, numpy's zeros take no time and no memory until they are written, and PyTorch's do."""
    shape = rows, *like.shape[1:-2], capacity, like.shape[-1]
    if not like.is_cpu:
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)
