"""The runner's static-shape path."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from spec_plugins import compat, traits, versions
from spec_plugins.config import Engine
from spec_plugins.running import graphs, static_pass
from spec_plugins.running.columns import ColumnCache
from spec_plugins.running.runner import Runner, check_logits
from spec_plugins.running.workspaces import WIDTHS, Captures, Pool, Shape, Workspace, capacity_for
from spec_plugins.stats import Speculation, note_path
from spec_plugins.transfers import can_overlap, upload


class StaticRunner(Runner):
    """Moves its cache into a workspace, and pads each block to one of a few widths. A prompt still runs eagerly."""

    cache: ColumnCache

    def __init__(self, *arguments: Any, engine: Engine, pool: Pool, stats: Speculation, part: str) -> None:
        super().__init__(*arguments)
        self._engine, self._pool, self._stats, self._part = engine, pool, stats, part
        self._workspace: Workspace | None = None
        self._is_fork = False  # a fork only uses the workspace of the runner that it came from
        self._offsets = self._positions.offsets(len(self.cache.lengths))
        self._examined = cache(partial(_examine, engine))  # forks share it

    def extend(self, blocks: Sequence[Sequence[int]], keep: int) -> list[Tensor]:
        counts = [len(block) for block in blocks]
        if not self.prepare(max(counts)):
            return super().extend(blocks, keep)
        logits = self.read(
            upload([[*block, *[0] * (max(counts) - len(block))] for block in blocks], self._device), counts
        )
        return [logits[row, max(0, count - keep) : count] for row, count in enumerate(counts)]

    def prepare(self, width: int) -> bool:
        end, old = max(self.cache.lengths), self._workspace
        if not end or width > WIDTHS[-1]:
            return False
        if old is not None and self.cache.lies_in(old.rooms):
            room = old.shape.capacity - end
            if room >= _bucket(width) if self._is_fork else room > WIDTHS[-1]:
                return True
        if self._is_fork:
            return False
        shape = Shape(len(self.cache.lengths), capacity_for(end), self.cache.layer_shapes(), self._device)
        self._workspace = self._pool.take(self._model, shape)
        self._workspace.clear(self._positions.mask)
        self.cache.move_to(self._workspace.rooms)
        if old is not None:
            self._pool.give_back(self._model, old)
        return True

    def read(self, ids: Tensor, counts: Sequence[int]) -> Tensor:
        """After `prepare`: the logits [rows, width, vocab] for `ids`, of which each row's count are not filler."""
        assert self._workspace is not None
        workspace, lengths, width = self._workspace, self.cache.lengths, ids.shape[1]
        padded = workspace.ids[_bucket(width)]
        padded[:, :width], padded[:, width:] = ids, 0
        places = torch.tensor([lengths, counts, self._offsets], device="cpu")
        workspace.places.copy_(places, non_blocking=can_overlap(self._device))
        with self._routed():
            logits = check_logits(self._model, self._pass(workspace, padded)(), padded, padded.shape[1])
        self.cache.lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        return logits[:, :width]

    def fork(self, model: Any) -> "StaticRunner":
        self.prepare(1)
        forked = super().fork(model)
        assert isinstance(forked, StaticRunner)
        forked._is_fork, forked._part = True, "draft"
        return forked

    def close(self) -> None:
        if self._workspace is not None:
            workspace, self._workspace = self._workspace, None
            self.cache.void()
            self._pool.give_back(self._model, workspace)

    def _pass(self, workspace: Workspace, ids: Tensor) -> graphs.Pass:
        engine, width = self._engine, ids.shape[1]
        options = traits.without_losses(self._model, self._inputs)
        arguments = (self._model, options, self._reach, workspace.rooms, workspace.visible, ids, workspace.places)
        run: graphs.Pass = partial(_compiled() if engine.compile else static_pass.forward, *arguments)
        cause, layout = self._examined(self._model)
        if cause is None:
            captures = workspace.captures(self._model, layout)
            if width not in captures.passes and captures.obstacle is None:
                captures.obstacle = _capture(captures, width, run, partial(static_pass.forward, *arguments))
            cause, run = captures.obstacle, run if captures.obstacle else captures.passes[width]
        path = "compiled " * engine.compile + ("static" if cause else "graph")
        note_path(self._stats, self._part, path, cause)
        return run


def _capture(captures: Captures, width: int, run: graphs.Pass, uncompiled: graphs.Pass) -> str | None:
    """Add the graph for `width`, or say why there is none."""
    uncompiled()  # a first pass may set things up that later ones do not
    if operator := graphs.needs_the_host(uncompiled):
        return f"its pass needs the host, in {operator}"
    try:
        captures.passes[width] = captures.recorder.capture(run)
    except RuntimeError as error:
        return f"the capture failed: {str(error).strip().splitlines()[0]}"
    return None


def _examine(engine: Engine, model: Any) -> tuple[str | None, Any]:
    """Why `model` is not to be captured, or else all that its graphs depend on."""
    if cause := graphs.obstacle(model) if engine.graphs else "engine.graphs is off":
        return cause, None
    settings = engine.compile, compat.attention_backend(model), torch.get_float32_matmul_precision()
    return None, (settings, versions.layout(model))


def _bucket(width: int) -> int:
    return next(bucket for bucket in WIDTHS if bucket >= width)


@cache
def _compiled() -> Callable[..., Tensor]:
    """One function serves every model and shape, so it may need more variants than PyTorch allows by default."""
    compiled = torch.compile(static_pass.forward)
    return torch._dynamo.config.patch(recompile_limit=128)(lambda *arguments: compiled(*arguments))
