"""The runner that pads each block to one of a few widths, on a preallocated workspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from spec_plugins.config import EngineConfig
from spec_plugins.hf import compat, fingerprints
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.routing import routed
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput, ModelRunner
from spec_plugins.runner.static import graphs
from spec_plugins.runner.static.forward import static_forward
from spec_plugins.runner.static.workspaces import WIDTHS, Shape, Workspace, WorkspacePool, capacity_for
from spec_plugins.stats import Speculation, note_path
from spec_plugins.utils.transfers import can_overlap, pad_tokens


@dataclass(frozen=True)
class StaticContext:
    """What the static runners of one call share."""

    engine: EngineConfig
    pool: WorkspacePool
    stats: Speculation
    _examined: dict[ModelTraits, tuple[str | None, Any]] = field(default_factory=dict)

    def examine(self, traits: ModelTraits) -> tuple[str | None, Any]:
        """Return why the model is not to be captured, or else all that its graphs depend on."""
        if traits not in self._examined:
            model, engine = traits.model, self.engine
            reason = graphs.unsupported_reason(traits) if engine.graphs else "engine.graphs is off"
            settings = engine.compile, compat.attention_backend(model), torch.get_float32_matmul_precision()
            self._examined[traits] = reason, None if reason else (settings, fingerprints.layout(model))
        return self._examined[traits]


class StaticRunner:
    """Moves the cache into a workspace. A prompt, and any block wider than the widest draft, goes to `inner`."""

    def __init__(
        self, inner: ModelRunner, traits: ModelTraits, context: StaticContext, part: str, lent: Workspace | None = None
    ) -> None:
        """`part` is "target" or "draft". A fork runs on the workspace `lent` by its parent, and takes no other."""
        assert isinstance(inner.state.cache, RaggedKVCache)
        self.state, self.part = inner.state, part
        self._inner, self._cache, self._traits, self._context = inner, inner.state.cache, traits, context
        self._workspace, self._is_fork = lent, lent is not None
        self._routed = routed(traits, context.engine.kernels)
        self._options = traits.without_losses(inner.state.model_kwargs)

    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        width = next((each for each in WIDTHS if each >= batch.query_len), 0)
        if not width or (workspace := self._workspace_for(width)) is None:
            return self._inner.forward(batch)
        slots, device = list(self._cache.lengths), self._traits.input_device
        blocks = [batch.tokens.get(slot, ()) for slot in slots]
        counts = list(map(len, blocks))
        row_table = [list(self._cache.lengths.values()), counts, self.state.positions.row_offsets]
        workspace.ids[width].copy_(pad_tokens(blocks, width, 0, device))
        workspace.row_table.copy_(torch.tensor(row_table, device="cpu"), non_blocking=can_overlap(device))
        if batch.parents:
            ancestors = torch.tensor([batch.ancestors(slot, width) for slot in slots], device="cpu")
            workspace.ancestors[width].copy_(ancestors, non_blocking=can_overlap(device))
        else:
            workspace.ancestors[width].fill_(True).tril_()
        with self._routed():
            logits, *states = self._pass(workspace, width, tuple(batch.layers))()
        self._cache.advance(counts)
        return ForwardOutput.from_padded(batch, slots, logits, states)

    def fork(self, traits: ModelTraits) -> ModelRunner:
        workspace = self._workspace_for(1)  # first, since it may move the cache
        inner = self._inner.fork(traits)
        return inner if workspace is None else StaticRunner(inner, traits, self._context, "draft", workspace)

    def close(self) -> None:
        if self._workspace is not None and not self._is_fork:
            workspace, self._workspace = self._workspace, None
            self._cache.drop_buffers()
            self._context.pool.give_back(self._traits.model, workspace)
        self._inner.close()

    def _workspace_for(self, width: int) -> Workspace | None:
        """Return a workspace that holds the cache and a block of `width`. A new one leaves space for any fork's."""
        end, old, model = self._cache.max_length, self._workspace, self._traits.model
        if old is not None and self._cache.lies_in(old.kv_buffers):
            free = old.shape.capacity - end
            if free >= width if self._is_fork else free > WIDTHS[-1]:
                return old
        if self._is_fork or not end:
            return None
        batch_size, device = len(self._cache.lengths), self._traits.input_device
        self._workspace = self._context.pool.take(
            model, Shape(batch_size, capacity_for(end), self._cache.layer_shapes(), device)
        )
        self._workspace.clear(self.state.positions.mask)
        self._cache.move_to(self._workspace.kv_buffers)
        if old is not None:
            self._context.pool.give_back(model, old)
        return self._workspace

    def _pass(self, workspace: Workspace, width: int, layers: Sequence[int]) -> graphs.Pass:
        """Return the pass on the workspace's buffers: compiled, captured, both or neither."""
        model, compiles = self._traits.model, self._context.engine.compile
        buffers = workspace.kv_buffers, workspace.visible, workspace.row_table
        arguments = (model, self._options, self._traits.mask_windows, layers, *buffers)
        uncompiled = partial(static_forward, *arguments, workspace.ids[width], workspace.ancestors[width])
        run: graphs.Pass = partial(_compiled(), *uncompiled.args) if compiles else uncompiled
        reason, layout = self._context.examine(self._traits)
        if reason is None:
            captures = workspace.captures(model, layout)
            run, reason = captures.get((width, layers), run, uncompiled), captures.failure
        note_path(self._context.stats, self.part, "compiled " * compiles + ("static" if reason else "graph"), reason)
        return run


@cache
def _compiled() -> Callable[..., Any]:
    """One function serves every model and shape, so it may need more variants than PyTorch allows by default."""
    compiled = torch.compile(static_forward)
    return torch._dynamo.config.patch(recompile_limit=128)(lambda *arguments: compiled(*arguments))
