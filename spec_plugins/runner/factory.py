"""Compose each model's runner from the eager one and the wrappers that the model can take."""

from contextlib import suppress
from functools import partial
from typing import Any

from spec_plugins.config import EngineConfig
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.decoder import Decoder
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.plan import Conditions, ExecutionPlan, Feature
from spec_plugins.runner import fused
from spec_plugins.runner.costs import ModelCost
from spec_plugins.runner.eager import EagerRunner
from spec_plugins.runner.interface import ModelRunner
from spec_plugins.runner.state import DecoderState
from spec_plugins.runner.static.runner import StaticContext, StaticRunner
from spec_plugins.runner.static.workspaces import WorkspacePool
from spec_plugins.stats import Speculation, note_path


class RunnerFactory:
    """Serves one call, and notes in its `stats` which path each model takes."""

    def __init__(self, engine: EngineConfig, pool: WorkspacePool, stats: Speculation, target: ModelTraits) -> None:
        self.engine, self._stats, self._static_context = engine, stats, StaticContext(engine, pool, stats)
        self._traits = {target.model: target}
        self._costs: dict[tuple[ModelTraits, bool], ModelCost] = {}
        self._native_steps: dict[ModelTraits, Decoder | None] = {}

    def traits(self, model: Any) -> ModelTraits:
        if model not in self._traits:
            self._traits[model] = ModelTraits(model)
        return self._traits[model]

    def cost(self, traits: ModelTraits, is_draft: bool) -> ModelCost:
        if (traits, is_draft) not in self._costs:
            self._costs[traits, is_draft] = ModelCost(traits, self.engine, is_draft)
        return self._costs[traits, is_draft]

    def for_target(self, traits: ModelTraits, state: DecoderState, plan: ExecutionPlan) -> ModelRunner:
        eager = EagerRunner(traits, state, self.engine.kernels, is_target=True)
        return self._static_if_allowed(eager, traits, plan, "target")

    def for_draft(self, traits: ModelTraits, state: DecoderState) -> ModelRunner:
        plan = ExecutionPlan.make(Conditions(traits=traits, engine=self.engine, model_kwargs=state.model_kwargs))
        runner = self._static_if_allowed(EagerRunner(traits, state, self.engine.kernels), traits, plan, "draft")
        return self.fused_if_supported(runner, traits)

    def fused_if_supported(self, runner: ModelRunner, traits: ModelTraits) -> ModelRunner:
        """Wrap a draft's `runner`. A target never runs fused."""
        if traits not in self._native_steps:
            self._native_steps[traits] = None
            with suppress(LayoutError):
                self._native_steps[traits] = Decoder(traits.model) if fused.supports(traits, self.engine) else None
        if (step := self._native_steps[traits]) is None:
            return runner
        note_path(self._stats, "draft", "fused", None)
        return fused.FusedRunner(runner, step, partial(self._fall_back, traits))

    def _static_if_allowed(
        self, runner: ModelRunner, traits: ModelTraits, plan: ExecutionPlan, part: str
    ) -> ModelRunner:
        if plan.allows(Feature.STATIC):
            return StaticRunner(runner, traits, self._static_context, part)
        note_path(self._stats, part, "eager", plan.reasons[Feature.STATIC])
        return runner

    def _fall_back(self, traits: ModelTraits, reason: str) -> None:
        self._native_steps[traits] = None
        note_path(self._stats, "draft", "eager", reason)
