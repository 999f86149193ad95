"""Rows of a batch advance apart, and everything that watches them sees plain decoding."""

import pytest
import torch
from families import decoder, seq2seq
from helpers import VOCAB, Scripted, assert_same, batch, batch_oracle, fixed, generate, tiny, tokenizer
from peft import LoraConfig, get_peft_model
from torch.nn.modules.module import register_module_forward_hook
from transformers import TemperatureLogitsWarper, pipeline

from spec_plugins import Drafter, PluginError, enable, record, stateless
from spec_plugins.hf.compat import CACHE_KEY
from spec_plugins.kv_cache.layer import GrowingLayer

pytestmark = pytest.mark.slow

INPUTS = batch(9, 3, 6)


def taking_turns(row, index):
    """Each row is always wrong for 8 tokens of its own, and else right."""
    return index // 8 == row


def passes(model, **settings):
    plain = generate(model, False, **INPUTS, **settings)
    ours = generate(model, fixed(batch_oracle(plain, 9, taking_turns), 7), **INPUTS, **settings)
    assert_same(ours, plain)
    return ours.speculation.target_passes


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "bloom"])
def test_an_unlucky_row_does_not_hold_the_others_back(family):
    assert passes(enable(decoder(family))) <= 8 + 4


def test_only_a_processor_that_may_keep_state_puts_the_rows_in_step(model):
    class Subclass(TemperatureLogitsWarper):
        pass

    @stateless
    class Vouched(TemperatureLogitsWarper):
        pass

    class ChildOfVouched(Vouched):
        pass

    def criterion(ids, scores):
        return ids[:, -1] < 0

    apart = passes(model)
    assert passes(model, stopping_criteria=[criterion], max_time=1e6, output_scores=True) == apart
    for processor in (Vouched(1.0), stateless(Subclass(1.0)), stateless(lambda ids, scores: scores)):
        assert passes(model, logits_processor=[processor]) == apart
    for processor in (Subclass(1.0), ChildOfVouched(1.0), lambda ids, scores: scores):
        assert passes(model, logits_processor=[processor]) == 24
    assert passes(model, prefix_allowed_tokens_fn=lambda row, ids: [row + 1, len(ids) % 7 + 10]) == 24


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cache_is_never_wider_than_plain_decodings_and_one_block(family):
    model, widths = enable(decoder(family)), []
    plain = generate(model, False, **INPUTS, max_new_tokens=300)
    model.register_forward_hook(stateless(lambda _, args, out: widths.append(out[CACHE_KEY].get_seq_length())))
    ours = generate(model, fixed(batch_oracle(plain, 9), 6), **INPUTS, max_new_tokens=300)
    assert_same(ours, plain)
    assert max(widths) <= 9 + 300 + 6


@pytest.mark.parametrize("returns_dict", [True, False])
@pytest.mark.parametrize("in_step", [True, False])
@pytest.mark.parametrize("eos", [None, [4, 17]])
def test_processors_criteria_and_streamer_get_plain_decodings_calls(model, returns_dict, in_step, eos):
    def calls(assistant):
        log = []

        def process(ids, scores):
            log.append(("process", ids.tolist(), scores.argmax(-1).tolist()))
            return scores

        def stop(ids, scores):
            log.append(("stop", ids.tolist(), scores and len(scores)))
            return torch.tensor([12, 20, 27]) == ids.shape[1]

        class Streamer:
            def put(self, value):
                log.append(value.tolist())

            def end(self):
                log.append("end")

        model.generate(
            INPUTS["prompt"],
            attention_mask=INPUTS["attention_mask"],
            assistant=assistant,
            logits_processor=[process] * in_step,
            stopping_criteria=[stop],
            streamer=Streamer(),
            generation_config=None,
            **{"max_new_tokens": 24, "eos_token_id": eos, "pad_token_id": 0},
            **{"return_dict_in_generate": returns_dict, "output_scores": returns_dict},
        )
        return log

    assert calls(fixed(batch_oracle(generate(model, False, **INPUTS), 9), 6)) == calls("self") == calls(False)


def test_the_returned_cache_serves_the_next_turn_after_rows_that_ended_early(model):
    reference = generate(model, False, **INPUTS)
    settings = INPUTS | {"eos_token_id": reference.sequences[[0, 1, 2], [11, 15, 22]].tolist(), "output_scores": True}
    plain = generate(model, False, **settings)
    first = generate(model, fixed(batch_oracle(reference, 9), 6), **settings)
    assert_same(first, plain)
    assert first.speculation.new_tokens < 3 * (first.sequences.shape[1] - 9)  # padding is not counted
    prompt = torch.cat([first.sequences, batch(4, 4, 4)["prompt"]], dim=1)
    turn = {"prompt": prompt, "attention_mask": (prompt != 0).long()}
    ours = generate(model, fixed("self"), **turn, **{CACHE_KEY: first[CACHE_KEY]})
    assert_same(ours, generate(model, False, **turn, **{CACHE_KEY: plain[CACHE_KEY]}))


def test_a_drafter_sees_each_row_without_its_padding(model):
    seen = {}
    generate(model, Scripted(lambda request: seen.setdefault(request.row, request.tokens[:-1]) and []), **INPUTS)
    assert seen == {row: [token for token in ids if token] for row, ids in enumerate(INPUTS["prompt"].tolist())}


@pytest.mark.parametrize("lengths", [(9, 3, 6), (60, 3)])
def test_a_draft_model_takes_one_pass_for_all_rows(model, lengths):
    draft, shapes = tiny(), []
    draft.register_forward_hook(lambda _, args, out: shapes.append(len(out.logits)))
    stats = generate(model, fixed("model", model=draft), **batch(*lengths)).speculation
    assert stats.acceptance_rate == 1
    assert set(shapes) == {len(lengths)}
    assert stats.new_tokens == 24 * len(lengths)


def test_a_batched_drafter_must_answer_each_request(model):
    drafter = Scripted(None)
    drafter.supports_batches, drafter.propose_batch = True, lambda requests: [[1]]
    with pytest.raises(PluginError, match="a proposal for each request"):
        generate(model, drafter, **INPUTS)


@pytest.mark.parametrize("lengths", [(9,), (9, 3)])
def test_generating_up_to_the_last_position(lengths):
    model, inputs = enable(tiny(family="gpt2", max_position_embeddings=32)), batch(*lengths)
    for new_tokens in (23, 24):  # the last token is never read, so it may lie one past the context
        plain = generate(model, False, **inputs, max_new_tokens=new_tokens)
        for drafter in (batch_oracle(plain, 9), "self"):
            assert_same(generate(model, fixed(drafter, 8), **inputs, max_new_tokens=new_tokens), plain)


def test_a_batched_pipeline_speculates(model):
    words = tokenizer()
    words.pad_token, words.padding_side = "<unk>", "left"
    pipe = pipeline("text-generation", model=model, tokenizer=words, max_new_tokens=12, do_sample=False, batch_size=2)
    with record() as runs:
        assert pipe(["abc abc", "x"], assistant="self") == pipe(["abc abc", "x"])
    assert [run.new_tokens for run in runs] == [24]
    assert runs[0].target_passes < 12


def stops_at(*lengths):
    return {"stopping_criteria": [lambda ids, _: ids.shape[1] >= torch.tensor(lengths)], "eos_token_id": VOCAB}


def rows_of_each_pass(model, assistant, **settings):
    """Return the batch size of each of the target's passes, in a call that equals plain decoding."""
    settings = {"max_new_tokens": 24, **INPUTS, **settings}
    prompt, rows = settings.pop("prompt"), []
    expected = model.generate(prompt, assistant=False, **settings)
    with model.register_forward_hook(stateless(lambda _, args, output: rows.append(len(output.logits)))):
        output = model.generate(prompt, assistant=assistant, **settings)
    assert getattr(output, "sequences", output).tolist() == getattr(expected, "sequences", expected).tolist()
    return rows


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "bloom", "t5"])
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_a_finished_row_leaves_the_batch(family, drafter):
    build, start = (seq2seq, 1) if family == "t5" else (decoder, 9)
    draft, draft_rows = build(family), []
    draft.register_forward_hook(lambda _, args, output: draft_rows.append(len(output.logits)))
    assistant = fixed(drafter, 2) | ({"model": draft} if drafter == "model" else {})
    rows = rows_of_each_pass(enable(build(family)), assistant, **stops_at(start + 3, start + 24, start + 12))
    assert rows == sorted(rows, reverse=True)
    assert set(rows) == {1, 2, 3}
    assert set(draft_rows) == ({1, 2, 3} if drafter == "model" else set())


@pytest.mark.parametrize(
    "settings", [{"return_dict_in_generate": True}, {"logits_processor": [lambda ids, scores: scores]}]
)
def test_a_finished_row_stays_where_its_padding_shows(model, settings):
    assert set(rows_of_each_pass(model, fixed("self", 2), **stops_at(12, 33, 21), **settings)) == {3}


def test_a_finished_row_stays_under_a_hook_that_steers_each_row(model):
    model.model.norm.register_forward_hook(lambda _, args, output: output * torch.tensor([1, -1, 2])[:, None, None])
    assert set(rows_of_each_pass(model, fixed("ngram", 2), **stops_at(12, 33, 21))) == {3}


def test_a_finished_row_stays_in_a_model_that_keeps_a_value_for_each_row():
    class Own(type(tiny())):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **inputs):
            output = super().forward(input_ids, attention_mask, position_ids, **inputs)
            output.logits[1:2] *= -1
            return output

    model = tiny()
    model.__class__ = Own
    assert set(rows_of_each_pass(enable(model), fixed("ngram", 2), **stops_at(12, 33, 21))) == {3}


@pytest.mark.parametrize("place", ["part", "global"])
def test_a_finished_row_stays_under_a_hook_that_collects_a_value_for_each_row(model, place):
    total = torch.zeros(3, 64)

    def collect(module, args, output):
        if module is model.model.norm:
            total.add_(output[:, -1])

    rows_of_each_pass(model, fixed("ngram", 2))  # the probe's verdict is from before the hook
    register = model.model.norm.register_forward_hook if place == "part" else register_module_forward_hook
    with register(collect):
        assert set(rows_of_each_pass(model, fixed("ngram", 2), **stops_at(12, 33, 21))) == {3}


def test_a_row_leaves_under_a_hook_that_is_vouched_for(model):
    model.model.norm.register_forward_hook(stateless(lambda *_: None))
    assert set(rows_of_each_pass(model, fixed("ngram", 2), **stops_at(12, 33, 21))) == {1, 2, 3}


@pytest.mark.parametrize("kind", ["fork", "runner"])
def test_a_batch_drafter_may_go_on_asking_about_a_finished_row(model, kind):
    class AllRows(Drafter):
        def start(self, call):
            texts, own = {}, call.runner(tiny())

            def propose_batch(requests):
                texts.update({request.row: request.tokens for request in requests})
                logits = (call.fork(call.target) if kind == "fork" else own).next_logits(texts)
                return [[int(logits[request.row].argmax())] for request in requests]

            return Scripted(None, supports_batches=True, propose_batch=propose_batch)

    with record() as runs:
        rows_of_each_pass(model, fixed(AllRows(), 1), **stops_at(12, 33, 21))
    assert runs[0].acceptance_rate == 1


def test_a_finished_row_stays_with_an_adapter_for_each_row():
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(tiny(), lora).eval()
    names = ["default", "__base__", "default"]
    settings = {"max_new_tokens": 24, "adapter_names": names, **stops_at(12, 33, 21), **INPUTS}
    settings["input_ids"] = settings.pop("prompt")
    assert enable(model).generate(assistant=fixed("ngram"), **settings).tolist() == model.generate(**settings).tolist()


def test_an_interrupt_while_a_drafts_row_is_freed(model, monkeypatch):
    select, calls = GrowingLayer.select_rows, []

    def interrupted(layer, *arguments):
        select(layer, *arguments)
        calls.append(layer)
        if len(calls) == 3:  # the target's two layers, then the draft's first
            raise KeyboardInterrupt

    assistant = fixed("model", 2, model=tiny())
    rows_of_each_pass(model, assistant)  # so that the probe has run
    monkeypatch.setattr(GrowingLayer, "select_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rows_of_each_pass(model, assistant, **stops_at(12, 33, 21))
