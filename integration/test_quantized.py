"""Targets and drafts quantized by the real bitsandbytes."""

import contextlib

import pytest
import torch
from helpers import Scripted, batch, fixed, generate, save_with_tokenizer, tiny, tokens
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

from spec_plugins import UnsupportedError, enable, stateless
from spec_plugins.cli import main
from spec_plugins.runner import eager

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOW = {"load_in_8bit": True, "llm_int8_threshold": 2.0}  # at which a tiny model has outliers in most rows
FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def load(source, **settings):
    config = BitsAndBytesConfig(**settings)
    return enable(AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tiny(initializer_range=0.15), tmp_path_factory.mktemp("float"))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_bitsandbytes_back_end(family, bits):
    model = enable(tiny(family=family, initializer_range=0.1))
    reference = tokens(model)
    out = generate(model, fixed("self", 2, bits=bits, backend="bitsandbytes"))
    assert out.sequences[0].tolist() == reference == tokens(model)
    assert out.speculation.acceptance_rate > 0.4


@pytest.mark.parametrize("settings", [LOW, {"load_in_8bit": True, "llm_int8_threshold": 0.0}, FOUR], ids=str)
@pytest.mark.parametrize("verifier", ["greedy", "rejection"])
def test_every_drafter_and_verifier(folder, settings, verifier):
    model = load(folder, **settings)
    sampling = {"do_sample": True, "top_k": 1} if verifier == "rejection" else {}
    drafters = [fixed("ngram"), fixed("auto"), fixed("model", model=folder), fixed("model", model=load(folder, **FOUR))]
    for assistant in drafters + [fixed("self")] * (settings is not FOUR):
        assert tokens(model, assistant | {"verifier": verifier}, **sampling) == tokens(model)
    assert generate(model, drafters[2]).speculation.accepted > 5


def test_self_drafts_at_4_bits_or_says_why_not(folder):
    model = load(folder, **LOW)
    for _ in range(2):  # bitsandbytes moves its scales at the first pass
        assert generate(model, fixed("self", 1, backend="torch" if _ else "auto")).speculation.acceptance_rate > 0.4
    with pytest.raises(UnsupportedError, match=r"8-bit copy is no cheaper.*bits=4"):
        generate(model, {"drafter": "self", "bits": 8})
    with pytest.raises(UnsupportedError, match=r"No cheaper copy exists.*'ngram'"):
        generate(load(folder, **FOUR), "self")


def test_each_row_of_a_batch_gets_its_own_outliers(folder):
    model, inputs, settings = load(folder, **LOW), batch(9, 4, 6), {"output_logits": True, "max_new_tokens": 4}
    ours = torch.stack(generate(model, fixed("ngram"), **inputs, **settings).logits, dim=1)
    coupled = torch.stack(generate(model, False, **inputs, **settings).logits, dim=1)
    rows = [generate(model, False, prompt=ids[ids != 0][None], **settings) for ids in inputs["prompt"]]
    alone = torch.stack([torch.cat(row.logits) for row in rows])
    assert (ours - alone).abs().max() < 1e-3 < (coupled - alone).abs().max()


def test_a_lone_position_runs_as_a_plain_step_does(folder):
    model, intercepted = load(folder, **LOW), []
    model.register_forward_pre_hook(
        stateless(lambda *_: intercepted.append(torch.overrides.has_torch_function([torch.ones(1)])))
    )
    ours, plain = (generate(model, each, output_logits=True).logits for each in (fixed("ngram", 0), False))
    assert torch.equal(torch.cat(ours), torch.cat(plain))
    assert not any(intercepted)
    generate(model, fixed(Scripted(lambda _: [1, 17]), 2))
    assert any(intercepted)


@pytest.mark.long
def test_useless_drafts_do_not_move_the_default_llm_int8(monkeypatch):
    model = load(SMALL, load_in_8bit=True)
    prompt = AutoTokenizer.from_pretrained(SMALL)("The old lighthouse keeper opened the", return_tensors="pt").input_ids

    def probs(assistant):
        return torch.cat(
            generate(model, assistant, prompt=prompt, max_new_tokens=9, output_logits=True).logits
        ).softmax(-1)

    def moved(draft):
        return float((probs(fixed(Scripted(lambda _: draft), 8)) - plain).abs().sum(-1).max() / 2)

    plain = probs(False)
    assert moved([1, 17]) < 1e-4
    assert moved([9000, 5, 5, 777, 31, 4, 8]) < 1e-4
    assert all(layer.state.threshold == 6 for layer in model.modules() if hasattr(layer, "state"))
    monkeypatch.setattr(eager, "as_steps", lambda *_: contextlib.nullcontext())
    assert moved([9000, 5, 5, 777, 31, 4, 8]) > 1e-2


def test_llm_int8_equals_its_single_steps_or_is_refused(folder):
    settings = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    with pytest.raises(UnsupportedError, match="with eager attention"):
        generate(enable(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **settings)), "ngram")
    model = enable(AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", **settings))
    if model.config._attn_implementation != "sdpa":
        pytest.skip("this version's T5 has eager attention only")
    ours, plain = (generate(model, each, max_new_tokens=8, output_logits=True) for each in (fixed("self"), False))
    torch.testing.assert_close(torch.cat(ours.logits), torch.cat(plain.logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bnb-8bit", "bnb-4bit"])
def test_the_command(folder, kind, capsys):
    texts = []
    for assistant in ("none", "ngram"):
        flags = ["--model", folder, "--quantize", kind, "--assistant", assistant, "--max-new-tokens", "12"]
        assert main(["generate", "abc abc", *flags]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != "\n"
