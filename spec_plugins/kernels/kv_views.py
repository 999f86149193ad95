"""Where the kernels find keys and values: in blocks of a pool, or in contiguous rows.

Either way a position's address is its block's entry in a table, plus the layer's own part, plus its place in the block.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.recurrent_state import History
from spec_plugins.kernels.sizes import BLOCK_SIZE


class LayerCache(NamedTuple):
    group: Hashable  # layers of one group share their block tables
    key_base: int  # bytes, added to a table's entry
    value_base: int
    head_stride: int  # elements
    heads: int
    head_size: int
    dtype: torch.dtype


class KVView(Protocol):
    """Keeps its memory alive, so a program may hold plain addresses."""

    layers: list[LayerCache]
    histories: Mapping[int, History]  # by row, for a model with recurrent layers

    def block_table(self, group: Hashable, row: int, start: int, stop: int) -> Sequence[int]:
        """Return an entry for each block with positions from `start` to `stop`, or raise a `LayoutError`."""


class KVBlock(Protocol):
    operand: Operand | None


class PagedView:
    """A block is [2 * layers of its group, heads, BLOCK_SIZE, head size], with each layer's keys before its values."""

    def __init__(self, groups: Sequence[int], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> None:
        """`groups` has each layer's group, and `shapes` each group's block shape."""
        self.tables: Mapping[int, Sequence[Sequence[KVBlock | None]]] = {}  # by row, then by group; set for each pass
        self.histories: Mapping[int, History] = {}
        self.layers = []
        self._shapes = shapes
        self._dtype = dtype
        for index, group in enumerate(groups):
            planes, heads, positions, head_size = shapes[group]
            plane = 2 * groups[:index].count(group)
            require(plane + 2 <= planes and positions == BLOCK_SIZE, "blocks with a place for each layer")
            plane_bytes = heads * BLOCK_SIZE * head_size * dtype.itemsize
            bases = plane * plane_bytes, (plane + 1) * plane_bytes
            self.layers.append(LayerCache(group, *bases, BLOCK_SIZE * head_size, heads, head_size, dtype))

    def block_table(self, group: Hashable, row: int, start: int, stop: int) -> Sequence[int]:
        assert isinstance(group, int)
        indices = block_range(start, stop)
        blocks = [block.operand for block in self.tables[row][group][indices.start : indices.stop] if block]
        shape = self._shapes[group]
        addresses = [block.address for block in blocks if block and block.shape == shape and block.dtype is self._dtype]
        require(len(addresses) == len(indices), "a block for each position")
        return addresses


class RowView:
    def __init__(self, buffers: Sequence[tuple[Tensor, Tensor, int]]) -> None:
        """Each layer has keys and values [rows, heads, capacity, head size], and the position at their index 0."""
        self.histories: Mapping[int, History] = {}
        self.layers = []
        self._buffers = buffers
        for keys, values, offset in buffers:
            require(keys.dim() == 4, "keys of four dimensions")
            _, heads, capacity, head_size = keys.shape
            bases = Operand(keys).address, Operand(values).expect(keys.dtype, *keys.shape).address
            group = keys.shape, keys.dtype.itemsize, offset
            self.layers.append(LayerCache(group, *bases, capacity * head_size, heads, head_size, keys.dtype))

    def block_table(self, group: Hashable, row: int, start: int, stop: int) -> Sequence[int]:
        assert isinstance(group, tuple)
        (rows, heads, capacity, head_size), itemsize, offset = group
        require(0 <= row < rows and offset <= start and stop <= offset + capacity, "positions inside the cache")
        first = row * heads * capacity - offset
        return [(first + index * BLOCK_SIZE) * head_size * itemsize for index in block_range(start, stop)]


def block_range(start: int, stop: int) -> range:
    """Return the indices of the blocks that hold the positions from `start` to `stop`."""
    return range(start // BLOCK_SIZE, -(-stop // BLOCK_SIZE))


def window_start(position: int, window: int | None) -> int:
    """Return the first position that the token at `position` attends to."""
    return 0 if window is None else max(0, position - window + 1)
