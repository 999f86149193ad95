"""Put an engine together for one target and one `assistant=` setting."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.core import Engine
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.decoder_weights import AVOIDABLE
from spec_plugins.kv_cache.prefix import PrefixCache
from spec_plugins.plan import Conditions, ExecutionPlan, Feature
from spec_plugins.plugins.resolve import find_drafter, resolve
from spec_plugins.probe import Probe
from spec_plugins.probe.timing import pass_seconds
from spec_plugins.runner.costs import RoundCosts
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.parallel import Target
from spec_plugins.runner.prefix_reuse import PrefixReuse
from spec_plugins.runner.ranks import Ranks
from spec_plugins.runner.static.context import StaticContext
from spec_plugins.runner.static.workspaces import WorkspacePool
from spec_plugins.spec_decode.call import CallShape, DraftCall
from spec_plugins.spec_decode.policy import DraftPolicy, FixedPolicy
from spec_plugins.spec_decode.policy.adaptive import MAX_DRAFT_LEN, AdaptivePolicy
from spec_plugins.spec_decode.policy.serving import ServingPolicy
from spec_plugins.spec_decode.proposer import Proposer
from spec_plugins.spec_decode.sampler import Vocabulary
from spec_plugins.spec_decode.team import start_team
from spec_plugins.stats import Speculation, timed
from spec_plugins.utils.generators import OwnGenerators
from spec_plugins.utils.store import Store


@dataclass(frozen=True)
class Resources:
    """What a target keeps between calls."""

    plugins: Store = field(default_factory=Store)  # drafters, verifiers, the probe's verdicts and static workspaces
    drafter_cache: Store = field(default_factory=Store)  # behind `Call.cached`
    prefixes: PrefixCache = field(default_factory=PrefixCache)  # of the target and of its draft models

    def clear(self) -> None:
        for each in (self.plugins, self.drafter_cache, self.prefixes):
            each.clear()


class EngineBuilder:
    """Starts the drafters at once, so that one that cannot serve says so before any prompt is read or streamed."""

    def __init__(
        self, traits: ModelTraits, config: AssistantConfig, shape: CallShape, resources: Resources, stats: Speculation
    ) -> None:
        self._traits, self._config, self._plugins, self._stats = traits, config, resources.plugins, stats
        engine = config.engine if config.draft_tokens else replace(config.engine, calibrate=False)
        pool, is_adaptive = self._plugins.get(WorkspacePool, WorkspacePool), config.draft_tokens == "auto"
        max_draft_len = MAX_DRAFT_LEN if is_adaptive else int(config.draft_tokens)
        self.factory = RunnerFactory(
            StaticContext(engine, pool, stats, max_draft_len, is_adaptive), traits, pass_seconds
        )
        # The ranks of a sharded target must drop the same entries, and only rank 0 has drafts.
        self._prefixes = PrefixCache() if traits.is_sharded else resources.prefixes
        self._call = DraftCall(traits, shape, self.factory, resources.drafter_cache, resources.prefixes)
        # A drafter's own random draws must not move the generator whose noise the verifier shares.
        shares_noise = resolve(config, False, self._plugins)[1].shares_noise and not shape.has_own_generators
        self._isolation: AbstractContextManager[Any] = OwnGenerators() if shares_noise else nullcontext()
        with timed(stats, "setup"), torch.no_grad(), self._isolation:
            find = partial(find_drafter, store=self._plugins)
            self.team = start_team(config, self._call, find) if config.draft_tokens else []

    @classmethod
    def on_every_rank(
        cls, traits: ModelTraits, config: AssistantConfig, shape: CallShape, resources: Resources, stats: Speculation
    ) -> "EngineBuilder":
        """A sharded target's workers start no drafter, and raise if the driver does."""
        build = partial(cls, traits, shape=shape, resources=resources, stats=stats)
        if (ranks := Ranks.of(traits.model)) is None:
            return build(config)
        return ranks.on_driver(partial(build, config)) or build(replace(config, draft_tokens=0))

    @property
    def layers(self) -> list[int]:
        """The target's hidden states that the drafters read."""
        return sorted({layer for drafter in self.team for layer in drafter.layers})

    def prefix_reuse(self, layers: Sequence[int]) -> PrefixReuse:
        with timed(self._stats, "setup"):
            return PrefixReuse(self._traits, self.factory.engine, self._prefixes, layers)

    @torch.no_grad()
    def plan(self, call: PreparedCall, reads_cache: bool = False, **conditions: Any) -> tuple[ExecutionPlan, Probe]:
        """Prefill `call` in a probe, and plan. `conditions` are the fields of `Conditions` that the client decides."""
        traits, engine, params = self._traits, self.factory.engine, call.params
        with_states = params.output_hidden_states or bool(self.layers)
        verdicts = self._plugins.get(Probe, dict[Any, Any])
        flags = reads_cache, with_states, not conditions.get("returns_cache")
        probe = Probe(traits, self.factory, call, params.max_new_tokens, *flags, self._stats, verdicts)
        conditions |= probe.prefill.conditions(params.max_new_tokens)
        conditions["native_reason"] = self.factory.native_reason(traits)
        plan = ExecutionPlan.make(
            Conditions(engine=engine, verdict=probe.verdict, batch_size=len(call.ids), **conditions)
        )
        return plan, probe

    def slowdown(self, plan: ExecutionPlan) -> str | None:
        """Return a warning if the target loses its drafts, or loses the native runner to something that wraps it."""
        if reason := plan.reasons.get(Feature.DRAFTS):
            return f"Speculative decoding does not serve this model: {reason}. Decoding plainly." if self.team else None
        if (reason := plan.reasons.get(Feature.NATIVE)) in AVOIDABLE:
            return f"{self._traits.name} cannot take the native runner, and so is slower: {reason}."
        return None

    def build(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        vocab_size: int,
        max_new_tokens: int,
        target: Target,
        remembers: bool,
    ) -> Engine:
        """If it `remembers`, the target puts finished requests into the prefix cache."""
        traits, call, draft_tokens = self._traits, self._call, self._config.draft_tokens
        policy: DraftPolicy
        if draft_tokens == "auto":
            # The policy first weighs each drafter's start against the whole call, in which the batch may shrink.
            mean_rows = (call.expected_rows + 1) // 2 if plan.allows(Feature.LEAVE) else call.expected_rows
            with timed(self._stats, "setup"):
                costs = RoundCosts(
                    cost := self.factory.cost(traits), mean_rows, call.prompt_length, cost.is_timed_whole
                )
            # With the prefix cache, a draft's pass over a prompt serves the later calls too.
            horizon = sys.maxsize if self.factory.engine.prefix_cache else max_new_tokens
            if scheduler.ends_together or not plan.allows(Feature.JOIN):
                policy = AdaptivePolicy(self.team, costs, vocab_size, horizon, scheduler.ends_together)
            else:
                policy = ServingPolicy(self.team, costs, vocab_size, horizon, scheduler.load)
        else:
            policy = FixedPolicy(self.team, int(draft_tokens))
        vocabulary = Vocabulary(vocab_size, traits.placeholders)
        proposer = Proposer(policy, plan, vocabulary, call.runners, self._isolation, self._stats, remembers)
        return Engine(plan, scheduler, proposer, target, self._stats, remembers)

    def close(self) -> None:
        """Finish every drafter state that is left, and give the draft models' workspaces back."""
        with self._isolation, ExitStack() as stack:
            stack.callback(self._call.close)
            for drafter in self.team:
                stack.callback(drafter.states.close)
