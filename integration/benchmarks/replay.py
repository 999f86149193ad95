"""Run the engine on a recording from record_acceptance.py, and count what its passes would have cost.

Drafters, sampler, policy and verifier are the real ones. Each model is a table that gives the recorded logits for a
position, whatever tokens came before it. So a draft that has gone wrong stays as confident as it was on the true text.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from spec_drafters._shared import LanguageModelState
from spec_drafters.ngram import NgramState
from spec_verifiers.coupled import CoupledVerifier
from spec_verifiers.greedy import GreedyVerifier
from spec_verifiers.rejection import RejectionVerifier
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from spec_plugins import Draft, DraftRequest
from spec_plugins.engine.core import Engine
from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request, Sampling, SamplingParams
from spec_plugins.runner.costs import ASKING_SECONDS, RoundCosts
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.sampling.noise import Noise
from spec_plugins.sampling.pipeline import LogitsPipeline
from spec_plugins.spec_decode.draft_runner import BaseRunner, DraftRunners
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.policy.adaptive import AdaptivePolicy
from spec_plugins.spec_decode.proposer import Proposer
from spec_plugins.spec_decode.sampler import Vocabulary
from spec_plugins.stats import Speculation
from spec_plugins.target import Prompt, PromptOutput, PromptOutputs
from spec_plugins.utils.generators import OwnGenerators

VOCAB = 1536
VERIFIERS = {"greedy": GreedyVerifier(), "random": RejectionVerifier(), "coupled": CoupledVerifier()}


@dataclass(frozen=True)
class Output:
    prompt: list[int]
    sampled: bool
    logits: dict[str, Tensor]  # by model, [new tokens, VOCAB]


@dataclass(frozen=True)
class Scenario:
    dtype: str  # whose costs apply
    drafters: tuple[str, ...]  # of "ngram", "model", "self", "poor" and "useless"
    mode: str = "greedy"
    batch_size: int = 1
    step_seconds: float = 0.25  # of the target; it sets how much the asking of a drafter counts


def load(path: str) -> tuple[dict[str, dict[str, list[float]]], list[Output]]:
    """Return the cost tables and the outputs. Each output's tokens are renumbered to fit a small vocabulary."""
    recording, outputs = torch.load(path), []
    for output in recording["outputs"]:
        tops = output["logits"]
        seen = torch.cat([torch.tensor(output["prompt"]), *(ids.flatten() for _, ids in tops.values())]).unique()
        assert len(seen) <= VOCAB
        logits = {
            name: torch.full((len(ids), VOCAB), -1e4).scatter_(1, torch.searchsorted(seen, ids), values)
            for name, (values, ids) in tops.items()
        }
        # Two drafts that are as confident as the real one, and wrong at every position or at every third.
        logits["useless"] = logits["model"].roll(1, dims=1)
        is_third = torch.arange(len(logits["model"]))[:, None] % 3 == 0
        logits["poor"] = torch.where(is_third, logits["useless"], logits["model"])
        prompt = torch.searchsorted(seen, torch.tensor(output["prompt"])).tolist()
        outputs.append(Output(prompt, output["sampled"], logits))
    return recording["costs"], outputs


@dataclass
class Clock:
    tables: dict[str, list[float]]
    time: float = 0.0  # in steps of the target at batch 1

    def cost(self, model: str, tokens: int) -> float:
        table = self.tables.get(model, self.tables["model"])
        return table[tokens - 1] if tokens <= len(table) else table[-1] * tokens / len(table)


@dataclass
class ReplayedTarget:
    outputs: Sequence[Output]
    clock: Clock
    lengths: dict[int, int] = field(default_factory=dict)
    max_query_len: int = 128
    is_paged: bool = True

    @property
    def batch_size(self) -> int:
        return len(self.lengths)

    def forward(self, batch: ForwardBatch, chunks: object) -> tuple[ForwardOutput, PromptOutputs]:
        self.clock.time += self.clock.cost("target", sum(map(len, batch.tokens.values())))
        logits, spans, start = [], {}, 0
        for slot, tokens in batch.tokens.items():
            positions = [
                self.lengths[slot] - len(self.outputs[slot].prompt) + 1 + depth for depth in batch.depths(slot)
            ]
            logits.append(self.outputs[slot].logits["target"][positions])
            spans[slot], start = slice(start, start + len(tokens)), start + len(tokens)
        return ForwardOutput(torch.cat(logits), spans), {}

    def commit(self, paths: object, lengths: Mapping[int, int], num_committed: int) -> None:
        self.lengths |= lengths

    def free(self, slots: Collection[int], is_intact: bool) -> None:
        self.lengths = {slot: length for slot, length in self.lengths.items() if slot not in slots}


class ReplayedRunner(BaseRunner):
    def __init__(self, name: str, outputs: Sequence[Output], clock: Clock) -> None:
        super().__init__(SimpleNamespace(is_recurrent=False), 1 << 30, [])
        self._name, self._outputs, self._clock = name, outputs, clock
        self._read: dict[int, int] = {}

    def _forward(self, sequences: Mapping[int, list[int]], num_logits: int) -> dict[int, Tensor]:
        logits, tokens = {}, 0
        for row, sequence in sequences.items():
            unread = 0 if self._name == "self" else len(sequence) - self._read.get(row, 0)  # the copy shares a cache
            tokens, self._read[row] = tokens + max(unread, num_logits), len(sequence)
            stop = len(sequence) - len(self._outputs[row].prompt) + 1
            logits[row] = self._outputs[row].logits[self._name][stop - num_logits : stop]
        self._clock.time += self._clock.cost(self._name, tokens)
        return logits


class ReplayedState(LanguageModelState):
    """Declares what the built-in `model` and `self` drafters would."""

    def __init__(self, name: str, outputs: Sequence[Output], clock: Clock) -> None:
        rows = len(outputs)

        def cost(model: Any, tokens: int = 1, context: int | None = None) -> float:
            return clock.cost(name, rows * tokens) / clock.cost("target", rows)

        super().__init__(SimpleNamespace(cost=cost), None)
        self._runner = ReplayedRunner(name, outputs, clock)
        if name == "self":
            self.expected_acceptance = 0.97
        else:
            self.looks_ahead, self.start_cost = True, cost(None, max(len(each.prompt) for each in outputs))

    def runner(self) -> ReplayedRunner:
        return self._runner


class ChargedNgram(NgramState):
    def __init__(self, clock: Clock, cost: float) -> None:
        super().__init__(1, None, None)
        self._clock, self._cost = clock, cost

    def propose(self, request: DraftRequest) -> Draft:
        self._clock.time += self._cost
        return super().propose(request)


def run_batch(scenario: Scenario, outputs: Sequence[Output], clock: Clock, seed: int) -> None:
    states = [
        ChargedNgram(clock, ASKING_SECONDS / scenario.step_seconds)
        if name == "ngram"
        else ReplayedState(name, outputs, clock)
        for name in scenario.drafters
    ]
    team = [DrafterSlot(name, state, list) for name, state in zip(scenario.drafters, states, strict=True)]
    mean_rows = (len(outputs) + 1) // 2
    costs = RoundCosts(lambda rows, width, _: scenario.step_seconds * clock.cost("target", rows * width), mean_rows, 0)
    policy = AdaptivePolicy(team, costs, VOCAB, max(len(each.logits["target"]) for each in outputs), ends_together=True)
    plan, stats = ExecutionPlan({Feature.DEVICE_VERIFY: "replayed"}), Speculation()
    proposer = Proposer(policy, plan, Vocabulary(VOCAB, frozenset()), DraftRunners(None, None), nullcontext(), stats)
    target = ReplayedTarget(outputs, clock, {slot: len(output.prompt) for slot, output in enumerate(outputs)})
    engine = Engine(plan, Scheduler(), proposer, target, BlockPool(), stats)

    requests, samples = [], scenario.mode != "greedy"
    for row, output in enumerate(outputs):
        ids, generators = torch.tensor([output.prompt]), OwnGenerators(100 * seed + row)
        processors = [TemperatureLogitsWarper(0.8), TopPLogitsWarper(0.95)] if samples else []
        requests.append(
            Request(
                inputs=SimpleNamespace(ids=ids),
                prompt=Prompt.of(output.prompt),
                params=SamplingParams(samples, len(output.logits["target"])),
                stopping_criteria=lambda ids, scores: False,
                sampling=Sampling(
                    LogitsPipeline(processors, ids),
                    VERIFIERS[scenario.mode],
                    generator=generators if scenario.mode == "random" else nullcontext(),
                    noise=Noise(1, ids.device, generators.on(ids.device)) if scenario.mode == "coupled" else None,
                ),
            )
        )
    for request, output in zip(requests, outputs, strict=True):
        engine.scheduler.admit(request)
        engine.finish_prefills({request.slot: PromptOutput(output.logits["target"][0])})
    while engine.has_unfinished_requests:
        engine.step()


def speedup(scenario: Scenario, tables: Mapping[str, Any], outputs: Sequence[Output], seeds: int = 1) -> float:
    """Return the new tokens for each step of the target at batch 1, without the target's prefill."""
    clock, size = Clock(tables[scenario.dtype]), scenario.batch_size
    outputs = [each for each in outputs if each.sampled == (scenario.mode != "greedy")]
    seeds = 1 if scenario.mode == "greedy" else seeds
    for seed in range(seeds):
        for start in range(0, len(outputs), size):
            run_batch(scenario, outputs[start : start + size], clock, 1000 * seed + start)
    return seeds * sum(len(each.logits["target"]) - 1 for each in outputs) / clock.time
