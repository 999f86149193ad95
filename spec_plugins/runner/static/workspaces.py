"""The buffers of static passes, with the graphs captured on them. They outlive a call, and serve one at a time."""

import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.runner.static import graphs

WIDTHS = (1, 2, 3, 5, 9, 17, 33, 65, MAX_DRAFT_TOKENS + 1)  # a draft of 2^n tokens fills one with no padding
MIN_CAPACITY = 512
MAX_IDLE = 4  # workspaces kept for each model


def capacity_for(length: int) -> int:
    """Return a power of two that holds `length` positions and the longest draft."""
    return max(MIN_CAPACITY, 1 << (length + WIDTHS[-1]).bit_length())


class Shape(NamedTuple):
    rows: int
    capacity: int
    layers: tuple[tuple[tuple[int, int, torch.dtype], ...], ...]  # heads, size and dtype of each one's keys and values
    device: torch.device


class Workspace:
    """The tensors that `static_forward` reads and writes, at fixed addresses."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        rows, capacity, layers, device = shape
        with torch.inference_mode(False):  # a later call may run outside it
            self.kv_buffers = [
                tuple(
                    torch.empty((rows, heads, capacity, size), dtype=dtype, device=device)
                    for heads, size, dtype in pair
                )
                for pair in layers
            ]
            self.visible = torch.empty((rows, capacity), dtype=torch.bool, device=device)
            self.row_table = torch.empty((3, rows), dtype=torch.long, device=device)
            self.ids = {width: torch.empty((rows, width), dtype=torch.long, device=device) for width in WIDTHS}
            self.ancestors = {
                width: torch.empty((rows, width, width), dtype=torch.bool, device=device) for width in WIDTHS
            }
        self._captures: WeakKeyDictionary[Any, graphs.Captures] = WeakKeyDictionary()  # a copy of the model has its own

    def clear(self, mask: Tensor | None) -> None:
        """Reset the buffers for a batch with this `mask` over its prompt. A mask would not hide a leftover NaN."""
        for pair in self.kv_buffers:
            for buffer in pair:
                buffer.zero_()
        self.visible.fill_(True)
        if mask is not None:
            self.visible[:, : mask.shape[1]] = mask != 0

    def captures(self, model: Any, layout: Any) -> graphs.Captures:
        if model not in self._captures or self._captures[model].layout != layout:
            self._captures[model] = graphs.Captures(layout, self.shape.device)
        return self._captures[model]


class WorkspacePool:
    """The workspaces that no call is using."""

    def __init__(self) -> None:
        self._idle: WeakKeyDictionary[Any, list[Workspace]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self, model: Any, shape: Shape) -> Workspace:
        with self._lock:
            idle = self._idle.get(model, [])
            for index in reversed(range(len(idle))):
                if idle[index].shape == shape:
                    return idle.pop(index)
        return Workspace(shape)

    def give_back(self, model: Any, workspace: Workspace) -> None:
        if workspace.shape.device.type != "cpu":  # the next call may run on another stream
            torch.accelerator.current_stream(workspace.shape.device).synchronize()
        with self._lock:
            self._idle[model] = [*self._idle.get(model, []), workspace][-MAX_IDLE:]
