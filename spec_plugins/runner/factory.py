"""Compose each model's runner from the eager one and the wrappers that the model can take."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from spec_plugins import models
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.kernels.operands import LayoutError
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.models.decoder import Decoder
from spec_plugins.models.heads import HEAD_BUILDERS
from spec_plugins.plan import Conditions, ExecutionPlan, Feature
from spec_plugins.runner.costs import ModelCost, TimePasses
from spec_plugins.runner.eager import EagerRunner
from spec_plugins.runner.head import NativeHead
from spec_plugins.runner.interface import RowRunner
from spec_plugins.runner.native import NativeRowRunner, PagedRunner
from spec_plugins.runner.state import DecoderState
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.runner import StaticRunner, prompt_attention
from spec_plugins.stats import note_path

_NATIVE_PATHS = {"target": "native", "draft": "fused"}  # in `stats.paths`


class RunnerFactory:
    """Serves one call, and notes in its `stats` which path each model takes."""

    def __init__(self, context: StaticContext, target: ModelTraits, time_passes: TimePasses | None = None) -> None:
        self.engine = context.engine
        self._stats = context.stats
        self.static_context = context
        self._time_passes = time_passes
        self._traits = {target.model: target}
        self._costs: dict[ModelTraits, ModelCost] = {}
        self._decoders: dict[ModelTraits, Decoder | str] = {}  # or why a model has none
        self._native_heads: set[ModelTraits] = set()
        self._fork_plans: dict[ModelTraits, ExecutionPlan] = {}  # a drafter forks in every round

    def traits(self, model: Any) -> ModelTraits:
        if model not in self._traits:
            self._traits[model] = ModelTraits(model)
        return self._traits[model]

    def cost(self, traits: ModelTraits) -> ModelCost:
        if traits not in self._costs:
            is_native = traits in self._native_heads or self.is_native(traits)
            self._costs[traits] = ModelCost(traits, self.engine, is_native, self._time_passes)
        return self._costs[traits]

    def plan(self, traits: ModelTraits, model_kwargs: Mapping[str, Any], has_rows: bool = False) -> ExecutionPlan:
        """Plan for a draft, or for a target whose prompt has not been read."""
        reason = self.native_reason(traits)
        known: dict[str, Any] = {"traits": traits, "engine": self.engine, "model_kwargs": model_kwargs}
        return ExecutionPlan.make(Conditions(**known, native_reason=reason, has_rows=has_rows))

    def is_native(self, traits: ModelTraits) -> bool:
        """Return whether the model takes the native runner in a call that has only text."""
        return not self.native_reason(traits) and self.plan(traits, {}).allows(Feature.NATIVE)

    def native_reason(self, traits: ModelTraits) -> str | None:
        """Return why the native runner cannot take the model, if it cannot."""
        if traits not in self._decoders:
            try:
                self._decoders[traits] = models.unsupported_reason(traits) or Decoder(traits)
            except (AttributeError, LayoutError) as error:
                self._decoders[traits] = _misfit(error)
        return found if isinstance(found := self._decoders[traits], str) else None

    def decoder(self, traits: ModelTraits, plan: ExecutionPlan) -> Decoder | None:
        found = self._decoders[traits] if plan.allows(Feature.NATIVE) and not self.native_reason(traits) else None
        return found if isinstance(found, Decoder) else None

    def prefill_context(self, traits: ModelTraits, plan: ExecutionPlan) -> AbstractContextManager[Any]:
        return prompt_attention(traits) if plan.allows(Feature.STATIC) else nullcontext()

    def note_target_on_rows(self, traits: ModelTraits, plan: ExecutionPlan) -> None:
        """Note the path that `for_target` will take, for an engine that has no request yet."""
        if reason := plan.reasons.get(Feature.DRAFTS):
            note_path(self._stats, "target", "plain", reason)
        elif plan.allows(Feature.STATIC) or plan.allows(Feature.NATIVE):
            note_path(self._stats, "target", "static" if plan.allows(Feature.STATIC) else "native", None)
        else:
            note_path(self._stats, "target", "eager", self._eager_reason(traits, plan))

    def for_target(self, traits: ModelTraits, state: DecoderState, plan: ExecutionPlan) -> RowRunner:
        return self._wrap(EagerRunner(traits, state, self.engine.kernels, is_target=True), traits, plan, "target")

    def for_draft(self, traits: ModelTraits, state: DecoderState) -> RowRunner:
        eager = EagerRunner(traits, state, self.engine.kernels)
        return self._wrap(eager, traits, self.plan(traits, state.model_kwargs, has_rows=True), "draft")

    def paged(self, traits: ModelTraits, part: str, pool: BlockPool, model_key: Hashable, **layout: Any) -> PagedRunner:
        """Return a runner on `pool` for a model that `is_native`. `part` is "target" or "draft"."""
        decoder = self._decoders[traits]
        assert isinstance(decoder, Decoder)
        note_path(self._stats, part, _NATIVE_PATHS[part], None)
        return PagedRunner.on_pool(decoder, pool, model_key, **layout)

    def for_head(self, traits: ModelTraits, shapes: Sequence[tuple[int, int, torch.dtype]]) -> NativeHead | None:
        """Return a trained head's native runner, if the settings allow one and the head fits its builder."""
        if not (
            self._wants_native(traits) and native.cpu() and traits.name in HEAD_BUILDERS and traits.is_whole_on_cpu
        ):
            return None
        if traits.has_forward_hooks:
            note_path(self._stats, "draft", "eager", "the head has forward hooks")
            return None
        try:
            head = NativeHead(traits, shapes)
        except (AttributeError, LayoutError) as error:
            note_path(self._stats, "draft", "eager", _misfit(error))
            return None
        self._native_heads.add(traits)
        note_path(self._stats, "draft", _NATIVE_PATHS["draft"], None)
        return head

    def fork_decoder(self, traits: ModelTraits, model_kwargs: Mapping[str, Any], has_rows: bool) -> Decoder | None:
        """Return the native program of a copy of the target, if it has one."""
        if traits not in self._fork_plans:
            self._fork_plans[traits] = self.plan(traits, model_kwargs, has_rows)
        decoder = self.decoder(traits, self._fork_plans[traits])
        if decoder is not None:
            note_path(self._stats, "draft", _NATIVE_PATHS["draft"], None)
        return decoder

    def for_fork(self, runner: RowRunner, traits: ModelTraits) -> RowRunner:
        """Wrap a fork of the target's runner, which is static already if it is to be."""
        decoder = self.fork_decoder(traits, runner.state.model_kwargs, has_rows=True)
        return (
            runner if decoder is None else NativeRowRunner(runner, decoder, partial(self._fall_back, traits, "draft"))
        )

    def _wrap(self, runner: RowRunner, traits: ModelTraits, plan: ExecutionPlan, part: str) -> RowRunner:
        if plan.allows(Feature.STATIC):
            pads_rows = part == "draft" or plan.allows(Feature.LEAVE)
            return StaticRunner(runner, traits, self.static_context, part, pads_rows)
        if decoder := self.decoder(traits, plan):
            note_path(self._stats, part, _NATIVE_PATHS[part], None)
            return NativeRowRunner(runner, decoder, partial(self._fall_back, traits, part))
        note_path(self._stats, part, "eager", self._eager_reason(traits, plan))
        return runner

    def _wants_native(self, traits: ModelTraits) -> bool:
        engine = self.engine
        return engine.fused and engine.kernels == "auto" and not engine.is_static_on(traits.input_device)

    def _eager_reason(self, traits: ModelTraits, plan: ExecutionPlan) -> str | None:
        wanted = Feature.STATIC if self.engine.is_static or traits.input_device.type != "cpu" else Feature.NATIVE
        return plan.reasons.get(wanted) or self.native_reason(traits)

    def _fall_back(self, traits: ModelTraits, part: str, reason: str) -> None:
        self._decoders[traits] = reason
        note_path(self._stats, part, "eager", reason)


def _misfit(error: Exception) -> str:
    return f"its layers do not fit the description ({str(error).rstrip('.')})"
