"""The buffers of static passes, with the graphs captured on them. Each serves one call at a time."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from spec_plugins.kv_cache.slab import KVSlab, SlabShape
from spec_plugins.runner.static.graphs import Captures

MAX_IDLE = 4  # workspaces kept for each model


class Workspace(KVSlab):
    def __init__(self, shape: SlabShape) -> None:
        try:
            super().__init__(shape)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # MPS has no error class for that
                raise
            raise torch.OutOfMemoryError(*error.args) from None
        self.captures: WeakKeyDictionary[Any, Captures] = WeakKeyDictionary()  # a copy of the model has its own
        self.stream: Any = None  # the stream on which its last call queued its passes


@dataclass
class History:
    """What a model's earlier calls have left."""

    idle: list[Workspace] = field(default_factory=list)
    warm: set[Hashable] = field(default_factory=set)  # the shapes in which the model has run at every width
    failures: dict[Hashable, str] = field(default_factory=dict)  # why the model cannot be captured, by its layout


class WorkspacePool:
    """Keeps a workspace between calls only for its graphs. Without any, its memory goes back to PyTorch."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def history(self, model: Any) -> History:
        with self._lock:
            return self._histories.setdefault(model, History())

    def take(self, model: Any, shape: SlabShape, device: torch.device) -> Workspace:
        """Return a workspace that holds zeros. If memory is short, the model's idle workspaces are freed first."""
        with self._lock:
            idle = self.history(model).idle
            reused = next((workspace for workspace in reversed(idle) if workspace.shape == shape), None)
            if reused:
                idle.remove(reused)
        if reused:
            if reused.stream is not None:
                torch.accelerator.current_stream(device).wait_stream(reused.stream)
            reused.clear()
            return reused
        try:
            return Workspace(shape)
        except torch.OutOfMemoryError:
            if not self.drop_idle(model):
                raise
        return Workspace(shape)

    def give_back(self, model: Any, workspace: Workspace, device: torch.device) -> None:
        if not workspace.captures:
            return
        workspace.stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        with self._lock:
            history = self.history(model)
            history.idle = [*history.idle, workspace][-MAX_IDLE:]

    def drop_idle(self, model: Any) -> bool:
        """Free the model's idle workspaces, and return whether there were any."""
        with self._lock:
            history = self.history(model)
            dropped = history.idle
            history.idle = []
        return bool(dropped)
