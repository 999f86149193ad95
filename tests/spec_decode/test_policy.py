"""The policies on made-up costs, and the rules that no policy can break."""

from types import SimpleNamespace

import pytest
import torch
from helpers import VOCAB, Scripted, fixed, generate, tokens

from spec_plugins.runner.costs import RoundCosts
from spec_plugins.spec_decode import exactness
from spec_plugins.spec_decode.drafter_slot import DrafterSlot
from spec_plugins.spec_decode.policy import FixedPolicy
from spec_plugins.spec_decode.policy.adaptive import AdaptivePolicy
from spec_plugins.spec_decode.tree import Tree


class Request(SimpleNamespace):
    __hash__ = object.__hash__

    def __init__(self, length=1):
        inputs = SimpleNamespace(ids=torch.zeros(1, 1))
        super().__init__(output_ids=[0] * length, inputs=inputs, params=SimpleNamespace(do_sample=True))


def slot(**declared):
    return DrafterSlot("drafter", Scripted(None, **declared), None)


def adaptive(team, requests, per_token=0.1, grouped=False, ends_together=True):
    """Each further token costs a pass `per_token` of a step."""
    costs = RoundCosts(lambda rows, query_len, context: 1 + per_token * (query_len - 1), len(requests), 0)
    policy = AdaptivePolicy(team, costs, VOCAB, 100, ends_together)
    assert policy.begin_round(requests, len(requests), grouped)
    return policy


def test_the_fixed_policy_takes_all_that_it_is_offered():
    policy, request = FixedPolicy([], 4), Request()
    assert policy.begin_round([request], 1, False) == 4
    assert policy.draft_len({request: [1e-9] * 3}, at_least=0) == 3


@pytest.mark.parametrize(("per_token", "at_least", "expected"), [(0.01, 0, 4), (0.1, 0, 3), (0.6, 0, 1), (0.6, 2, 2)])
def test_a_node_is_verified_if_it_is_likelier_than_it_is_costly(per_token, at_least, expected):
    request = Request()
    assert adaptive([slot()], [request], per_token).draft_len({request: [0.9, 0.5, 0.2, 0.05]}, at_least) == expected


def test_a_batch_is_weighed_by_how_it_advances():
    slow, fast = requests = [Request(1), Request(60)]
    only_fast = {slow: [0.0], fast: [0.9]}
    assert adaptive([slot()], requests, 0.3).draft_len(only_fast, 0) == 0
    assert adaptive([slot()], requests, 0.3, ends_together=False).draft_len(only_fast, 0) == 1
    halves = {slow: [0.5], fast: [0.5]}
    assert adaptive([slot()], requests, 0.3).draft_len(halves, 0) == 1
    assert adaptive([slot()], requests, 0.3, grouped=True).draft_len(halves, 0) == 0


def test_a_batch_that_ends_together_needs_a_margin():
    requests = [Request() for _ in range(8)]
    likely = {request: [0.8] for request in requests}
    assert adaptive([slot()], requests, 0.7).draft_len(likely, 0) == 0
    assert adaptive([slot()], requests, 0.7, ends_together=False).draft_len(likely, 0) == 1


def test_a_draft_reads_no_prompts_until_the_batch_has_rows_to_spare():
    """A pass is flat up to 8 tokens, so a batch of 8 has none."""
    team, requests = [slot(cost=0, start_cost=0), slot(cost=0.05, start_cost=10)], [Request() for _ in range(8)]
    costs = RoundCosts(lambda rows, query_len, context: max(1, rows * query_len / 8), 4, 0)
    policy, chosen = AdaptivePolicy(team, costs, VOCAB, 100, ends_together=True), {}
    team[1].idle_rounds = 100  # it is due to be tried, whatever its profit
    for count in (8, 2):
        policy.begin_round(requests[:count], count, False)
        chosen[count] = policy.choose_drafters(team[1:], {each: [Tree(0).root] for each in requests[:count]}, 8)
    assert chosen == {8: [], 2: team[1:]}


@pytest.mark.parametrize(("round_cost", "winner"), [(0.05, 1), (1.5, 0)])
def test_a_block_drafter_pays_its_round_cost_once(round_cost, winner):
    team, request = [slot(cost=0.1), slot(round_cost=round_cost)], Request()
    chosen = adaptive(team, [request]).choose_drafters(team, {request: [Tree(0).root]}, 8)
    assert chosen[0] is team[winner]


class Dropping(FixedPolicy):
    def draft_len(self, probabilities, at_least):
        return 0


def drawn_chain(length):
    tree = Tree(0)
    node, estimator = tree.root, slot().draw_estimator
    for token in range(length):
        node.must_verify = node.add_candidate(token, estimator, -9)
        node = node.must_verify
    return tree


@pytest.mark.parametrize(("grouped", "scheduled"), [(False, [3, 1]), (True, [2, 2])])
def test_no_policy_can_drop_a_draw(grouped, scheduled):
    trees = {Request(): drawn_chain(3), Request(2): drawn_chain(1)}
    exactness.schedule(trees, [tree.rank(True, 8, 8) for tree in trees.values()], Dropping([], 8), grouped)
    assert [len(tree.nodes) - 1 for tree in trees.values()] == scheduled


def block_drafter(reference, drawn, right=True, **declared):
    def propose(request):
        wanted = torch.tensor(reference[len(request.tokens) :][:6], dtype=torch.long)
        drawn.append(request.sampler.draw_block(20 * torch.eye(VOCAB)[wanted - int(not right)]))
        return drawn[-1]

    return Scripted(propose, **declared)


def test_draw_block_keeps_to_the_rounds_limit_and_stops_at_eos(model):
    reference, drawn = tokens(model), []
    assert tokens(model, fixed(block_drafter(reference, drawn), 4)) == reference
    assert drawn[:2] == [reference[10:14], reference[15:19]]
    drawn.clear()
    generate(model, fixed(block_drafter([0] * 10 + [1, 2, 3, 4], drawn), 4), eos_token_id=2, max_new_tokens=6)
    assert drawn[0] == [1, 2]


@pytest.mark.parametrize(("right", "low", "high"), [(True, 14, 16), (False, 4, 30)])
def test_a_block_drafter_runs_where_it_pays(model, large, right, low, high):
    reference, drawn = tokens(model, max_new_tokens=100), []
    generate(model, block_drafter(reference, drawn, right, round_cost=0.3), max_new_tokens=100)
    assert low <= len(drawn) <= high  # of 99 tokens, at up to 7 a round
