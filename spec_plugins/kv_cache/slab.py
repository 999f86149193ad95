"""Keys and values of all layers, preallocated at fixed addresses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.utils.transfers import to_device

_MAX_STACK_BYTES = 1 << 30  # a larger block is hard to find, and MPS mishandles one of 4 GB


class BufferShape(NamedTuple):
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class SlabShape(NamedTuple):
    rows: int
    capacity: int
    layers: tuple[tuple[BufferShape, ...], ...]  # each one's keys and values


class KVSlab:
    """Buffers of one shape are slices of one stack, so a single operator moves or clears a position in many layers."""

    def __init__(self, shape: SlabShape) -> None:
        self.shape = shape
        self._stacks: list[Tensor] = []  # [buffers, rows, heads, capacity, head_size]
        counts = Counter(kind for layer in shape.layers for kind in layer)
        with torch.inference_mode(False):  # a later call may run outside it
            buffers = {kind: self._allocate(kind, count) for kind, count in counts.items()}
            self.layers = [tuple(next(buffers[kind]) for kind in layer) for layer in shape.layers]

    def first_rows(self, count: int) -> list[tuple[Tensor, ...]]:
        """Return each layer's buffers, cut to `count` rows."""
        if count == self.shape.rows:
            return self.layers
        return [tuple(buffer[:count] for buffer in layer) for layer in self.layers]

    def clear(self) -> None:
        """Zero all of it: a mask would not hide a leftover NaN."""
        for stack in self._stacks:
            stack.zero_()

    def copy_row(self, source: int, target: int) -> None:
        for stack in self._stacks:
            stack[:, target] = stack[:, source]

    def move(self, moves: Tensor) -> None:
        """`moves` [3, count] holds rows, positions in them, and the positions to copy those to."""
        indices = {device: to_device(moves, device) for device in {stack.device for stack in self._stacks}}
        for stack in self._stacks:
            (rows, sources, targets) = indices[stack.device]
            by_position = stack.permute(1, 3, 0, 2, 4)
            by_position[rows, targets] = by_position[rows, sources]

    def _allocate(self, shape: BufferShape, count: int) -> Iterator[Tensor]:
        size: Sequence[int] = self.shape.rows, shape.heads, self.shape.capacity, shape.head_size
        per_stack = max(1, _MAX_STACK_BYTES // max(1, torch.Size(size).numel() * shape.dtype.itemsize))
        for start in range(0, count, per_stack):
            stack = torch.zeros((min(per_stack, count - start), *size), dtype=shape.dtype, device=shape.device)
            self._stacks.append(stack)
            yield from (stack[index] for index in range(len(stack)))
