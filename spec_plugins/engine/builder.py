"""Put an engine together for one target and one `assistant=` setting."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from spec_plugins.config import AssistantConfig
from spec_plugins.engine.core import Engine
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.plugins.resolve import find_drafter, resolve
from spec_plugins.probe import Probe
from spec_plugins.runner.costs import RoundCosts
from spec_plugins.runner.factory import RunnerFactory
from spec_plugins.runner.prefill import ModelInputs, Prefill, prefill
from spec_plugins.runner.static.workspaces import WorkspacePool
from spec_plugins.runner.target import Target
from spec_plugins.spec_decode.call import CallShape, DraftCall
from spec_plugins.spec_decode.draft_runner import DraftRunners
from spec_plugins.spec_decode.policy import DraftPolicy
from spec_plugins.spec_decode.policy.adaptive import AdaptivePolicy
from spec_plugins.spec_decode.policy.fixed import FixedPolicy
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


class EngineBuilder:
    """Starts the drafters at once, so that one that cannot serve says so before any prompt is read or streamed."""

    def __init__(
        self,
        traits: ModelTraits,
        config: AssistantConfig,
        shape: CallShape,
        resources: Resources,
        stats: Speculation,
        drafts_here: bool = True,
    ) -> None:
        """`drafts_here` is False on a sharded target's workers."""
        self._traits, self._config, self._shape, self._plugins, self._stats = (
            traits, config, shape, resources.plugins, stats
        )  # fmt: skip
        engine = config.engine if config.draft_tokens else replace(config.engine, calibrate=False)
        self.factory = RunnerFactory(
            engine, partial(resources.plugins.get, WorkspacePool, WorkspacePool), stats, traits
        )
        self._runners = DraftRunners(self.factory)
        # A drafter's own random draws must not move the generator whose noise the verifier shares.
        shares_noise = resolve(config, False, resources.plugins)[1].shares_noise
        self._isolation: AbstractContextManager[Any] = OwnGenerators() if shares_noise else nullcontext()
        call = DraftCall(traits, shape, self.factory, self._runners, resources.drafter_cache)
        with timed(stats, "setup"), torch.no_grad(), self._isolation:
            find = partial(find_drafter, store=resources.plugins)
            self.team = start_team(config, call, find) if config.draft_tokens and drafts_here else []

    @property
    def reads_hidden_states(self) -> bool:
        return any(drafter.declared.target_layers for drafter in self.team)

    def probe(self, inputs: ModelInputs, max_new_tokens: int) -> Probe:
        # A hook is safe in single steps, and the ranks of a sharded target need not have the same ones.
        with_hooks = bool(self._config.draft_tokens) and not self._traits.is_sharded
        verdicts = self._plugins.get(Probe, dict[Any, Any])
        with timed(self._stats, "setup"):
            return Probe(self._traits, self.factory.engine, inputs, max_new_tokens, with_hooks, verdicts)

    def build(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        sample: Prefill,
        max_new_tokens: int,
        make_target: Callable[[Sequence[int], Prefill], Target],
    ) -> Engine:
        """`sample` is a prefill that shows the size of the target's vocabulary."""
        traits, kernels = self._traits, self.factory.engine.kernels if plan.allows(Feature.DRAFTS) else "off"
        vocabulary = Vocabulary(sample.logits.shape[-1], traits.placeholders)
        with timed(self._stats, "setup"):
            policy = self._policy(vocabulary.size, max_new_tokens, scheduler.ends_together)
        proposer = Proposer(policy, plan, vocabulary, self._runners, self._isolation, self._stats)

        def run_prefill(inputs: ModelInputs, with_hidden_states: bool) -> Prefill:
            return prefill(traits, inputs, kernels, with_hidden_states)

        return Engine(plan, scheduler, proposer, run_prefill, make_target, self._stats)

    def close(self) -> None:
        """Finish every drafter state that is left, and give the draft models' workspaces back."""
        with self._isolation, ExitStack() as stack:
            stack.callback(self._runners.close)
            for drafter in self.team:
                stack.callback(drafter.states.close)

    def _policy(self, vocab_size: int, max_new_tokens: int, ends_together: bool) -> DraftPolicy:
        if self._config.draft_tokens != "auto":
            return FixedPolicy(self.team, int(self._config.draft_tokens))
        cost = self.factory.cost(self._traits, is_draft=False)
        costs = RoundCosts(cost, self._shape.batch_size, self._shape.prompt_length)
        return AdaptivePolicy(self.team, costs, vocab_size, max_new_tokens, ends_together)
