"""The runner that pads each block to one of a few widths, on a preallocated workspace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.kv_cache.slab import SlabShape
from spec_plugins.runner.costs import max_query_len
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, RowRunner
from spec_plugins.runner.positions import Positions
from spec_plugins.runner.static import buckets
from spec_plugins.runner.static.buckets import WIDTHS
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.forward import static_forward
from spec_plugins.runner.static.prompt_attention import BucketedAttention
from spec_plugins.runner.static.workspaces import Workspace
from spec_plugins.stats import note_path
from spec_plugins.utils.transfers import pad_tokens

_MAX_CAPACITY_WITH_WINDOWS = 4096  # unless static shapes are asked for


class StaticRunner:
    """Moves the cache into a workspace. A prompt, and any block wider than the widest draft, goes to `inner`."""

    def __init__(
        self,
        inner: RowRunner,
        traits: ModelTraits,
        context: StaticContext,
        part: str,
        pads_rows: bool = True,
        lent: Workspace | None = None,
    ) -> None:
        """`part` is "target" or "draft". If it `pads_rows`, batches of similar sizes share their shapes.

        A fork runs on the workspace `lent` by its parent, and takes no other.
        """
        assert isinstance(inner.state.cache, RaggedKVCache)
        self.state = inner.state
        self.part = part
        self._inner = inner
        self.cache = inner.state.cache
        self._traits = traits
        self._context = context
        self._workspace = lent
        self._is_fork = lent is not None
        self._pads_rows = pads_rows
        self._routed = routed(traits, context.engine.kernels)
        self._options = traits.without_losses(inner.state.model_kwargs)
        self._visible: tuple[Positions, Tensor] | None = None  # the mask [rows, capacity], and what it was made from
        self._is_out_of_memory = False

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        width = buckets.width_for(batch.query_len)
        widest = WIDTHS[-1] if self.part == "target" else self._foreseen_widths()[-1]
        if width > widest or (workspace := self._workspace_for(width)) is None:
            with prompt_attention(self._traits) if width > widest or not self.cache.max_length else nullcontext():
                return self._inner.forward(batch)
        self._warm_up(workspace, batch.layers)
        slots = list(self.cache.lengths)
        logits, *states = self._run(workspace, batch, width)
        self.cache.advance([len(batch.tokens.get(slot, ())) for slot in slots])
        return ForwardOutput.from_padded(batch, slots, logits, states)

    def fork(self, traits: ModelTraits) -> RowRunner:
        workspace = self._workspace_for(1)  # first, since it may move the cache
        inner = self._inner.fork(traits)
        if workspace is None:
            return inner
        return StaticRunner(inner, traits, self._context, "draft", self._pads_rows, workspace)

    def close(self) -> None:
        if self._workspace is not None and not self._is_fork:
            self.cache.drop_buffers()
            self._give_back()
        self._inner.close()

    @property
    def _rows(self) -> int:
        return buckets.rows_for(len(self.cache.lengths)) if self._pads_rows else len(self.cache.lengths)

    def _foreseen_widths(self) -> Sequence[int]:
        """Return the widths that this call's drafts can need."""
        if (draft_len := self._context.max_draft_len) is None:
            return WIDTHS
        if self._context.is_adaptive:
            draft_len = min(draft_len, max_query_len(len(self.cache.lengths), self._traits.config.vocab_size) - 1)
        return WIDTHS[: WIDTHS.index(buckets.width_for(1 + draft_len)) + 1]

    def _warm_up(self, workspace: Workspace, layers: Sequence[int]) -> None:
        """Run each width once in a new shape, so that a later call meets none that has to be planned or captured.

        These passes read only padding. A hook would see them, dropout would move the generator, and the ranks of a
        sharded model might not all make them.
        """
        traits = self._traits
        rows = self._rows
        widths = self._foreseen_widths()
        if self._context.max_draft_len is None or self._is_fork or traits.input_device.type == "cpu":
            return
        warm = self._context.pool.history(traits.model).warm
        shape = (rows, workspace.shape.capacity, len(widths))
        if (key := (*shape, tuple(layers), self._context.engine.graphs)) not in warm:
            warm.add(key)
            is_safe = not (traits.is_sharded or traits.has_forward_hooks or traits.model.training)
            for width in reversed(widths) if is_safe else ():
                self._run(workspace, ForwardBatch({}, layers=layers), width)

    def _run(self, workspace: Workspace, batch: ForwardBatch, width: int) -> tuple[Tensor, ...]:
        traits = self._traits
        positions = self.state.positions
        layers = tuple(batch.layers)
        padding = [0] * (self._rows - len(self.cache.lengths))
        slots = [*self.cache.lengths, *[None] * len(padding)]
        blocks = [() if slot is None else batch.tokens.get(slot, ()) for slot in slots]
        row_table = [[*self.cache.lengths.values(), *padding], list(map(len, blocks)), positions.row_offsets + padding]
        inputs = (
            self._visible_keys(len(slots), workspace.shape.capacity),
            torch.tensor(row_table, device="cpu"),
            pad_tokens(blocks, width, 0, traits.input_device),
            batch.ancestor_table(slots, width),
        )
        arguments = traits.model, self._options, traits.mask_windows, layers, workspace.first_rows(len(slots))
        compiled = partial(_compiled(), *arguments) if self._context.engine.compile else None
        with self._routed():
            function = partial(static_forward, *arguments)
            return self._context.run(traits, self.part, workspace, layers, function, inputs, compiled)

    def _visible_keys(self, rows: int, capacity: int) -> Tensor:
        """Return bools [rows, capacity] that hide each prompt's padding."""
        positions = self.state.positions
        if self._visible is None or self._visible[0] is not positions or self._visible[1].shape != (rows, capacity):
            visible = torch.ones((rows, capacity), dtype=torch.bool, device=self._traits.input_device)
            if (mask := positions.mask) is not None:  # that of a row which has left may have been the longest
                visible[: len(mask), : mask.shape[1]] = mask[:, :capacity] != 0
            self._visible = positions, visible
        return self._visible[1]

    def _workspace_for(self, width: int) -> Workspace | None:
        """Return a workspace that holds the cache and a block of `width`. A new one leaves space for any fork's."""
        end = self.cache.max_length
        old = self._workspace
        if old is not None and self.cache.lies_in(old) and old.shape.rows >= self._rows:
            free = old.shape.capacity - end
            if free >= width if self._is_fork else free > WIDTHS[-1]:
                return old
        if self._is_fork or not end:
            return None
        if old is not None and not self.cache.lies_in(old):
            del old
            self._give_back()
        shape = SlabShape(self._rows, buckets.capacity_for(end + WIDTHS[-1] + 1), self.cache.layer_shapes())
        if (new := self._take(shape)) is None:
            return None
        self.cache.move_to(new)
        self._give_back()
        self._workspace = new
        return new

    def _take(self, shape: SlabShape) -> Workspace | None:
        """Return a new workspace, or note why the pass runs eagerly."""
        traits = self._traits
        reason = "its workspace does not fit in memory"
        window = traits.shortest_window if self.part == "target" and not self._context.engine.is_static else None
        if window and shape.capacity > max(_MAX_CAPACITY_WITH_WINDOWS, 2 * window):
            reason = "in a workspace, its sliding windows would hold far more than they need"
        elif not self._is_out_of_memory:
            try:
                return self._context.pool.take(traits.model, shape, traits.input_device)
            except torch.OutOfMemoryError:
                if traits.is_sharded:  # the other ranks would go on with other shapes
                    raise
                self._is_out_of_memory = True
        note_path(self._context.stats, self.part, "eager", reason)
        return None

    def _give_back(self) -> None:
        if (workspace := self._workspace) is not None:
            self._workspace = None
            self._context.pool.give_back(self._traits.model, workspace, self._traits.input_device)


def prompt_attention(traits: ModelTraits) -> AbstractContextManager[Any]:
    """Return the context of a pass that is too wide for a static shape. A CPU's attention takes any length alike."""
    return nullcontext() if traits.input_device.type == "cpu" else BucketedAttention()


@cache
def _compiled() -> Callable[..., Any]:
    """One function serves every model and shape, so it may need more variants than PyTorch allows by default."""
    compiled = torch.compile(static_forward)
    return torch._dynamo.config.patch(recompile_limit=128)(lambda *arguments: compiled(*arguments))
