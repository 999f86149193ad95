"""`output_hidden_states=True`, and the hidden states and hooks that drafters get."""

import pytest
import torch
from families import decoder, seq2seq, served
from helpers import PROMPT, VOCAB, Scripted, assert_same, batch, batch_oracle, branching, fixed, generate, tiny

from spec_plugins import Drafter, DraftState, PluginError, UnsupportedError, enable
from spec_plugins.hf.compat import CACHE_KEY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WANTED = {"output_hidden_states": True, "max_new_tokens": 16}


@pytest.mark.parametrize("lengths", [(9,), (9, 3, 6)])
@pytest.mark.parametrize(
    ("family", "engine"),
    [(family, {}) for family in ("llama", "gemma3", "gpt2", "longrope", "lfm2", "t5", "bart")]
    + [("llama", {"static": True})],
    ids=str,
)
def test_they_equal_plain_decodings(family, engine, lengths):
    model, start = (enable(seq2seq(family)), 1) if family in ("t5", "bart") else (enable(served(family)), 9)
    inputs = batch(*lengths) | WANTED
    ends = torch.tensor([start + 16, start + 5, start + 11][: len(lengths)])
    inputs |= {"stopping_criteria": [lambda ids, _: ids.shape[1] >= ends], "eos_token_id": VOCAB}
    plain = generate(model, False, **inputs)
    ours = generate(model, fixed(branching(batch_oracle(plain, start)), 7, engine=engine), **inputs)
    assert_same(ours, plain)
    assert any("hidden_states" in name for name in ours)
    assert ours.speculation.drafted


@pytest.mark.parametrize("settings", [{"prefill_chunk_size": 4}, {"cache_implementation": "static"}], ids=str)
def test_with_other_prefills(model, settings):
    assert_same(generate(model, fixed("self"), **WANTED, **settings), generate(model, False, **WANTED, **settings))


def test_whisper():
    model, audio = enable(seq2seq("whisper")), torch.randn(2, 4, 16)
    settings = {"return_dict_in_generate": True, "output_hidden_states": True, "max_new_tokens": 8}
    ours, plain = (model.generate(audio, assistant=each, **settings) for each in (fixed("self"), False))
    for name in ("decoder_hidden_states", "encoder_hidden_states"):
        torch.testing.assert_close(ours[name], plain[name], atol=5e-3, rtol=1e-2)


def test_a_step_that_reads_the_whole_sequence_again_is_refused():
    model = enable(decoder("phi3"))
    with pytest.raises(UnsupportedError, match="output_hidden_states on Phi3ForCausalLM past 20 positions"):
        generate(model, "ngram", **WANTED)
    short = WANTED | {"max_new_tokens": 11}
    assert_same(generate(model, fixed("self"), **short), generate(model, False, **short))


class Reader(Drafter):
    """Drafts as `inner` does, and keeps the features of each row."""

    def __init__(self, inner, layers=(0, -1)):
        self.inner, self.layers, self.features, self.finishes = inner, layers, {}, 0

    def start(self, call):
        def keep(features):
            assert features.hidden_states.keys() == set(self.layers)
            self.features.setdefault(features.row, []).append(features)

        def finish():
            self.finishes += 1

        state = self.inner.start(call)
        hooks = {"on_prefill": keep, "on_accept": keep, "on_finish": finish}
        return Scripted(state.propose, target_layers=self.layers, supports_trees=state.supports_trees, **hooks)

    def assert_heard(self, model, row, tokens, skipped=0):
        """The features are those of one uncached pass over all of `tokens` but the last."""
        heard = self.features[row]
        assert [token for each in heard for token in each.tokens] == tokens[skipped:-1]
        expected = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        for layer in self.layers:
            found = torch.cat([each.hidden_states[layer] for each in heard])
            torch.testing.assert_close(found, expected[layer][0, skipped:], atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({}, {}),
        ({"draft_tokens": "auto"}, {}),
        ({"engine": {"static": True}}, {}),
        ({"engine": {"static": True}, "verifier": "coupled"}, {}),
        ({}, {"prefill_chunk_size": 4}),
        ({}, {"logits_processor": [lambda ids, scores: scores]}),
        ({}, {"return_dict_in_generate": True}),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_drafter_hears_the_prompt_and_each_accepted_path(family, keys, settings):
    model, inputs = enable(decoder(family)), batch(9, 3, 6) | {"max_new_tokens": 20}
    plain = generate(model, False, **inputs)
    reader, prompt = Reader(branching(batch_oracle(plain, 9))), inputs.pop("prompt")
    eos = int(plain.sequences[1, 17])
    model.generate(prompt, assistant=fixed(reader, 7) | keys, eos_token_id=eos, **inputs, **settings)
    for row, sequence in enumerate(plain.sequences.tolist()):
        new = sequence[9:]
        tokens = [token for token in sequence[:9] if token] + (new[: new.index(eos) + 1] if eos in new else new)
        reader.assert_heard(model, row, tokens)
    assert reader.finishes == 3


def test_it_hears_rounds_in_which_nothing_was_drafted(model):
    reader = Reader(Scripted(lambda request: []), layers=[1])
    out = generate(model, reader, max_new_tokens=40)
    reader.assert_heard(model, 0, out.sequences[0].tolist())
    assert len(reader.features[0]) == 40
    assert "hidden_states" not in out


def test_it_hears_only_the_positions_that_a_given_cache_lacks(model):
    first, reader = generate(model, False, max_new_tokens=4), Reader(Scripted(lambda request: [1]))
    prompt = torch.cat([first.sequences, PROMPT[:, :3]], dim=1)
    out = generate(model, fixed(reader), prompt, **{CACHE_KEY: first[CACHE_KEY]})
    reader.assert_heard(model, 0, out.sequences[0].tolist(), skipped=12)


def test_embeddings_have_no_tokens(model):
    reader, embeds = Reader(Scripted(lambda request: [1])), model.get_input_embeddings()(PROMPT).detach()
    model.generate(inputs_embeds=embeds, assistant=fixed(reader), max_new_tokens=3)
    assert reader.features[0][0].tokens == [-1] * 9
    torch.testing.assert_close(reader.features[0][0].hidden_states[0], embeds[0])


def test_a_drafter_cannot_change_the_returned_hidden_states(model):
    def wipe(features):
        features.hidden_states[1].zero_()

    drafter = Scripted(lambda request: [1], target_layers=[1], on_prefill=wipe, on_accept=wipe)
    assert_same(generate(model, fixed(drafter), **WANTED), generate(model, False, **WANTED))


def test_a_layer_that_the_target_does_not_have(model):
    with pytest.raises(PluginError, match=r"target_layers=\(3,\), and the target has 3 hidden states"):
        generate(model, Reader(Scripted(None), layers=(3,)))


@pytest.mark.parametrize("layers", [1, (1.0,)], ids=str)
def test_layers_that_are_no_indices(model, layers):
    with pytest.raises(PluginError, match="target_layers as a list of indices"):
        generate(model, Scripted(None, target_layers=layers))


class Refusing(Drafter):
    def start(self, call):
        raise UnsupportedError("No.")


def interrupt(ids, scores):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("teammates", "settings", "error"),
    [
        ([], {"stopping_criteria": [interrupt]}, KeyboardInterrupt),
        ([], {"unheard_of": 1}, ValueError),
        ([Refusing()], {}, UnsupportedError),
        ([Scripted(lambda request: 1 / 0)], {}, ZeroDivisionError),
        ([Scripted(lambda request: [], on_finish=lambda: 1 / 0)], {}, ZeroDivisionError),
    ],
    ids=["Ctrl-C", "before the prompt", "a teammate refuses", "a teammate raises", "in its own on_finish"],
)
def test_on_finish_comes_once_whatever_ends_the_call(model, teammates, settings, error):
    reader = Reader(Scripted(lambda request: [1]))
    with pytest.raises(error):
        generate(model, [reader, *teammates], **settings)
    assert reader.finishes == 1


@pytest.mark.parametrize("batches", [True, False])
def test_a_state_that_serves_several_rows_finishes_once_after_the_last(model, batches):
    class Batched(Drafter, DraftState):
        supports_batches = batches

        def start(self, call):
            return self

        def propose(self, request):
            heard.append(request.row)
            return []

        def on_finish(self):
            heard.append("finish")

    heard, inputs = [], batch(4, 4)
    stops = {"stopping_criteria": [lambda ids, _: ids.shape[1] >= torch.tensor([6, 8])], "eos_token_id": VOCAB}
    model.generate(inputs.pop("prompt"), assistant=fixed(Batched()), max_new_tokens=9, **inputs, **stops)
    assert heard == [0, 1, 1, 1, "finish"]


def test_a_target_that_decodes_plainly_returns_them_too():
    model = enable(tiny(family="doge", keep_window_size=12))
    ours = generate(model, "ngram", **WANTED)
    assert ours.speculation.paths["target"] == "plain"
    assert_same(ours, generate(model, False, **WANTED))
