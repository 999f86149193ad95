"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318) over a changing batch: draft, score, verify, commit."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.hf import compat
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.runner.parallel import Target
from spec_plugins.runner.prefill import Prefill
from spec_plugins.spec_decode import verification
from spec_plugins.spec_decode.proposer import Proposer
from spec_plugins.spec_decode.tree import Tree
from spec_plugins.spec_decode.verification import Trees, VerifyStrategy
from spec_plugins.stats import Speculation, timed
from spec_plugins.utils.transfers import Downloads


class Engine:
    """Serves one thread. Between steps, the target's cache holds every token of a running request but its last.

    After `step` has raised, only `close` may be called.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        proposer: Proposer,
        target: Target,
        stats: Speculation,
        remembers: bool,
    ) -> None:
        """If it `remembers`, a request that ends goes into the prefix cache."""
        self.plan, self.stats, self.scheduler, self.proposer, self._remembers = (
            plan,
            stats,
            scheduler,
            proposer,
            remembers,
        )
        self.target: Any = target  # only a `LiveTarget` reads prompts, as `add` needs
        self._num_layers = 0  # of the target's hidden states, once a prefill has returned them

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.prefilling or self.scheduler.running)

    def add(self, request: Request) -> None:
        """Queue `request`. Later steps prefill it, as soon as the plan lets it join and a slot is free."""
        if request.finish_reason or request.slot >= 0 or request in self.scheduler.waiting:
            raise ValueError("A request can be added only once, and not after it was aborted.")
        self.scheduler.waiting.append(request)

    @torch.no_grad()
    def add_prefilled(self, requests: Sequence[Request], prefill: Prefill) -> None:
        """Start the rows of `prefill`, which the target has in the requests' slots, and sample their first tokens."""
        for request in requests:
            self.scheduler.start(request)
        self.stats.target_passes += 1
        for request in requests:
            self.proposer.add(request, prefill, self.target)
        last_states = prefill.hidden_states[-1] if prefill.hidden_states else ()
        self._num_layers = max(self._num_layers, len(last_states))
        spans = {request.slot: slice(row, row + 1) for row, request in enumerate(requests)}
        output = ForwardOutput(prefill.logits, spans, dict(enumerate(each[..., -1, :] for each in last_states)))
        trees = {request: Tree(-1) for request in requests}
        strategy: VerifyStrategy = verification.Sequential(trees, output, self.scheduler.process_logits)
        if self.plan.allows(Feature.DEVICE_VERIFY):
            strategy = self._strategy(trees, output, Downloads())
        self._verify(strategy, requests, trees, output)
        self.scheduler.end_round()
        for request in requests:
            self.proposer.extend_ids(request, 0)

    @torch.no_grad()
    def abort(self, request: Request) -> None:
        """End `request` now, wherever it is. It keeps the tokens that it has."""
        request.finish_reason = request.finish_reason or "abort"
        if request in self.scheduler.waiting:
            self.scheduler.waiting.remove(request)
        elif request in self.scheduler.prefilling:
            self._drop_prompt(request)
        elif request in self.scheduler.running:
            self._remove([request], is_intact=True)

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Read a chunk of the prompts, and run one round for the running requests. Return those that have finished."""
        finished = self._read_prompts() + self._remove_finished()
        if groups := self.scheduler.schedule():
            self._run_round(groups)
        return finished + self._remove_finished()

    def close(self) -> None:
        """Abort every request."""
        scheduler = self.scheduler
        for request in [*scheduler.waiting, *scheduler.prefilling]:
            self.abort(request)
        for request in scheduler.running:
            request.finish_reason = request.finish_reason or "abort"
        if scheduler.running:
            self._remove(scheduler.running, is_intact=False)

    def _read_prompts(self) -> list[Request]:
        """Return the requests whose prompts have failed."""
        scheduler, failed = self.scheduler, []
        capacity = scheduler.max_num_seqs if self.plan.allows(Feature.JOIN) else 1
        while scheduler.can_admit(capacity):
            scheduler.admit(request := scheduler.waiting.popleft())
            inputs, request.num_cached = request.inputs, request.inputs.ids.shape[1]  # less what will be read
            config = compat.without_tensors(inputs.generation_config)
            self.target.add_prompt(request.slot, inputs.ids, dict(inputs.model_kwargs), config, request.scope)
            inputs.model_kwargs.clear()  # or a finished request would hold its prompt's cache
        budget = scheduler.prefill_budget
        while scheduler.prefilling and budget > 0:
            request = scheduler.next_to_prefill(self.target.num_unread)
            try:
                with timed(self.stats, "prompt"):
                    count, prefill = self.target.read_prompt(request.slot, budget)
            except Exception as error:
                scheduler.fail([request], error)
                self._drop_prompt(request)
                failed.append(request)
                continue
            budget, request.num_cached = budget - count, request.num_cached - count
            scheduler.num_prefilled += count
            if prefill is not None:
                self.stats.cached_tokens += request.num_cached
                self.target.join(request.slot)
                self.add_prefilled([request], prefill)
                if scheduler.prefilling:  # they may start alike, as the choices of one request do
                    self._remember(request)
        return failed

    def _drop_prompt(self, request: Request) -> None:
        del self.scheduler.prefilling[request]
        self.target.drop_prompt(request.slot)

    def _run_round(self, groups: Sequence[Sequence[Request]]) -> None:
        scheduler, target, stats = self.scheduler, self.target, self.stats
        with timed(stats, "draft"):
            deepest = target.max_query_len - 1
            depths = {each: max(0, min(deepest, scheduler.max_draft_len(each))) for group in groups for each in group}
            drafts = self.proposer.propose(depths, target.batch_size, grouped=len(groups) < len(depths))
            trees = drafts.trees
        with timed(stats, "score"):
            output, downloads = target.forward(self._forward_batch(trees)), Downloads()
            self.proposer.prefetch(drafts, output, downloads)
            strategy = self._strategy(trees, output, downloads)
            stats.target_passes += 1
        with timed(stats, "verify"):
            for group in groups:
                self._verify(strategy, group, trees, output)
            scheduler.end_round()
            target.commit_accepted_path({request.slot: tree.path for request, tree in trees.items()})
            lengths = {request.slot: len(request.output_ids) - 1 for request in scheduler.running}
            target.truncate(lengths, scheduler.num_committed)
        with timed(stats, "draft"):
            self.proposer.update(drafts, output)

    def _forward_batch(self, trees: Trees) -> ForwardBatch:
        layers = self.proposer.layers
        if any(request.params.output_hidden_states for request in trees):
            layers = sorted({*layers, *range(self._num_layers)})
        tokens = {request.slot: [node.token for node in tree.nodes] for request, tree in trees.items()}
        parents = {request.slot: tree.parents for request, tree in trees.items() if not tree.is_chain}
        return ForwardBatch(tokens, parents, layers=layers)

    def _strategy(self, trees: Trees, output: ForwardOutput, downloads: Downloads) -> VerifyStrategy:
        process = self.scheduler.process_logits
        return verification.strategy_for(self.plan, trees, output, process, downloads, self.target.batch_size)

    def _verify(self, strategy: VerifyStrategy, group: Sequence[Request], trees: Trees, output: ForwardOutput) -> None:
        """Emit tokens from the root down, up to the first that a tree does not hold: a recovered or a bonus token."""
        for request in group:
            request.num_passes += request.forced_token is None
        try:
            while True:
                verification.emit(strategy, group, trees, output)
                self.scheduler.update(group)
                if not all(trees[request].current and self.scheduler.can_advance(request) for request in group):
                    return
        except Exception as error:
            self.scheduler.fail(group, error)

    def _remember(self, request: Request) -> None:
        if self._remembers and request.error is None:
            features = {layer: torch.cat(parts) for layer, parts in request.features.items()}
            self.target.remember(request.slot, request.prompt_ids, features)

    def _remove_finished(self) -> list[Request]:
        if finished := [request for request in self.scheduler.running if request.finish_reason]:
            self._remove(finished, is_intact=True)
        return finished

    def _remove(self, requests: Sequence[Request], is_intact: bool) -> None:
        """Free all that `requests` hold, even if a drafter raises. The cache may be the caller's, so it goes first.

        A round that was interrupted may have left the caches anyhow, and then nothing of them is kept.
        """
        for request in requests if is_intact else ():
            self._remember(request)
        for request in requests:
            request.features = {}
        scheduler = self.scheduler
        scheduler.running = [request for request in scheduler.running if request not in requests]
        with ExitStack() as stack:
            stack.callback(self.proposer.remove, requests, is_intact)
            if not scheduler.running:
                self.target.close(scheduler.num_committed)
            elif self.plan.allows(Feature.LEAVE):
                self.target.free([request.slot for request in requests])
