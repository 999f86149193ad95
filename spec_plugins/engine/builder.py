"""Put an engine together for one target and one `assistant=` setting."""

import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.core import Engine
from spec_plugins.engine.inputs import PreparedCall
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.errors import PluginError
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.row_prefixes import RowPrefixCache
from spec_plugins.models import AVOIDABLE
from spec_plugins.plan import Conditions, ExecutionPlan, Feature
from spec_plugins.plugins.resolve import find_drafter, resolve
from spec_plugins.probe import Probe
from spec_plugins.probe.timing import pass_seconds
from spec_plugins.runner.costs import RoundCosts
from spec_plugins.runner.factory import RunnerFactory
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
from spec_plugins.target import Target, reuse
from spec_plugins.target.paged import PagedTarget
from spec_plugins.utils.generators import OwnGenerators
from spec_plugins.utils.store import Store


@dataclass(frozen=True)
class Resources:
    """What a target keeps between calls."""

    plugins: Store = field(default_factory=Store)  # drafters, verifiers, the probe's verdicts and static workspaces
    drafter_cache: Store = field(default_factory=Store)  # behind `Call.cached`
    pool: BlockPool = field(default_factory=BlockPool)  # with the prefix cache of the target and of its draft models
    disk: DiskCache | None = None  # keeps the target's part of that between processes

    def clear(self) -> None:
        self.plugins.clear()
        self.drafter_cache.clear()
        self.pool.clear()


class EngineBuilder:
    """Starts the drafters at once, so that one that cannot serve says so before any prompt is read or streamed."""

    def __init__(
        self, traits: ModelTraits, config: AssistantConfig, shape: CallShape, resources: Resources, stats: Speculation
    ) -> None:
        self.traits = traits
        self.stats = stats
        self._config = config
        self._plugins = resources.plugins
        self.disk = resources.disk
        engine = config.engine if config.draft_tokens else replace(config.engine, calibrate=False)
        is_adaptive = config.draft_tokens == "auto"
        self.max_draft_len = MAX_DRAFT_LEN if is_adaptive else int(config.draft_tokens)
        workspaces = self._plugins.get(WorkspacePool, WorkspacePool)
        context = StaticContext(engine, workspaces, stats, self.max_draft_len, is_adaptive)
        self.factory = RunnerFactory(context, traits, pass_seconds)
        pool = resources.pool if engine.prefix_cache else BlockPool()
        pool.max_idle_bytes = engine.prefix_cache_bytes
        # The ranks of a sharded target must evict the same blocks, and only rank 0 has drafts.
        self.pool = BlockPool(pool.max_idle_bytes) if traits.is_sharded else pool
        self._call = DraftCall(traits, shape, self.factory, resources.drafter_cache, pool)
        self.drafts = self._call.runners
        # A drafter's own random draws must not move the generator whose noise the verifier shares.
        shares_noise = resolve(config, False, self._plugins)[1].shares_noise and not shape.has_own_generators
        self._isolation: AbstractContextManager[Any] = OwnGenerators() if shares_noise else nullcontext()
        with timed(stats, "setup"), torch.no_grad(), self._isolation:
            find = partial(find_drafter, store=self._plugins)
            self.team = start_team(config, self._call, find) if config.draft_tokens else []
        # The target's hidden states that the drafters read.
        self.layers = sorted({layer for drafter in self.team for layer in drafter.layers})

    @classmethod
    def on_every_rank(
        cls, traits: ModelTraits, config: AssistantConfig, shape: CallShape, resources: Resources, stats: Speculation
    ) -> "EngineBuilder":
        """A sharded target's workers start no drafter, and raise if the driver does."""
        build = partial(cls, traits, shape=shape, resources=resources, stats=stats)
        if (ranks := Ranks.of(traits.model)) is None:
            return build(config)
        return ranks.on_driver(partial(build, config)) or build(replace(config, draft_tokens=0))

    def check_layers(self, num_states: int) -> None:
        """Raise unless the hidden states that the drafters read are among the `num_states` that the target has."""
        for drafter in self.team:
            if not all(-num_states <= layer < num_states for layer in drafter.layers):
                fact = f"the target has {num_states} hidden states"
                raise PluginError(f"The drafter {drafter.name!r} has target_layers={drafter.layers}, and {fact}.")

    def probe(self, call: PreparedCall, reads_cache: bool = False) -> Probe:
        verdicts = self._plugins.get(Probe, dict[Any, Any])
        return Probe(self.traits, self.factory, call, call.params.max_new_tokens, reads_cache, self.stats, verdicts)

    def plan(self, probe: Probe, **conditions: Any) -> ExecutionPlan:
        """`conditions` are the fields of `Conditions` that the client and its prompts decide."""
        native_reason = self.factory.native_reason(self.traits)
        known: dict[str, Any] = {"traits": self.traits, "engine": self.factory.engine, "native_reason": native_reason}
        return ExecutionPlan.make(Conditions(verdict=probe.verdict, **known, **conditions))

    def paged_target(self, uses_prefixes: bool, slides: bool = True) -> PagedTarget:
        """With the prefix cache, its blocks also hold the hidden states that the drafters read."""
        features = self.layers if uses_prefixes else []
        model_key = self._model_key(features) if uses_prefixes else None
        layout = {"num_features": len(features), "slides": slides, "disk": self.disk}
        return PagedTarget(
            self.factory.paged(self.traits, "target", self.pool, model_key, **layout), self.factory, features
        )

    def row_prefixes(self) -> RowPrefixCache:
        traits = self.traits
        model_key = self._model_key(self.layers)
        windows = traits.cache_windows
        return RowPrefixCache(self.pool, model_key, windows, traits.is_recurrent, traits.is_sharded, self.disk)

    def _model_key(self, layers: Sequence[int]) -> Hashable:
        with timed(self.stats, "setup"):
            key_of = reuse.model_key if self.disk is None else reuse.lasting_model_key
            return key_of(self.traits, self.factory.engine, layers)

    def slowdown(self, plan: ExecutionPlan) -> str | None:
        """Return a warning if the target loses its drafts, or loses the native runner to something that wraps it."""
        if reason := plan.reasons.get(Feature.DRAFTS):
            return f"Speculative decoding does not serve this model: {reason}. Decoding plainly." if self.team else None
        if (reason := plan.reasons.get(Feature.NATIVE)) in AVOIDABLE:
            return f"{self.traits.name} cannot take the native runner, and so is slower: {reason}."
        return None

    def build(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        vocab_size: int,
        max_new_tokens: int,
        target: Target,
        layers: Sequence[int],
    ) -> Engine:
        traits = self.traits
        call = self._call
        draft_tokens = self._config.draft_tokens
        policy: DraftPolicy
        if draft_tokens == "auto":
            # The policy first weighs each drafter's start against the whole call, in which the batch may shrink.
            mean_rows = (call.expected_rows + 1) // 2 if plan.allows(Feature.LEAVE) else call.expected_rows
            with timed(self.stats, "setup"):
                cost = self.factory.cost(traits)
                costs = RoundCosts(cost, mean_rows, call.prompt_length, cost.is_timed_whole)
            # With the prefix cache, a draft's pass over a prompt serves the later calls too.
            horizon = sys.maxsize if self.factory.engine.prefix_cache else max_new_tokens
            if scheduler.ends_together or not plan.allows(Feature.JOIN):
                policy = AdaptivePolicy(self.team, costs, vocab_size, horizon, scheduler.ends_together)
            else:
                policy = ServingPolicy(self.team, costs, vocab_size, horizon, scheduler.load)
        else:
            policy = FixedPolicy(self.team, int(draft_tokens))
        vocabulary = Vocabulary(vocab_size, traits.placeholders)
        self.drafts.target = target
        proposer = Proposer(policy, plan, vocabulary, self.drafts, self._isolation, self.stats)
        return Engine(plan, scheduler, proposer, target, self.pool, self.stats, layers)

    def close(self) -> None:
        """Finish every drafter state that is left, and give the draft models' workspaces back."""
        self.drafts.target = None
        with self._isolation, ExitStack() as stack:
            stack.callback(self._call.close)
            for drafter in self.team:
                stack.callback(drafter.states.close)
