"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318) over a changing batch: draft, score, verify, commit."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.runner.parallel import Target
from spec_plugins.runner.prefill import ModelInputs, Prefill
from spec_plugins.spec_decode import verification
from spec_plugins.spec_decode.proposer import Proposer
from spec_plugins.spec_decode.tree import Tree
from spec_plugins.spec_decode.verification import Trees, VerifyStrategy
from spec_plugins.stats import Speculation, timed

MakeTarget = Callable[[Sequence[int], Prefill], Target]  # starts a batch in the given slots


class Engine:
    """Serves one thread. Between steps, the target's cache holds every token of a running request but its last.

    After `step` has raised, only `close` may be called.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        proposer: Proposer,
        prefill: Callable[[ModelInputs, bool], Prefill],
        make_target: MakeTarget,
        stats: Speculation,
    ) -> None:
        """`prefill` is told whether hidden states are needed."""
        self.plan, self.stats = plan, stats
        self._scheduler, self._proposer, self._prefill, self._make_target = scheduler, proposer, prefill, make_target
        self._target: Target | None = None  # while any request runs
        self._num_layers = 0  # of the target's hidden states, once a prefill has returned them

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def add(self, request: Request) -> None:
        """Queue `request`. A later step prefills it, as soon as the plan lets it join and a slot is free."""
        if request.finish_reason or request.output_ids or request in self._scheduler.waiting:
            raise ValueError("A request can be added only once, and not after it was aborted.")
        self._scheduler.waiting.append(request)

    @torch.no_grad()
    def add_prefilled(self, requests: Sequence[Request], prefill: Prefill) -> None:
        """Start the rows of `prefill` at once, and sample their first tokens."""
        for request in requests:
            self._scheduler.start(request)
        slots = [request.slot for request in requests]
        if self._target is None:
            self._target = self._make_target(slots, prefill)
        else:
            self._target.allocate(slots, prefill)
        self.stats.target_passes += 1
        for request in requests:
            self._proposer.add(request, prefill, self._target)
        last_states = prefill.hidden_states[-1] if prefill.hidden_states else ()
        self._num_layers = max(self._num_layers, len(last_states))
        spans = {slot: slice(row, row + 1) for row, slot in enumerate(slots)}
        output = ForwardOutput(prefill.logits, spans, dict(enumerate(each[..., -1, :] for each in last_states)))
        trees = {request: Tree(-1) for request in requests}
        self._verify(verification.Sequential(trees, output, self._scheduler.process_logits), requests, trees, output)
        self._scheduler.end_round()
        for request in requests:
            self._proposer.extend_ids(request, 0)

    def abort(self, request: Request) -> None:
        """End `request` now, whether it waits or runs. It keeps the tokens that it has."""
        request.finish_reason = request.finish_reason or "abort"
        if request in self._scheduler.waiting:
            self._scheduler.waiting.remove(request)
        elif request in self._scheduler.running:
            self._remove([request])

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Prefill the requests that can start, and run one round for all. Return the requests that have finished."""
        scheduler = self._scheduler
        while scheduler.waiting and len(scheduler.running) < self._capacity:
            request = scheduler.waiting.popleft()
            with timed(self.stats, "prompt"):
                prefill = self._prefill(
                    request.inputs, request.params.output_hidden_states or bool(self._proposer.layers)
                )
            self.add_prefilled([request], prefill)
            request.inputs.model_kwargs.clear()  # or a finished request would hold its prompt's cache
        finished = self._remove_finished()
        if groups := scheduler.schedule():
            self._run_round(groups)
        return finished + self._remove_finished()

    def close(self) -> None:
        """Abort every request."""
        requests = [*self._scheduler.waiting, *self._scheduler.running]
        self._scheduler.waiting.clear()
        for request in requests:
            request.finish_reason = request.finish_reason or "abort"
        self._remove_finished()

    @property
    def _capacity(self) -> int:
        return self._scheduler.max_num_seqs if self.plan.allows(Feature.JOIN) else 1

    def _run_round(self, groups: Sequence[Sequence[Request]]) -> None:
        scheduler, target, stats = self._scheduler, self._target, self.stats
        assert target is not None
        with timed(stats, "draft"):
            deepest = target.max_query_len - 1
            depths = {each: max(0, min(deepest, scheduler.max_draft_len(each))) for group in groups for each in group}
            drafts = self._proposer.propose(depths, target.batch_size, grouped=len(groups) < len(depths))
            trees = drafts.trees
        with timed(stats, "score"):
            output = target.forward(self._forward_batch(trees))
            strategy = verification.strategy_for(self.plan, trees, output, scheduler.process_logits, target.batch_size)
            stats.target_passes += 1
        with timed(stats, "verify"):
            for group in groups:
                self._verify(strategy, group, trees, output)
            scheduler.end_round()
            target.commit_accepted_path({request.slot: tree.path for request, tree in trees.items()})
            lengths = {request.slot: len(request.output_ids) - 1 for request in scheduler.running}
            target.truncate(lengths, scheduler.num_committed)
        with timed(stats, "draft"):
            self._proposer.update(drafts, output)

    def _forward_batch(self, trees: Trees) -> ForwardBatch:
        layers = self._proposer.layers
        if any(request.params.output_hidden_states for request in trees):
            layers = sorted({*layers, *range(self._num_layers)})
        tokens = {request.slot: [node.input_token for node in tree.nodes] for request, tree in trees.items()}
        parents = {request.slot: tree.parents for request, tree in trees.items() if not tree.is_chain}
        return ForwardBatch(tokens, parents, layers=layers)

    def _verify(self, strategy: VerifyStrategy, group: Sequence[Request], trees: Trees, output: ForwardOutput) -> None:
        """Emit tokens from the root down, up to the first that a tree does not hold: a recovered or a bonus token."""
        for request in group:
            request.num_passes += request.forced_token is None
        while True:
            verification.emit(strategy, group, trees, output)
            self._scheduler.update(group)
            if not all(trees[request].current and self._scheduler.can_advance(request) for request in group):
                return

    def _remove_finished(self) -> list[Request]:
        if finished := [request for request in self._scheduler.running if request.finish_reason]:
            self._remove(finished)
        return finished

    def _remove(self, requests: Sequence[Request]) -> None:
        """Free all that `requests` hold, even if a drafter raises. The cache may be the caller's, so it goes first."""
        scheduler, target = self._scheduler, self._target
        scheduler.running = [request for request in scheduler.running if request not in requests]
        with ExitStack() as stack:
            stack.callback(self._proposer.remove, requests)
            if target is not None and not scheduler.running:
                self._target = None
                target.close(scheduler.num_committed)
            elif target is not None and self.plan.allows(Feature.LEAVE):
                target.free([request.slot for request in requests])
