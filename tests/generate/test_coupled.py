"""The verifier `coupled` gives plain decoding's very sample, and leaves the generator where that would."""

import pytest
import torch
from helpers import VOCAB, Scripted, assert_same, batch, fixed, generate, tiny, tokenizer

from spec_plugins.generate.scheduler import MAX_NOISE_LEAD
from spec_plugins.sampling import noise


def gambles(ids, scores):
    return scores + torch.rand(scores.shape)


def both(model, assistant, **settings):
    found = []
    for each in (assistant | {"verifier": "coupled"}, False):
        torch.manual_seed(3)
        found.append((generate(model, each, do_sample=True, output_scores=True, **settings), torch.get_rng_state()))
    (ours, our_state), (plain, plain_state) = found
    assert_same(ours, plain)
    assert torch.equal(our_state, plain_state)
    return ours.speculation


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.0, "top_k": 0},
        {"top_p": 0.8, "repetition_penalty": 1.3, "eos_token_id": [4, 5, 6]},
        {"num_return_sequences": 3, "eos_token_id": [4, 5, 6], "pad_token_id": 0},
        {"stop_strings": ["a", "e"], "tokenizer": tokenizer(), **batch(3, 7)},
        {"logits_processor": [gambles], **batch(3, 7)},
        {"stopping_criteria": [lambda ids, _: torch.rand(len(ids)) < 0.1], **batch(3, 7)},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("assistant", [fixed("self"), {"drafters": ["ngram", "recycle", "self"]}], ids=["self", "team"])
def test_it_equals_plain_sampling(model, assistant, settings, large):
    stats = both(model, assistant, **settings)
    assert stats.drafted or (stats.reasons["shape"] and "drafters" in assistant)  # rows in step may not pay


def test_a_twin_shares_the_noise_and_so_is_always_right(model):
    assert both(model, fixed("model", model=tiny()), temperature=3.0, **batch(3, 7)).acceptance_rate == 1


def test_a_drafter_that_is_loaded_in_the_call(model, folder):
    assert both(model, fixed("model", model=folder)).accepted


def test_a_drafter_that_uses_the_generator_itself(model):
    def propose(request):
        return [request.sampler.draw(torch.randn(VOCAB)), int(torch.ones(VOCAB).multinomial(1))]

    assert both(model, fixed(Scripted(propose))).drafted


def test_a_draft_model_that_was_left_in_training_mode(model):
    assert both(model, fixed("model", model=tiny(family="gpt2").train())).drafted


def test_a_row_that_runs_ahead_holds_only_so_much_noise(model, monkeypatch):
    held, drawn = [], noise.Noise.drawn
    monkeypatch.setattr(noise.Noise, "drawn", lambda self, *rest: held.append(len(self._drawn)) or drawn(self, *rest))
    inputs = batch(4, 4) | {"max_new_tokens": 120}
    torch.manual_seed(3)
    plain = generate(model, False, do_sample=True, **inputs).sequences[0].tolist()
    both(model, fixed(Scripted(lambda request: [] if request.row else plain[len(request.tokens) :]), 30), **inputs)
    assert 50 < max(held) <= MAX_NOISE_LEAD + 1


def test_without_sampling_it_is_greedy(model):
    assert_same(generate(model, fixed("self", verifier="coupled")), generate(model, False))


def test_a_noise_of_exactly_zero_picks_no_barred_token(model, monkeypatch):
    draw, zero = torch.Tensor.exponential_, torch.tensor([0])
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda noise, **more: draw(noise, **more).index_fill_(1, zero, 0))
    ours = generate(model, fixed("ngram", verifier="coupled"), do_sample=True, suppress_tokens=[0])
    assert 0 not in ours.sequences[0].tolist()
