"""The boundary between the engine and the drafters: whatever they do, the engine gets a valid tree for each request."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from typing import Any

from torch import Tensor

from spec_plugins.api.drafter import Feedback, Scored
from spec_plugins.config import MAX_DRAFT_TOKENS
from spec_plugins.plan import ExecutionPlan, Feature
from spec_plugins.request import Request
from spec_plugins.runner.interface import ForwardOutput
from spec_plugins.spec_decode import exactness, features
from spec_plugins.spec_decode.acceptance import AcceptanceEstimator
from spec_plugins.spec_decode.draft_runners import DraftRunners
from spec_plugins.spec_decode.draft_step import DraftContext, DraftStep
from spec_plugins.spec_decode.policy import DraftPolicy, Paths
from spec_plugins.spec_decode.sampler import Vocabulary
from spec_plugins.spec_decode.tree import Node, Tree
from spec_plugins.stats import Speculation, Tally, count_token
from spec_plugins.target import PromptOutput
from spec_plugins.utils.transfers import Downloads

_SCAFFOLD = "scaffold"  # stands for a drafter's name in the statistics


@dataclass
class Drafts:
    """One round's trees."""

    trees: dict[Request, Tree] = field(default_factory=dict)
    lengths: dict[Request, int] = field(default_factory=dict)  # the output so far of each request that is not forced
    drafters_ran: bool = False
    cost: float = 0.0  # of drafting, in target steps
    top: list[Callable[[], Tensor]] = field(default_factory=list)  # the pass's highest logits, and their tokens


class Proposer:
    def __init__(
        self,
        policy: DraftPolicy,
        plan: ExecutionPlan,
        vocabulary: Vocabulary,
        runners: DraftRunners,
        isolation: AbstractContextManager[Any],
        stats: Speculation,
    ) -> None:
        """The drafters' own code runs inside `isolation`."""
        self._policy = policy
        self._plan = plan
        self._vocabulary = vocabulary
        self._drafters = policy.drafters
        self._runners = runners
        self._isolation = isolation
        self._stats = stats
        self._scaffold_estimator = AcceptanceEstimator(_SCAFFOLD, expected=0.96, bias=0.0)
        for drafter in self._drafters:
            stats.by_drafter.setdefault(drafter.name, Tally())

    @property
    def failures(self) -> list[str]:
        return [drafter.failure_warning for drafter in self._drafters if drafter.failure]

    def add(self, request: Request, output: PromptOutput) -> None:
        """Give a request that was just prefilled its drafter states."""
        request.drafting.token_ids = list(request.prompt_ids)
        self._runners.add(request)
        with self._isolation:
            for drafter in self._drafters:
                drafter.states.assign(request).on_prefill(features.of_prompt(request, output, drafter.layers))

    def extend_ids(self, request: Request, start: int) -> None:
        """Pass the output from `start` on to the drafters' copy."""
        request.drafting.token_ids += request.output_ids[start : len(request.origins)]

    def remove(self, requests: Sequence[Request], is_intact: bool) -> None:
        """Unless the draft models' caches are known to be intact, none of them goes into the prefix cache."""
        with self._isolation, ExitStack() as stack:
            for request, drafter in product(requests, self._drafters):
                stack.callback(drafter.states.release, request)
            if is_intact:
                self._runners.remember({request.slot for request in requests})
            keeps_shapes = self._plan.allows(Feature.STATIC) and not self._plan.allows(Feature.LEAVE)
            self._runners.remove({request.slot for request in requests}, free_rows=not keeps_shapes)

    def propose(self, max_depths: Mapping[Request, int], batch_size: int, grouped: bool) -> Drafts:
        """Return a tree for each request, at most its `max_depths` deep. A forced request gets a chain of its token."""
        trees = {request: Tree(request.output_ids[-1]) for request in max_depths if request.forced_token is None}
        drafts = Drafts(dict(trees), {request: len(request.output_ids) for request in trees})
        max_draft_len = self._policy.begin_round(list(trees), batch_size, grouped) if trees else 0
        drafts.drafters_ran = max_draft_len > 0 and not self._policy.is_resting
        if depths := {request: depth for request in trees if (depth := min(max_depths[request], max_draft_len))}:
            branches, on_device = map(self._plan.allows, (Feature.TREES, Feature.DEVICE_DRAFT))
            context = DraftContext(self._policy, self._vocabulary, max_draft_len, branches, on_device, grouped)
            scaffolds = {request: self._scaffold(request, trees[request], depth) for request, depth in depths.items()}
            if drafts.drafters_ran:
                with self._isolation:
                    drafts.cost = self._grow(context, scaffolds, depths)
            rankings = [tree.rank(branches, max_draft_len, depths.get(request, 0)) for request, tree in trees.items()]
            exactness.schedule(trees, rankings, self._policy, grouped)
        draft_len = max((len(tree.nodes) - 1 for tree in trees.values()), default=MAX_DRAFT_TOKENS)
        for request, max_depth in max_depths.items():
            if request.forced_token is not None:
                chain = [request.forced_token] * min(max_depth, draft_len)
                drafts.trees[request] = Tree(request.output_ids[-1], chain)
        return drafts

    def prefetch(self, drafts: Drafts, output: ForwardOutput, downloads: Downloads) -> None:
        """Have the top logits that the drafters will read come to the host along with the verifier's choices."""
        count = max((drafter.declared.num_top_logits for drafter in self._drafters), default=0)
        if count and drafts.drafters_ran:
            drafts.top = list(map(downloads.add, output.logits.topk(min(count, output.logits.shape[-1]))))

    def update(self, drafts: Drafts, output: ForwardOutput) -> None:
        """Tell the policy, the statistics and the drafters how a round was verified."""
        if not (trees := {request: drafts.trees[request] for request in drafts.lengths}):
            return
        draft_len = max(len(tree.nodes) for tree in trees.values()) - 1
        self._policy.update({request: len(tree.emitted) for request, tree in trees.items()}, draft_len, drafts.cost)
        for drafter in self._drafters:
            drafter.idle_rounds += 1
            drafter.acceptance.age()
        for request, tree in trees.items():
            request.usage.num_drafted += len(tree.nodes) - 1
            if tree.root.children:
                self._count_acceptance(tree, len(trees))
            with self._isolation:
                self._notify(request, tree, drafts, output)

    def _scaffold(self, request: Request, tree: Tree, max_depth: int) -> list[Node]:
        """Start the tree with the request's scaffold, which is verified whatever it costs. Return its path."""
        path = [tree.root]
        estimator = self._scaffold_estimator
        try:
            tokens = request.scaffold()[:max_depth] if request.scaffold else ()
        except Exception:  # it only spares passes, and must fail no request
            request.scaffold = None
            tokens = ()
        for token in takewhile(self._vocabulary.allows, tokens):
            self._stats.by_drafter.setdefault(_SCAFFOLD, Tally())
            node = path[-1].add_candidate(token, estimator, estimator.default_evidence)
            path[-1].must_verify = node
            path.append(node)
        return path

    def _grow(self, context: DraftContext, scaffolds: Paths, depths: Mapping[Request, int]) -> float:
        """Run the free drafters, then one costly one, which those before it may help. Return the cost.

        A free drafter that looks ahead starts where a request's scaffold ends. The others start at the root, and
        their tokens merge with the scaffold's.
        """
        roots = {request: path[:1] for request, path in scaffolds.items()}
        tips = {request: path for request, path in scaffolds.items() if path[-1].depth < depths[request]}
        cost = 0.0
        costly = [drafter for drafter in self._drafters if not drafter.is_free]
        may_help = len(roots) == 1 and not context.on_device  # a batch fills a drafter's steps by itself
        for index, drafter in enumerate(self._drafters):
            earlier = self._drafters[:index] if may_help else ()
            drafter.helpers = [
                other for other in earlier if other.declared.looks_ahead and not other.declared.round_cost
            ]
            if drafter.is_free and (paths := tips if drafter.declared.looks_ahead else roots):
                DraftStep(context, drafter, paths, depths, leads=not costly).run()
        for drafter in self._policy.choose_drafters(costly, roots, max(depths.values())) if costly else ():
            step = DraftStep(context, drafter, roots, depths, leads=True)
            proposed = step.run()
            cost += step.cost
            if proposed:
                break
        return cost

    def _count_acceptance(self, tree: Tree, batch_size: int) -> None:
        accepted = set(tree.accepted)
        for node in tree.nodes[1:]:
            if node.evidence:
                count_token(self._stats, _surest_drafter(node), node.depth - 1, node in accepted)
        for node, token in tree.emitted:
            for drafter in self._drafters:
                drafter.update_acceptance(node, token)
            node.update_estimators(token, batch_size)

    def _notify(self, request: Request, tree: Tree, drafts: Drafts, output: ForwardOutput) -> None:
        """Call the states' hooks. A request's last round gets only `on_accept`."""
        start = drafts.lengths[request]
        slot = request.slot
        states = [(drafter, request.drafting.states[drafter.name]) for drafter in self._drafters]
        continues = request.finish_reason is None and request.forced_token is None
        if continues and drafts.drafters_ran and (readers := [state for _, state in states if state.reads_logits]):
            tokens = [node.token for node in tree.nodes]
            logits = output.logits_of(slot)
            scored = Scored(
                before=request.drafting.token_ids[:-1], tokens=tokens, parents=tree.parents, logits=logits, row=slot
            )
            for state in readers:
                top = [read()[output.spans[slot], : state.num_top_logits] for read in drafts.top]
                state.learn(replace(scored, top_logits=top[0], top_tokens=top[1]) if state.num_top_logits else scored)
        self.extend_ids(request, start)
        count = len(request.origins) - start  # a client may have dropped the round's last tokens
        for drafter, state in states:
            if count > 0:
                state.on_accept(features.of_accepted_path(request, tree, count, output, drafter.layers))
            drafted, accepted = (sum(map(drafter.has_proposed, nodes)) for nodes in (tree.nodes, tree.accepted))
            tally = request.usage.by_drafter.setdefault(drafter.name, Tally())
            tally.drafted = tally.drafted + drafted
            tally.accepted = tally.accepted + accepted
            if continues:
                counts = {"drafted": drafted, "accepted": accepted}
                state.observe(Feedback(tokens=request.drafting.token_ids, **counts, row=slot, scope=request.scope))


def _surest_drafter(node: Node) -> str:
    return max(node.evidence, key=lambda estimator: estimator.odds(node.evidence[estimator])).drafter
