"""A head's KV cache: in its native runner, each row apart on the host, or one rectangle of fixed shape on a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins import HeadRunner, Workspace

Shapes = Sequence[tuple[int, int, torch.dtype]]  # heads, head size and dtype of each layer's keys, and then its values


class HeadCache:
    """The buffers of the rows of one pass. Layer i has its keys at index 2 * i, and its values at the next."""

    def __init__(self, groups: Sequence[Sequence[Tensor]]) -> None:
        """A group is consecutive rows that share buffers [rows, heads, the group's capacity, head size]."""
        self._groups = groups
        self._sizes = [len(buffers[0]) for buffers in groups]
        self.capacity = max(buffers[0].shape[2] for buffers in groups)

    def row(self, index: int) -> "HeadCache":
        rows = [(buffers, row) for buffers in self._groups for row in range(len(buffers[0]))]
        buffers, row = rows[index]
        return HeadCache([[buffer[row, None] for buffer in buffers]])

    def clear(self) -> None:
        for buffers in self._groups:
            for buffer in buffers:
                buffer.zero_()

    def slots(self, starts: Tensor, width: int) -> Tensor:
        """Return [rows, width]. Padding that would lie past the capacity gets the last slot, which nothing reads."""
        return (starts[:, None] + torch.arange(width, device=starts.device)).clamp_max(self.capacity - 1)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Put `keys` and `values` [rows, heads, width, head size] at `slots` [rows, width]."""
        for index, new in enumerate((keys, values), 2 * layer):
            for buffers, where, part in zip(self._groups, self._split(slots), self._split(new), strict=True):
                buffers[index].scatter_(2, where[:, None, :, None].expand_as(part), part.to(buffers[index]))

    def read(self, layer: int, start: int = 0) -> tuple[Tensor, Tensor]:
        """Return the keys and values as [rows, heads, slots from `start`, head size], for transformers' attention."""
        return self._rectangle(2 * layer, start), self._rectangle(2 * layer + 1, start)

    def attend(self, layer: int, queries: Tensor, visible: Tensor) -> Tensor:
        """`queries` are [rows, heads, count, head size], and the bools `visible` [rows, 1, count, capacity]."""
        outputs = []
        for buffers, part, mask in zip(self._groups, self._split(queries), self._split(visible), strict=True):
            keys, values = buffers[2 * layer : 2 * layer + 2]
            outputs.append(F.scaled_dot_product_attention(part, keys, values, mask[..., : keys.shape[2]]))
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split(self._sizes) if self._sizes[1:] else [tensor]

    def _rectangle(self, index: int, start: int) -> Tensor:
        parts = [buffers[index][:, :, start:] for buffers in self._groups]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([F.pad(part, (0, 0, 0, self.capacity - start - part.shape[2])) for part in parts])


class NativeCache(HeadCache):
    """The rows of one pass of a head whose layers run natively. The runner holds their keys and values."""

    def __init__(self, runner: HeadRunner, rows: Sequence[int], capacity: int) -> None:
        self.capacity = capacity
        self._runner = runner
        self._rows = rows

    def row(self, index: int) -> HeadCache:
        return NativeCache(self._runner, [self._rows[index]], self.capacity)

    def clear(self) -> None:
        for row in self._rows:
            self._runner.free(row)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self._runner.write(layer, self._rows, slots[:, 0].tolist(), keys, values)

    def run(
        self, slots: Tensor, inputs: Tensor, positions: Tensor, masks: Sequence[Tensor] = (), only_caches: bool = False
    ) -> Tensor:
        return self._runner.run(self._rows, slots[:, 0].tolist(), inputs, positions, masks, only_caches)


class Layout(Protocol):
    def reserve(self, slots: Mapping[int, range], asked: Sequence[int]) -> tuple[HeadCache, Sequence[int]]:
        """Make room for the `slots` that each row may write. Return the cache for the `asked` rows, and its rows."""

    def width(self, count: int, limit: int) -> int:
        """Return the width of a pass whose longest row has `count` tokens to read, and may read `limit`."""

    def free(self, row: int) -> None: ...


class NativeRows:
    """Implements `Layout`."""

    def __init__(self, runner: HeadRunner) -> None:
        self._runner = runner

    def reserve(self, slots: Mapping[int, range], asked: Sequence[int]) -> tuple[HeadCache, Sequence[int]]:
        return NativeCache(self._runner, asked, max(slots[row].stop for row in asked)), asked

    def width(self, count: int, limit: int) -> int:
        return min(count, limit)

    def free(self, row: int) -> None:
        self._runner.free(row)


class SeparateRows:
    """Implements `Layout`. Each row's buffers have its own length, and no idle row is run."""

    def __init__(self, new_workspace: Callable[[], Workspace]) -> None:
        self._new_workspace = new_workspace
        self._workspaces: dict[int, Workspace] = {}

    def reserve(self, slots: Mapping[int, range], asked: Sequence[int]) -> tuple[HeadCache, Sequence[int]]:
        groups = []
        for row in asked:
            if row not in self._workspaces:
                self._workspaces[row] = self._new_workspace()
            buffers = self._workspaces[row].reserve(1, slots[row].stop)
            groups.append([buffer[:, :, : slots[row].stop] for buffer in buffers])
            for buffer in groups[-1]:  # a mask would not hide a NaN that the last draft has left
                buffer[:, :, slots[row].start :] = 0
        return HeadCache(groups), asked

    def width(self, count: int, limit: int) -> int:
        return min(count, limit)

    def free(self, row: int) -> None:
        self._workspaces.pop(row, None)


class SharedRows:
    """Implements `Layout`. Passes have a few fixed shapes, so that graphs can replay them. Idle rows are padding."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def reserve(self, slots: Mapping[int, range], asked: Sequence[int]) -> tuple[HeadCache, Sequence[int]]:
        buffers = self._workspace.reserve(1 + max(slots), max(span.stop for span in slots.values()))
        return HeadCache([buffers]), range(len(buffers[0]))

    def width(self, count: int, limit: int) -> int:
        return limit

    def free(self, row: int) -> None:
        """The row stays in the rectangle, for the next request."""
