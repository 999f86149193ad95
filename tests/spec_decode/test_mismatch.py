"""Draft and target that differ."""

import pytest
import torch
from helpers import PROMPT, VOCAB, Scripted, assert_same, batch, fixed, generate, save_with_tokenizer, tiny, tokenizer
from spec_drafters._bridge import Bridge

from spec_plugins import ConfigError, enable

LETTERS = [token for token, _ in sorted(tokenizer().get_vocab().items(), key=lambda item: item[1])][1:]
NEO = {"family": "gpt_neo", "attention_types": [[["global", "local"], 1]], "window_size": 6, "num_layers": 2}


def resized(model, vocab_size):
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def reversed_twin():
    """`tiny()`, with the ids of its letters in the opposite order."""
    model, order = tiny(), [0, *range(VOCAB - 1, 0, -1)]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data = layer.weight.data[order]
    return model


@pytest.mark.parametrize(("target", "draft"), [(48, 64), (64, 48)])
def test_vocabularies_padded_differently(target, draft):
    model, inputs = enable(resized(tiny(), target)), batch(9, 4)
    ours = generate(model, fixed("model", model=resized(tiny(), draft)), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.accepted > 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype(model, dtype):
    ours = generate(model, fixed("model", model=tiny().to(dtype)))
    assert_same(ours, generate(model, False))
    assert ours.speculation.acceptance_rate > 0.5


def test_another_tokenizer_that_is_given(model):
    assistant = fixed("model", model=reversed_twin(), tokenizer=tokenizer(LETTERS[::-1]))
    inputs = batch(40, 4)
    ours = generate(model, assistant, tokenizer=tokenizer(), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.acceptance_rate == 1
    with pytest.raises(ConfigError, match="Pass tokenizer= to generate"):
        generate(model, assistant)


def test_another_tokenizer_of_the_same_size_is_found_beside_its_model(tmp_path):
    model = enable(type(tiny()).from_pretrained(save_with_tokenizer(tiny(), tmp_path / "target")))
    reversed_twin().save_pretrained(tmp_path / "draft")
    tokenizer(LETTERS[::-1]).save_pretrained(tmp_path / "draft")
    assert generate(model, fixed("model", model=tmp_path / "draft")).speculation.acceptance_rate == 1


def test_a_token_votes_for_the_one_that_its_text_begins_with():
    bridge = Bridge(tokenizer(["a", "b", "ab", "abb", "z"]), tokenizer(["b", "a", "ab", "ba"]))
    assert bridge.to_draft([4, 3, 99]) == [2, 1, 3]
    probs = bridge.to_target(torch.tensor([0.0, 0.1, 0.15, 0.2, 0.25, 0.3]).log()).exp()
    torch.testing.assert_close(probs, torch.tensor([0, 0.15, 0.1, 0.45, 0]))


@pytest.mark.parametrize("lengths", [(9,), (30, 5)])
@pytest.mark.parametrize("settings", [{"family": "gpt2"}, NEO], ids=["gpt2", "gpt_neo"])
def test_a_draft_with_a_shorter_context_slides_its_window(model, lengths, settings):
    inputs = batch(*lengths) | {"max_new_tokens": 40}
    ours = generate(model, fixed("model", 2, model=tiny(**settings, max_position_embeddings=12)), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.drafted > 50 * len(lengths)


@pytest.mark.parametrize(
    "propose",
    [
        lambda request: [request.sampler.draw(torch.full((VOCAB,), torch.nan)) for _ in range(3)],
        lambda request: [request.sampler.draw(torch.full((3,), torch.inf)), 10**30],
        lambda request: [VOCAB, 1] if request.row else [1, -1],
        lambda request: request.tokens.clear() or [1],
    ],
)
def test_a_broken_drafter_in_a_batch(model, propose):
    assert_same(generate(model, fixed(Scripted(propose)), **batch(9, 4)), generate(model, False, **batch(9, 4)))


def test_a_draft_model_whose_weights_are_nan(model):
    draft = tiny()
    draft.model.norm.weight.data.fill_(torch.nan)
    assert_same(generate(model, draft), generate(model, False))
    assert generate(model, draft, do_sample=True, eta_cutoff=0.01).sequences.shape[1] == PROMPT.shape[1] + 24


def test_a_draft_that_has_none_of_the_allowed_tokens(model):
    settings = {"do_sample": True, "top_k": 1, "eta_cutoff": 0.01, "suppress_tokens": list(range(40))}
    assert_same(generate(model, tiny(vocab_size=40), **settings), generate(model, False, **settings))
