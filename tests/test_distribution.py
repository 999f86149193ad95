"""Sampled sequences follow the target's own distribution, which is small enough here to enumerate."""

from collections import Counter

import pytest
import torch
from helpers import Scripted, fixed, generate, tiny, tokens
from scipy.stats import chisquare
from spec_drafters.model import ModelDrafter
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from spec_plugins import Verifier, enable, record

PROMPT = torch.tensor([[0, 1, 2, 0, 3, 1, 0, 1]])
LENGTH, SAMPLES, SIGNIFICANCE = 4, 1000, 1e-3
WARPERS = {"temperature": TemperatureLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}


def small(seed):
    return tiny(seed, vocab_size=4, hidden_size=32, intermediate_size=32, num_hidden_layers=1, initializer_range=0.2)


@torch.no_grad()
def enumerated(model, processors):
    """The probability of every continuation, from uncached passes."""
    probs = {(): 1.0}
    for _ in range(LENGTH):
        ids = torch.tensor([[*PROMPT[0].tolist(), *prefix] for prefix in probs])
        rows = processors(ids, model(ids).logits[:, -1]).double().softmax(-1).tolist()
        probs = {
            (*prefix, token): so_far * p
            for (prefix, so_far), row in zip(probs.items(), rows, strict=True)
            for token, p in enumerate(row)
            if p
        }
    return probs


def p_value(assistant, processors=(), **settings):
    """Of a chi-square test, with rare sequences pooled; and each call's figures."""
    model = enable(small(0))
    expected = enumerated(model, LogitsProcessorList([*processors, *(WARPERS[k](v) for k, v in settings.items())]))
    settings = {"top_k": 0, "do_sample": True, "max_new_tokens": LENGTH, "logits_processor": processors, **settings}
    torch.manual_seed(0)
    with record() as runs:
        seen = Counter(tuple(tokens(model, assistant, prompt=PROMPT, **settings)[-LENGTH:]) for _ in range(SAMPLES))
    assert seen.keys() <= expected.keys(), "an impossible sequence"
    cells = [[0, 0.0]]
    for sequence in sorted(expected, key=expected.get):
        if cells[-1][1] >= 10:
            cells.append([0, 0.0])
        cells[-1][0] += seen[sequence]
        cells[-1][1] += expected[sequence] * SAMPLES
    assert len(cells) >= 8, "too few outcomes for the test to mean anything"
    return chisquare(*zip(*cells, strict=True)).pvalue, runs


class Cheap(ModelDrafter):
    """At its true cost, a draft as large as its target would never get a second token."""

    def start(self, call):
        state = super().start(call)
        state.cost = 0.15
        return state


@pytest.mark.parametrize("draft_tokens", [2, "auto"])
@pytest.mark.parametrize("settings", [{"temperature": 1.5}, {"top_k": 3}, {"top_p": 0.85}], ids=str)
def test_a_draft_model(settings, draft_tokens):
    p, runs = p_value(fixed(Cheap(small(1)), draft_tokens), **settings)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)
    first_drafts = {len(run.by_position) for run in runs}
    assert first_drafts == ({2} if draft_tokens == 2 else {1, 2})  # "auto" does stop early, and not always


@pytest.mark.parametrize("assistant", [fixed("ngram", 2), {"drafter": "self", "bits": 4}], ids=["ngram", "self"])
def test_the_other_drafters(assistant):
    p, runs = p_value(assistant, temperature=1.3, top_k=3, top_p=0.95)
    assert p > SIGNIFICANCE
    assert 0 < sum(run.accepted for run in runs) < sum(run.drafted for run in runs)


def test_a_users_processor_shapes_the_distribution():
    def never_repeat(ids, scores):
        return scores.scatter(1, ids[:, -1:], -torch.inf)

    assert p_value(fixed("model", 2, model=small(1)), [never_repeat], temperature=1.5)[0] > SIGNIFICANCE


def test_a_drafter_that_drops_unlikely_draws():
    def propose(request):
        token = request.sampler.draw(torch.tensor([1.0, 0.0, 0.0, 0.0]))
        return [token, 2] if token == 0 else []

    assert p_value(fixed(Scripted(propose), 2))[0] > SIGNIFICANCE


class NoResidual(Verifier):
    """The classic mistake: after a refusal it draws from q, and not from max(0, q - p)."""

    def choose(self, position):
        token = position.draft_token
        if token is not None and torch.rand(()) * position.draft_probs[token] < position.target_probs[token]:
            return token
        return int(torch.multinomial(position.target_probs, 1))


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
