"""The workspace of a drafter that runs its own network, as a trained head does."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from spec_plugins.errors import ForwardError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.slab import BufferShape, SlabShape
from spec_plugins.runner.static import buckets
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.workspaces import Workspace
from spec_plugins.utils.transfers import to_device

_SHRINK_FACTOR = 4  # a workspace with so many times the capacity that its rows need is given up


class DrafterWorkspace:
    """Implements the public `Workspace`. It moves to new buffers as its rows grow, or once a long row has left."""

    def __init__(
        self, traits: ModelTraits, shapes: Sequence[tuple[int, int, torch.dtype]], context: StaticContext
    ) -> None:
        self._traits = traits
        self._context = context
        self._layers = (tuple(BufferShape(*shape, traits.input_device) for shape in shapes),)
        self._current: Workspace | None = None

    def reserve(self, rows: int, length: int) -> list[Tensor]:
        held = SlabShape(0, 0, self._layers) if self._current is None else self._current.shape
        capacity = buckets.capacity_for(max(1, length))
        if held.capacity < _SHRINK_FACTOR * capacity:
            capacity = max(capacity, held.capacity)
        shape = SlabShape(buckets.rows_for(max(1, rows, held.rows)), capacity, self._layers)
        if shape != held:
            try:
                self._move_to(shape)
            except torch.OutOfMemoryError:
                if shape.rows > held.rows or shape.capacity > held.capacity:  # the call goes on without this drafter
                    raise ForwardError("Its workspace does not fit in memory.") from None
        assert self._current is not None
        return list(self._current.layers[0])

    def run(self, key: Hashable, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        if key is None or self._current is None:
            return function(*(to_device(tensor, self._traits.input_device) for tensor in inputs))
        return self._context.run(self._traits, "draft", self._current, key, function, inputs)

    def close(self) -> None:
        workspace = self._current
        if workspace is not None:
            self._current = None
            self._context.pool.give_back(self._traits.model, workspace, self._traits.input_device)

    def _move_to(self, shape: SlabShape) -> None:
        new = self._context.pool.take(self._traits.model, shape, self._traits.input_device)
        old = self._current
        if old is not None:
            kept = min(old.shape.capacity, shape.capacity)
            for buffer, before in zip(new.layers[0], old.layers[0], strict=True):
                buffer[: old.shape.rows, :, :kept] = before[:, :, :kept]
        self.close()
        self._current = new
