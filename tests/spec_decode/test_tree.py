import math

import pytest

from spec_plugins.spec_decode.acceptance import AcceptanceEstimator
from spec_plugins.spec_decode.tree import Tree, path_probability


def add(node, token, odds, drafter="a"):
    return node.add_candidate(token, AcceptanceEstimator(drafter, 0.5, 0), math.log(odds))


@pytest.fixture
def tree():
    """The root has 1 (60%) and 2 (30%). Then 1 has 3 (20%), and 2 has 4 (90%)."""
    tree = Tree(0)
    add(add(tree.root, 1, 6), 3, 0.25)
    add(add(tree.root, 2, 3), 4, 9)
    return tree


def ranked(tree, *arguments):
    return [node.token for node in tree.rank(*arguments).nodes]


def test_nodes_rank_by_the_probability_of_their_whole_path(tree):
    ranking = tree.rank(True, 9, 9)
    assert [node.token for node in ranking.nodes] == [1, 2, 4, 3]
    assert ranking.probabilities == pytest.approx([0.6, 0.3, 0.27, 0.12])
    assert path_probability([tree.root, *ranking.nodes[1:3]]) == pytest.approx(0.27)
    assert ranking.num_must_verify == 0


def test_limits(tree):
    assert ranked(tree, True, 3, 9) == [1, 2, 4]
    assert ranked(tree, True, 9, 1) == [1, 2]
    assert ranked(tree, False, 9, 9) == [1, 3]


def test_a_draw_ranks_first_however_unlikely_and_is_the_tested_child(tree):
    tree.root.must_verify = draw = add(tree.root, 5, 1e-6)
    assert ranked(tree, True, 2, 9) == [5, 1]
    assert ranked(tree, False, 9, 9) == [5]
    tree.schedule(tree.rank(True, 9, 9).nodes)
    assert tree.rank(True, 9, 9).num_must_verify == 1
    assert tree.root.tested_child is draw


def test_two_drafters_share_a_node_and_the_surer_sets_its_odds(tree):
    assert add(tree.root, 2, 1, "b") is tree.root.children[1]
    assert (tree.root.children[1].odds, tree.root.total_odds) == pytest.approx((3, 10))
    assert (add(tree.root, 2, 13, "c").odds, tree.root.total_odds) == pytest.approx((13, 20))


@pytest.mark.parametrize(
    ("tokens", "origins", "path"),
    [
        ([2, 4, 7], ["accepted", "accepted", "bonus"], [0, 2, 3]),
        ([2, 7], ["accepted", "recovered"], [0, 2]),
        ([1, 3], ["accepted", "bonus"], [0, 1]),  # 3 was not scheduled
        ([7], ["recovered"], [0]),
    ],
)
def test_following(tree, tokens, origins, path):
    tree.schedule(tree.rank(True, 3, 9).nodes)
    assert (tree.parents, tree.is_chain) == ([-1, 0, 0, 2], False)
    assert list(map(tree.follow, tokens)) == origins
    assert (tree.path, tree.current) == (path, None)
    assert [node.token for node in tree.accepted] == tokens[:-1]


def test_padding_is_read_and_never_accepted():
    tree = Tree(5, [6])
    tree.pad()
    assert ([node.token for node in tree.nodes], tree.parents, tree.is_chain) == ([5, 6, 5], [-1, 0, 1], True)
    assert [tree.follow(6), tree.follow(5)] == ["accepted", "bonus"]


def test_an_estimator_learns_how_often_a_confidence_holds():
    estimator = AcceptanceEstimator("a", 0.5, 0)
    predictions = []
    for index in range(400):
        root = Tree(0).root
        node = root.add_candidate(1, estimator, math.log(9))  # it claims 90%, and is right a quarter of the time
        predictions.append(node.odds / root.total_odds)
        root.update_estimators(1 if index % 4 == 0 else 2)
    assert predictions[0] == pytest.approx(0.9)
    assert sum(predictions[-100:]) / 100 == pytest.approx(0.25, abs=0.01)
