"""Sampled sequences follow the target's own distribution, which is small enough here to enumerate."""

import pytest
import torch
from helpers import NoResidual, Scripted, fixed, generate, priced, tiny, tokenizer
from spec_drafters.model import ModelDrafter
from transformers import RepetitionPenaltyLogitsProcessor

from spec_plugins import enable, record
from spec_plugins.conformance import distribution
from spec_plugins.spec_decode.tree import Tree

pytestmark = pytest.mark.slow

SIGNIFICANCE = 1e-3


def small(seed, vocab_size=4):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return tiny(seed, vocab_size=vocab_size, initializer_range=0.2, **sizes)


def p_value(assistant, processors=(), rows=50, **settings):
    """Of a chi-square test; and each call's figures. Few rows are slow, so they get fewer samples."""
    model = enable(small(0))
    torch.manual_seed(0)
    with record() as runs:
        p = distribution.p_value(
            model, assistant, 2000 // rows if rows > 2 else 800 // rows, rows, processors, **settings
        )
    return p, runs


def cheap(model):
    return priced(ModelDrafter(model), 0.15)


WARPERS = [{"temperature": 1.5}, {"top_k": 3}, {"top_p": 0.85}]


@pytest.mark.parametrize(
    ("settings", "draft_tokens"),
    [
        *((settings, 2) for settings in WARPERS),
        ({"temperature": 1.5, "top_k": 3, "top_p": 0.85}, "auto"),
        *(pytest.param(settings, "auto", marks=pytest.mark.long) for settings in WARPERS),
    ],
    ids=str,
)
def test_a_draft_model(settings, draft_tokens, large):
    p, runs = p_value(
        fixed(priced(ModelDrafter(small(1)), 0.05), draft_tokens), rows=50 if draft_tokens == 2 else 1, **settings
    )
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)
    first_drafts = {len(run.by_position) for run in runs}
    assert first_drafts == ({2} if draft_tokens == 2 else {1, 2})  # "auto" does stop early, and not always


def test_a_draft_that_top_p_sees_only_the_top_of(monkeypatch):
    monkeypatch.setattr("spec_plugins.sampling.processors._SHORTLIST", 2)
    p, runs = p_value(fixed("model", 2, model=small(1)), temperature=1.5, top_p=0.95)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)


@pytest.mark.parametrize("assistant", [fixed("ngram", 2), {"drafter": "self", "bits": 4}], ids=["ngram", "self"])
def test_the_other_drafters(assistant):
    p, runs = p_value(assistant, temperature=1.3, top_k=3, top_p=0.95)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)


CASCADE = {"drafters": ["ngram", "recycle", priced(ModelDrafter(small(1)), 0.01), priced(ModelDrafter(small(2)), 0.05)]}


@pytest.mark.parametrize(
    ("assistant", "rows"),
    [
        (True, 50),
        (fixed("recycle", 5), 50),
        (CASCADE, 50),
        (CASCADE | {"draft_tokens": 2}, 1),  # in which each drafter guesses for the next
        (CASCADE | {"verifier": "block"}, 50),
        (fixed(cheap(small(1)), 2, verifier="block", engine={"static": True}), 50),
        *(pytest.param(CASCADE | {"verifier": name}, 1, marks=pytest.mark.long) for name in ("rejection", "block")),
    ],
    ids=["auto", "tree", "team", "cascade", "block", "block on the device", "planned cascade", "block on a cascade"],
)
def test_trees_teams_and_the_block_rule(assistant, rows, large, monkeypatch):
    monkeypatch.setattr("spec_plugins.runner.costs.RoundCosts.__call__", lambda self, width: 1 + 0.02 * (width - 1))
    branched, follow = [], Tree.follow

    def spy(tree, token):
        branched.append(len(set(tree.parents)) < len(tree.nodes))
        return follow(tree, token)

    monkeypatch.setattr(Tree, "follow", spy)
    p, runs = p_value(assistant, rows=rows, temperature=1.5)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)
    assert any(branched) or assistant["draft_tokens"] == 2


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1.3, "top_k": 3, "top_p": 0.95}, {"processors": [RepetitionPenaltyLogitsProcessor(2.0)]}],
    ids=["warpers", "penalty"],
)
@pytest.mark.parametrize("drafter", ["ngram", cheap(small(1))], ids=["ngram", "model"])
def test_rounds_on_the_device(drafter, settings):
    p, runs = p_value(fixed(drafter, 2, engine={"static": True}), **settings)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)
    assert runs[0].paths["verify"] == "device"


def test_a_users_processor_shapes_the_distribution():
    def never_repeat(ids, scores):
        return scores.scatter(1, ids[:, -1:], -torch.inf)

    assert p_value(fixed("model", 2, model=small(1)), [never_repeat], temperature=1.5)[0] > SIGNIFICANCE


@pytest.mark.long
def test_rows_in_step_with_early_stopping():
    assert p_value(cheap(small(1)), [lambda ids, scores: scores], rows=2, temperature=1.5)[0] > SIGNIFICANCE


@pytest.mark.parametrize("vocab_size", [3, 9])
def test_a_draft_with_another_size_of_vocabulary(vocab_size):
    assert p_value(fixed("model", 2, model=small(1, vocab_size)), temperature=1.5)[0] > SIGNIFICANCE


def test_a_draft_with_another_tokenizer():
    assistant = fixed("model", 2, model=small(1, 6), tokenizer=tokenizer(["c", "ab", "a", "x", "ba"]))
    p, runs = p_value(assistant, temperature=1.5, tokenizer=tokenizer(["a", "b", "ca"]))
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)


def test_a_drafter_that_drops_unlikely_draws():
    def propose(request):
        token = request.sampler.draw(torch.tensor([1.0, 0.0, 0.0, 0.0]))
        return [token, 2] if token == 0 else []

    assert p_value(fixed(Scripted(propose), 2))[0] > SIGNIFICANCE


def test_a_batch_drafter_that_stops_all_rows_at_an_unlikely_draw():
    class Wary(Scripted):
        supports_batches = True

        def propose_batch(self, requests):
            for request in requests:
                if request.sampler.draw(torch.tensor([1.0, 0.0, 0.0, 0.0])):
                    break
            return [[] for _ in requests]

    assert p_value(fixed(Wary(None), 2), [lambda ids, scores: scores], rows=2)[0] > SIGNIFICANCE


def test_the_test_fails_for_a_biased_verifier():
    assistant = fixed("model", 2, model=small(1), verifier=NoResidual())
    assert p_value(assistant, temperature=1.5)[0] < SIGNIFICANCE**2


@pytest.mark.parametrize("assistant", ["ngram", "self"])
def test_a_seed_fixes_the_output_whatever_ran_before(model, assistant):
    outputs = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outputs.append(generate(model, assistant, do_sample=True).sequences.tolist())
    assert outputs[0] == outputs[2] != outputs[1]


def test_a_seed_gives_the_same_output_in_the_call_that_builds_the_draft(model):
    class Building(Scripted):
        def start(self, call):
            call.cached("layer", lambda: torch.nn.Linear(4, 4))
            return self

    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(generate(model, Building(lambda request: [1]), do_sample=True).sequences.tolist())
    assert outputs[0] == outputs[1]
