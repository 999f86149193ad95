"""Greedy output equals plain `generate`, token for token."""

import pytest
import torch
from helpers import PROMPT, VOCAB, Scripted, fixed, generate, oracle, tiny, tokens

from spec_plugins import Draft, PluginError, enable

START = PROMPT.shape[1]
DRAFTERS = {
    "ngram": lambda reference: {"drafter": "ngram"},
    "auto": lambda reference: {"drafter": "auto"},
    "model": lambda reference: {"drafter": "model", "model": tiny(seed=1)},
    "model, 8 bits": lambda reference: {"drafter": "model", "model": tiny(), "bits": 8},
    "self": lambda reference: {"drafter": "self"},
    "self, 4 bits": lambda reference: {"drafter": "self", "bits": 4},
    "perfect": lambda reference: {"drafter": oracle(reference)},
    "half right": lambda reference: {"drafter": oracle(reference, lambda index: index % 2)},
    "always wrong": lambda reference: {"drafter": oracle(reference, lambda index: True)},
}


@pytest.mark.parametrize("verifier", ["greedy", "rejection"])
@pytest.mark.parametrize("draft_tokens", [3, "auto"])
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.slow
def test_every_drafter_verifier_and_limit(model, drafter, draft_tokens, verifier):
    reference = tokens(model, max_new_tokens=40)
    assistant = DRAFTERS[drafter](reference) | {"draft_tokens": draft_tokens, "verifier": verifier}
    for limit in (*range(1, 11), 40):
        out = generate(model, assistant, max_new_tokens=limit)
        assert out.sequences[0].tolist() == reference[: START + limit]
    assert out.speculation.drafted > 0


@pytest.mark.parametrize("drafter", ["perfect", "half right", "self", "model, 8 bits"])
def test_eos_at_each_place_in_a_block(model, drafter):
    settings = {"no_repeat_ngram_size": 1}  # so that each token can be the first of its kind
    reference = tokens(model, **settings)
    new = reference[START:]
    assistant = DRAFTERS[drafter](reference) | {"draft_tokens": 4}
    for place in range(7):  # the prompt's token, four drafts, the bonus token and one more
        out = generate(model, assistant, eos_token_id=new[place], **settings)
        assert out.sequences[0].tolist() == reference[: START + place + 1]
        assert out.speculation.new_tokens == place + 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"sliding_window": 6, "head_dim": 16, "tie_word_embeddings": False}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_other_families_as_target_and_as_draft(family, settings):
    model = enable(tiny(family=family, **settings))
    reference = tokens(model)
    assert tokens(model, fixed(oracle(reference, lambda index: index % 3 == 0))) == reference
    assert tokens(model, fixed("self")) == reference
    assert tokens(model, fixed("model", model=tiny(1, family, **settings))) == reference
    twin = generate(model, fixed("model", model=tiny(0, family, **settings)))
    assert twin.sequences[0].tolist() == reference
    assert twin.speculation.acceptance_rate == 1


def test_a_draft_models_cache_follows_the_output_after_rejections(model):
    """A twin of the target is wrong only where a processor that it cannot see overrules the target."""

    def overrule(ids, scores):
        return scores.roll(1, -1) if ids.shape[1] % 5 == 0 else scores

    for assistant in (fixed("model", 7, model=tiny()), fixed("self", 7)):
        out = generate(model, assistant, logits_processor=[overrule], max_new_tokens=41)
        assert out.sequences[0].tolist() == tokens(model, logits_processor=[overrule], max_new_tokens=41)
        assert out.speculation.tokens_per_pass > 3.3


def test_output_longer_than_the_caches_spare_room(model):
    assert tokens(model, fixed("self", 20), max_new_tokens=300) == tokens(model, max_new_tokens=300)


@pytest.mark.parametrize("vocab_size", [VOCAB - 16, VOCAB + 16])
def test_a_draft_with_another_vocabulary_size(model, vocab_size):
    assert tokens(model, fixed("model", model=tiny(vocab_size=vocab_size))) == tokens(model)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "gpt2", "max_position_embeddings": 16},
        {"family": "phi3", "original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
    ],
)
def test_a_draft_with_a_shorter_context(model, settings):
    out = generate(model, fixed("model", model=tiny(**settings)))
    assert out.sequences[0].tolist() == tokens(model)
    assert out.speculation.drafted > 0


def test_up_to_the_targets_last_position():
    model = enable(tiny(family="gpt2", max_position_embeddings=20))

    def at_the_end(ids, scores):
        return torch.tensor([ids.shape[1] == 21])

    settings = {"max_new_tokens": 50, "stopping_criteria": [at_the_end]}
    assert tokens(model, fixed(Scripted(lambda request: [1] * 8), 8), **settings) == tokens(model, **settings)


@pytest.mark.parametrize(
    "propose",
    [
        lambda request: [-1, 3],
        lambda request: [3, VOCAB, 4],
        lambda request: [3] * 1000,
        lambda request: torch.tensor([3, 4]),
        lambda request: Draft([3, 4, 5], confidence=[float("nan"), 7]),
        lambda request: request.tokens.clear() or [],
        lambda request: [request.sampler.draw(torch.full((VOCAB,), torch.nan))],
        lambda request: [request.sampler.draw(torch.full((VOCAB,), torch.inf)) for _ in range(40)],
    ],
)
@pytest.mark.parametrize("draft_tokens", [4, "auto"])
def test_a_broken_drafter_changes_nothing(model, propose, draft_tokens):
    assert tokens(model, fixed(Scripted(propose), draft_tokens)) == tokens(model)


@pytest.mark.parametrize("proposal", [None, ["a"], [1.5]])
def test_a_proposal_that_is_no_list_of_ids_names_the_drafter(model, proposal):
    with pytest.raises(PluginError, match="'Scripted' must propose a list of token ids"):
        generate(model, Scripted(lambda request: proposal))
