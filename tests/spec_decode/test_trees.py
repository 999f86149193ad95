"""Drafts that branch, and the drafter `recycle`."""

import pytest
import torch
from families import DECODERS, served
from helpers import PROMPT, Scripted, assert_same, batch, batch_oracle, branching, fixed, generate, oracle, tokens
from spec_drafters.recycle import RecycleDrafter

from spec_plugins import ConfigError, Draft, DraftRequest, PluginError, Scored, enable
from spec_plugins.hf.compat import CACHE_KEY

WITH_TREES = {"llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3", "gpt2", "mixtral"}


@pytest.mark.filterwarnings("ignore:Phi3ForCausalLM does not cache")
@pytest.mark.parametrize("lengths", [(2,), (11, 4, 8)])
@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.slow
def test_each_family_scores_a_tree_or_its_best_chain(family, lengths):
    model, inputs = enable(served(family)), batch(*lengths) | {"output_logits": True}
    plain = generate(model, False, **inputs)
    ours = generate(model, fixed(branching(batch_oracle(plain, max(lengths))), 9), **inputs)
    assert_same(ours, plain, inputs["attention_mask"] if family == "gemma2" else None)
    stats = ours.speculation
    # A native hybrid takes trees, except in a batch whose cache is returned.
    has_trees = family in WITH_TREES or (family == "qwen3_5" and stats.paths["target"] == "native" and not lengths[1:])
    assert stats.paths["shape"] == ("tree" if has_trees else "chain")
    assert stats.by_position[1].accepted > 0 if has_trees else stats.reasons["shape"]


def test_the_right_branch_is_followed_wherever_it_lies(model):
    reference = tokens(model)
    stats = generate(model, fixed(branching(oracle(reference)), 6), max_new_tokens=7).speculation
    assert (stats.target_passes, stats.accepted) == (3, 4)
    assert [(tally.drafted, tally.accepted) for tally in stats.by_position[:2]] == [(4, 2), (6, 2)]


def test_trees_can_be_turned_off(model):
    out = generate(model, fixed(branching(oracle(tokens(model))), 6, engine={"trees": False}))
    assert out.sequences[0].tolist() == tokens(model)
    assert out.speculation.reasons["shape"] == "engine.trees is off"
    assert out.speculation.by_position[0].drafted < out.speculation.target_passes


def test_a_models_second_choice_is_scored_too(model, large):
    reference = tokens(model)

    def propose(request):
        logits, right = torch.zeros(48), reference[len(request.tokens)]
        logits[right], logits[right - 1] = 9.8, 10
        return [request.sampler.draw(logits)]

    assert generate(model, Scripted(propose)).speculation.tokens_per_pass > 1.7
    assert generate(model, {"drafter": Scripted(propose), "engine": {"trees": False}}).speculation.accepted == 0


def test_a_processor_sees_only_the_path_that_is_kept(model):
    def calls(assistant):
        seen = []
        generate(model, assistant, logits_processor=[lambda ids, scores: seen.append(ids.tolist()) or scores])
        return seen

    assert calls(fixed(branching(oracle(tokens(model))), 9)) == calls(False)


@pytest.mark.parametrize("stop", range(2, 7))
def test_an_exception_leaves_no_branch_in_the_callers_cache(model, stop):
    plain = generate(model, False)
    cache = type(plain[CACHE_KEY])()

    def fail(ids, scores):
        if ids.shape[1] == PROMPT.shape[1] + stop:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        assistant = fixed(branching(oracle(plain.sequences[0].tolist())), 9)
        generate(model, assistant, logits_processor=[fail], **{CACHE_KEY: cache})
    kept = cache.layers[1].keys
    assert kept.shape[2] >= PROMPT.shape[1]
    torch.testing.assert_close(kept, plain[CACHE_KEY].layers[1].keys[:, :, : kept.shape[2]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("parents", [[0, 0], [-1, 1], [-1], [-2, 0], "ab"])
def test_a_tree_with_impossible_parents(model, parents):
    with pytest.raises(PluginError, match="Scripted"):
        generate(model, fixed(Scripted(lambda request: Draft([1, 2], parents=parents))))


def test_a_drafter_hears_the_logits_of_every_branch(model):
    heard, drafter = [], Scripted(lambda request: Draft([1, 2, 3], parents=[-1, -1, 0]), reads_logits=True)
    drafter.learn = lambda scored: heard.append((scored, scored.logits.clone()))
    generate(model, fixed(drafter, 3), max_new_tokens=8)
    scored, logits = heard[1]
    assert sorted(scored.tokens[1:]) == [1, 2, 3]
    paths = []
    for token, parent, found in zip(scored.tokens, scored.parents, logits, strict=True):
        paths.append([*(paths[parent] if parent >= 0 else scored.before), token])
        torch.testing.assert_close(found, model(torch.tensor([paths[-1]])).logits[0, -1], atol=1e-3, rtol=0)


def test_recycle_drafts_what_the_target_expected_and_trusts_a_longer_context():
    def expects(*tokens):
        return torch.zeros(9).index_put((torch.tensor(tokens),), torch.tensor([9.0, 8.0][: len(tokens)]))

    def propose(*text):
        return state.propose(DraftRequest(tokens=text, max_tokens=3, sampler=None))

    state = RecycleDrafter(candidates=2).start(None)
    logits = torch.stack([expects(2, 3), expects(4), expects(5)])
    state.learn(Scored(before=[0], tokens=[1, 2, 1], parents=[-1, 0, 1], logits=logits))
    draft = propose(0, 1)
    assert (draft.tokens[:2], draft.parents[:2]) == ([2, 4], [-1, 0])
    assert propose(2, 1).tokens[0] == 5
    assert propose(0, 8).tokens == []


def test_recycle_gains_on_a_text_that_is_long_for_its_vocabulary(model, large):
    out = generate(model, "recycle", max_new_tokens=150)
    assert out.sequences[0].tolist() == tokens(model, max_new_tokens=150)
    assert out.speculation.tokens_per_pass > 1.15


def test_recycles_option(model):
    with pytest.raises(ConfigError, match="from 1 to 32"):
        generate(model, {"drafter": "recycle", "candidates": 0})
