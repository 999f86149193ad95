"""Speculative sampling (Chen et al. 2023, arXiv 2302.01318) over a changing batch: draft, score, verify, commit."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch

from spec_plugins.engine.scheduler import Scheduler
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardBatch, ForwardOutput
from spec_plugins.spec_decode import verification
from spec_plugins.spec_decode.proposer import Proposer
from spec_plugins.spec_decode.tree import Tree
from spec_plugins.spec_decode.verification import Trees, VerifyStrategy
from spec_plugins.stats import Speculation, timed
from spec_plugins.target import Chunk, PromptOutputs, Target
from spec_plugins.utils.transfers import Downloads

Groups = Sequence[Sequence[Request]]  # the requests of a group emit their tokens in lockstep; most groups have one


class Engine:
    """Serves one thread. Between steps, the target's KV cache holds every token of a running request but its last.

    After `step` has raised, only `close` may be called.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        scheduler: Scheduler,
        proposer: Proposer,
        target: Target,
        pool: BlockPool,
        stats: Speculation,
        layers: Sequence[int] = (),
    ) -> None:
        """`layers` are the target's hidden states that each pass returns."""
        self.plan = plan
        self.scheduler = scheduler
        self.proposer = proposer
        self.target = target
        self.pool = pool
        self.stats = stats
        self._layers = layers

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.admitted)

    def add(self, request: Request) -> None:
        """Queue `request`. Later steps prefill it, as soon as it has a slot and memory."""
        if request.finish_reason or request.slot >= 0 or request in self.scheduler.waiting:
            raise ValueError("A request can be added only once, and not after it was aborted.")
        self.scheduler.waiting.append(request)

    @torch.no_grad()
    def finish_prefills(self, outputs: PromptOutputs) -> None:
        """Run the admitted requests whose prompts the target has read, and sample the first token of each new one."""
        scheduler = self.scheduler
        prefilled = [request for request in scheduler.admitted if request.slot in outputs]
        for request in prefilled:
            scheduler.start(request)
        requests = [request for request in prefilled if not request.output_ids]  # the others were preempted
        if not requests:
            return
        for request in requests:
            self.stats.cached_tokens += request.usage.num_cached
            request.prompt_logprobs = outputs[request.slot].logprobs
            self.proposer.add(request, outputs[request.slot])
        spans = {request.slot: slice(row, row + 1) for row, request in enumerate(requests)}
        output = ForwardOutput(torch.stack([outputs[slot].logits for slot in spans]), spans)
        trees = {request: Tree(-1) for request in requests}  # a dummy root and no draft, so each emits one token
        if self.plan.allows(Feature.DEVICE_VERIFY):
            strategy = self._strategy(trees, output, Downloads())
        else:
            strategy = verification.Sequential(trees, output, scheduler.process_logits)
        for group in [requests] if scheduler.ends_together else [[request] for request in requests]:
            self._verify(strategy, group, trees, output)
        scheduler.end_round()
        for request in requests:
            self.proposer.extend_ids(request, start=0)

    @torch.no_grad()
    def abort(self, request: Request) -> None:
        """End `request` now, wherever it is. It keeps the tokens that it has."""
        request.finish_reason = request.finish_reason or "abort"
        if request in self.scheduler.waiting:
            self.scheduler.waiting.remove(request)
        elif request in self.scheduler.admitted:
            self._remove([request], is_intact=True)

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Prefill a chunk of the prompts, and run one round for the running requests. Return the finished ones."""
        scheduler = self.scheduler
        finished = self._remove_finished()
        if self.target.is_paged:  # one pass holds the round and the chunks; the round reserves its memory first
            groups = scheduler.schedule()
            chunks = scheduler.schedule_prefills()
        else:  # each prompt has a pass of its own, and may then join this step's round
            for request, chunk in scheduler.schedule_prefills().items():
                self._prefill_alone(request, chunk)
            finished += self._remove_finished()
            groups = scheduler.schedule()
            chunks = {}
        if groups:
            self._run_round(groups, chunks)
        elif chunks:
            self.finish_prefills(self._prefill(chunks))
        return finished + self._remove_finished()

    def close(self) -> None:
        """Abort every request, and free the KV cache."""
        scheduler = self.scheduler
        for request in [*scheduler.waiting, *scheduler.admitted]:
            request.finish_reason = request.finish_reason or "abort"
        scheduler.waiting.clear()
        try:
            if scheduler.admitted:
                self._remove(list(scheduler.admitted), is_intact=False)
        finally:
            self.target.close(scheduler.num_committed)

    def _prefill(self, chunks: Mapping[Request, Chunk]) -> PromptOutputs:
        with timed(self.stats, "prompt"):
            _, outputs = self.target.forward(ForwardBatch({}, layers=self._layers), _by_slot(chunks))
        if outputs:  # a prefill counts as one pass, at its last chunk
            self.stats.target_passes += 1
        return outputs

    def _prefill_alone(self, request: Request, chunk: Chunk) -> None:
        """The model's own code reads this prompt, and may fail on it."""
        try:
            outputs = self._prefill({request: chunk})
        except Exception as error:
            self.scheduler.fail([request], error)
        else:
            self.finish_prefills(outputs)

    def _run_round(self, groups: Groups, chunks: Mapping[Request, Chunk]) -> None:
        scheduler = self.scheduler
        target = self.target
        stats = self.stats
        with timed(stats, "draft"):
            deepest = target.max_query_len - 1
            requests = [request for group in groups for request in group]
            depths = {request: max(0, min(deepest, scheduler.max_draft_len(request))) for request in requests}
            drafts = self.proposer.propose(depths, target.batch_size, grouped=len(groups) < len(requests))
            trees = drafts.trees
        with timed(stats, "score"):
            output, prompt_outputs = target.forward(self._forward_batch(trees), _by_slot(chunks))
            downloads = Downloads()
            self.proposer.prefetch(drafts, output, downloads)
            strategy = self._strategy(trees, output, downloads)
            stats.target_passes += 1
        with timed(stats, "verify"):
            for group in groups:
                self._verify(strategy, group, trees, output)
            scheduler.end_round()
            paths = {request.slot: tree.path for request, tree in trees.items()}
            lengths = {request.slot: request.cache_length for request in scheduler.running}
            target.commit(paths, lengths, scheduler.num_committed)
        with timed(stats, "draft"):
            self.proposer.update(drafts, output)
        if prompt_outputs:
            self.finish_prefills(prompt_outputs)

    def _forward_batch(self, trees: Trees) -> ForwardBatch:
        tokens = {request.slot: [node.token for node in tree.nodes] for request, tree in trees.items()}
        parents = {request.slot: tree.parents for request, tree in trees.items() if not tree.is_chain}
        return ForwardBatch(tokens, parents, layers=self._layers)

    def _strategy(self, trees: Trees, output: ForwardOutput, downloads: Downloads) -> VerifyStrategy:
        process = self.scheduler.process_logits
        return verification.strategy_for(self.plan, trees, output, process, downloads, self.target.batch_size)

    def _verify(self, strategy: VerifyStrategy, group: Sequence[Request], trees: Trees, output: ForwardOutput) -> None:
        """Emit tokens from the root down, up to the first that a tree does not hold: a recovered or a bonus token."""
        for request in group:
            if request.forced_token is None:  # or the request has stopped, and is only fed padding
                request.usage.num_passes += 1
        try:
            while True:
                verification.emit(strategy, group, trees, output)
                self.scheduler.update(group)
                has_left_draft = any(trees[request].current is None for request in group)
                if has_left_draft or not all(map(self.scheduler.can_advance, group)):
                    return
        except Exception as error:
            self.scheduler.fail(group, error)

    def _remove_finished(self) -> list[Request]:
        finished = [request for request in self.scheduler.admitted if request.finish_reason]
        if finished:
            self._remove(finished, is_intact=True)
        return finished

    def _remove(self, requests: Sequence[Request], is_intact: bool) -> None:
        """Free all that `requests` hold, even if a drafter raises.

        An interrupted round leaves the KV caches in an unknown state. They are then not intact, and none of what they
        hold goes into the prefix cache.
        """
        self.scheduler.remove(requests)
        with ExitStack() as stack:
            stack.callback(self.proposer.remove, requests, is_intact)
            self.target.free([request.slot for request in requests], is_intact)


def _by_slot(chunks: Mapping[Request, Chunk]) -> dict[int, Chunk]:
    return {request.slot: chunk for request, chunk in chunks.items()}
