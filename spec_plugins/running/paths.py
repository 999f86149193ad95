"""The choice among the runner's paths: static, fused and eager."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from spec_plugins.config import Engine
from spec_plugins.kernels.decoder import Decoder
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.running import fused, static_pass
from spec_plugins.running.caches import WorkingCache
from spec_plugins.running.positions import Positions
from spec_plugins.running.runner import Runner
from spec_plugins.running.static import StaticRunner
from spec_plugins.running.workspaces import Pool
from spec_plugins.stats import Speculation, note_path


class Runners:
    """Makes the runners of one call, each on the fastest path that the engine allows and its model can take."""

    def __init__(self, engine: Engine, pool: Callable[[], Pool], stats: Speculation) -> None:
        self.engine, self._pool, self._stats = engine, pool, stats
        self._open: list[Runner] = []
        self._steps: dict[Any, Decoder | None] = {}  # by draft model

    def make(
        self,
        part: str,
        model: Any,
        cache: WorkingCache,
        inputs: dict[str, Any],
        positions: Positions,
        not_static: str | None = None,
    ) -> Runner:
        """`part` is "target" or "draft". `not_static` is a reason that the caller has to stay eager."""
        if part == "draft" and (step := self._step(model)):
            return self._fused(step, model, cache, inputs, positions)
        arguments = (model, self.engine.kernels, cache, inputs, positions, part == "target")
        cause = (static_pass.obstacle(model, inputs) or not_static) if self.engine.is_static else "engine.static is off"
        if cause:
            note_path(self._stats, part, "eager", cause)
            return Runner(*arguments)
        self._open.append(StaticRunner(*arguments, engine=self.engine, pool=self._pool(), stats=self._stats, part=part))
        return self._open[-1]

    def fork(self, runner: Runner, model: Any) -> Runner:
        """For `model`, a copy of the target, from all that the target's `runner` has read."""
        return self._fused(step, model, *runner.fork_parts()) if (step := self._step(model)) else runner.fork(model)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()

    def _step(self, model: Any) -> Decoder | None:
        if model not in self._steps:
            self._steps[model] = None
            with suppress(LayoutError):
                self._steps[model] = Decoder(model) if fused.takes(model, self.engine) else None
        return self._steps[model]

    def _fused(
        self, step: Decoder, model: Any, cache: WorkingCache, inputs: dict[str, Any], positions: Positions
    ) -> Runner:
        def fall_back(cause: str) -> None:
            self._steps[model] = None
            note_path(self._stats, "draft", "eager", cause)

        note_path(self._stats, "draft", "fused", None)
        return fused.FusedRunner(model, self.engine.kernels, cache, inputs, positions, step=step, on_fallback=fall_back)
