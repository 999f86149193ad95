"""Ask one drafter for its proposals, and add them to the round's trees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spec_plugins.api.drafter import BatchSampler, DraftRequest, DraftState
from spec_plugins.errors import ForwardError, PluginError
from spec_plugins.request import Request
from spec_plugins.spec_decode import exactness
from spec_plugins.spec_decode.drafter_slot import MAX_GUESS, DrafterSlot
from spec_plugins.spec_decode.policy import DraftPolicy, Paths, lookahead
from spec_plugins.spec_decode.proposals import add_proposal
from spec_plugins.spec_decode.sampler import DraftSampler, Vocabulary
from spec_plugins.spec_decode.tree import path_probability


@dataclass(frozen=True)
class DraftContext:
    """The settings that all `DraftStep`s of one round share."""

    policy: DraftPolicy
    vocabulary: Vocabulary
    max_draft_len: int  # nodes in a tree, without its root
    allow_branches: bool
    on_device: bool  # draws stay on the device until a draft is whole
    grouped: bool  # one rejection ends the round for all requests


class DraftStep:
    """One drafter's proposals at the end of `paths`: for the target, or as a guess for a costlier `reader`."""

    def __init__(
        self,
        context: DraftContext,
        drafter: DrafterSlot,
        paths: Paths,
        max_depths: Mapping[Request, int],
        leads: bool = False,
        reader: DrafterSlot | None = None,
    ) -> None:
        self._context = context
        self._paths = paths
        self._max_depths = max_depths
        self._reader = reader
        self.drafter = drafter
        self.vocabulary = context.vocabulary
        self.on_device = context.on_device
        self.leads = leads and exactness.may_lead(paths)  # only a leading drafter draws at random
        self.keeps_greedy_draws = context.policy.verifies_every_draw or context.grouped
        self.num_alternatives = context.policy.num_alternatives if context.allow_branches else 0
        self.cost = 0.0  # in target steps, including the cost of the drafter's helpers
        self.device_sampler: BatchSampler | None = None  # set while its draws are not in the trees yet
        self._decisions: dict[int, bool] = {}  # the answer of `wants_more` for all requests, by the number of draws
        self._samplers = {
            request: DraftSampler(self, request, path, min(context.max_draft_len, max_depths[request] - path[-1].depth))
            for request, path in paths.items()
        }

    def run(self) -> bool:
        """Return whether the drafter proposed anything."""
        drafter = self.drafter
        asked = {request: self._draft_request(sampler) for request, sampler in self._samplers.items()}
        proposals = self._ask(asked)
        self.finish_device_draws()
        for request, proposal in proposals.items():
            add_proposal(proposal, drafter.proposal_estimator, self._samplers[request], asked[request].max_tokens)
        self._count_costs()
        self._samplers = {}  # breaks the cycle through this step, which would hold every `draft_probs`
        return any(drafter.has_proposed(child) for path in self._paths.values() for child in path[-1].children)

    def wants_more(self, sampler: DraftSampler) -> bool:
        num_drawn = len(sampler.drawn)
        if not num_drawn and not (self.drafter.is_free and sampler.must_verify):
            return True  # the policy chose the drafter for this first draw, or the draw is free and may be dropped
        if self._reader is not None:
            return lookahead.is_profitable(self._reader, path_probability(sampler.path[-num_drawn - 1 :]), self.drafter)
        if num_drawn not in self._decisions:
            paths = {request: peer.path for request, peer in self._samplers.items()}
            max_depth = max(self._max_depths.values())
            prepaid = sampler.pending_guess is not None
            self._decisions[num_drawn] = self._context.policy.wants_more(
                self.drafter, paths, num_drawn, max_depth, prepaid
            )
        return self._decisions[num_drawn]

    def num_device_draws(self) -> int:
        """Return how many more tokens to draw on the device, where the host sees none until the last is drawn."""
        paths = {request: sampler.path for request, sampler in self._samplers.items()}
        num_drawn = max(len(sampler.drawn) for sampler in self._samplers.values())
        limit = max(sampler.max_tokens for sampler in self._samplers.values())
        return self._context.policy.num_draws(self.drafter, paths, num_drawn, limit)

    def finish_device_draws(self) -> None:
        """Put pending device draws in the trees, even if the drafter never calls `finish`: a draw is binding."""
        if self.device_sampler is not None:
            self.device_sampler.finish()

    def guess(self, sampler: DraftSampler) -> list[int]:
        drafter = self.drafter
        if not drafter.helpers:
            return []
        request = sampler.request
        tip = sampler.path[-1]
        max_tokens = min(MAX_GUESS, sampler.max_tokens - len(sampler.drawn) - 1)
        helper = drafter.costly_helper
        if helper is not None and max_tokens > 0 and lookahead.is_profitable(drafter, 1.0, helper):
            max_depths = {request: tip.depth + max_tokens}
            step = DraftStep(self._context, helper, {request: sampler.path}, max_depths, reader=drafter)
            step.run()
            self.cost += step.cost
        guess = lookahead.best_guess(drafter, tip, max_tokens)
        self.cost += len(guess) * drafter.declared.guess_cost
        return guess

    def after_draw(self, sampler: DraftSampler) -> None:
        """Have the free helpers propose what follows the draw, unless they have already."""
        request = sampler.request
        tip = sampler.path[-1]
        if tip.depth >= self._max_depths[request] or tip.token in request.params.stop_tokens:
            return
        for helper in self.drafter.helpers:
            if helper.is_free and not any(map(helper.has_proposed, tip.children)):
                DraftStep(self._context, helper, {request: sampler.path}, self._max_depths, reader=self.drafter).run()

    def _draft_request(self, sampler: DraftSampler) -> DraftRequest:
        request = sampler.request
        ahead = [node.token for node in sampler.path[1:]]
        is_tree = self._context.allow_branches and self.drafter.declared.supports_trees
        return DraftRequest(
            tokens=request.drafting.token_ids + ahead if ahead else request.drafting.token_ids,
            max_tokens=self._context.max_draft_len if is_tree else sampler.max_tokens,
            sampler=sampler,
            row=request.slot,
            source=request.encoder_input.token_ids if request.encoder_input else [],
            ahead=len(ahead),
            prediction=request.prediction,
            quotable=request.quotable,
            scope=request.scope,
        )

    def _ask(self, asked: Mapping[Request, DraftRequest]) -> dict[Request, Any]:
        """Once a drafter's forward pass has failed, it proposes nothing more. What it has drawn is still verified."""
        drafter = self.drafter
        drafter.was_asked = True
        if drafter.failure is not None:
            return {}
        by_state: dict[int, list[Request]] = {}
        for request in asked:
            by_state.setdefault(id(request.drafting.states[drafter.name]), []).append(request)
        proposals: dict[Request, Any] = {}
        try:
            for requests in by_state.values():
                state = requests[0].drafting.states[drafter.name]
                drafts = self._propose(state, [asked[request] for request in requests])
                proposals.update(zip(requests, drafts, strict=True))
        except ForwardError as error:
            drafter.failure = str(error)
        return proposals

    def _propose(self, state: DraftState, requests: list[DraftRequest]) -> Sequence[Any]:
        if not state.supports_batches:
            return [state.propose(request) for request in requests]
        proposals = state.propose_batch(requests)
        if not isinstance(proposals, Sequence) or len(proposals) != len(requests):
            raise PluginError(f"The drafter {self.drafter.name!r} must return a list with a proposal for each request.")
        return proposals

    def _count_costs(self) -> None:
        drafter = self.drafter
        declared = drafter.declared
        samplers = self._samplers.values()
        steps = max(sampler.num_steps for sampler in samplers)
        tokens = max(len(sampler.drawn) for sampler in samplers)
        if tokens or not drafter.is_free:
            drafter.idle_rounds = 0
        if drafter.is_free:
            return
        if not tokens:  # it returned ids without drawing them
            steps = tokens = max(1, *(len(list(path[-1].likeliest_chain())) for path in self._paths.values()))
        calls = 1 if declared.supports_batches else len(samplers)
        self.cost += calls * steps * declared.cost
        drafter.step_cost.add(self.cost / steps)
        drafter.tokens_per_step.add(tokens / steps)
        self.cost += calls * declared.round_cost
