"""SmolLM2 and GPT-2 from the hub."""

import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import spec_plugins

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Add type hints to this function:\n\ndef add(first, second):\n    return first + second"


def chat(name):
    messages = [{"role": "user", "content": PROMPT}]
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    return {**inputs, "max_new_tokens": 24, "return_dict_in_generate": True}


def load(name, dtype=torch.float32):
    return spec_plugins.enable(AutoModelForCausalLM.from_pretrained(name, dtype=dtype))


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "spec_plugins", *arguments], capture_output=True, text=True, check=True
    )


@pytest.fixture(scope="module")
def target():
    model, inputs = load(TARGET), chat(TARGET)
    return model, inputs, model.generate(**inputs).sequences


@pytest.mark.parametrize(
    ("assistant", "tokens_per_pass"),
    [
        (DRAFT, 2),
        ("ngram", 1.2),
        ("self", 4),
        ({"drafter": "self", "bits": 4}, 2),
        ({"drafter": "self", "backend": "torch", "engine": {"kernels": "torch"}}, 4),
    ],
    ids=str,
)
def test_float32_equals_plain_in_fewer_passes(target, assistant, tokens_per_pass):
    model, inputs, reference = target
    out = model.generate(**inputs, assistant=assistant)
    assert torch.equal(out.sequences, reference)
    assert out.speculation.tokens_per_pass > tokens_per_pass


def test_a_draft_with_another_tokenizer_warns_and_changes_nothing(target):
    model, inputs, reference = target
    with pytest.warns(UserWarning, match="another tokenizer"):
        assert torch.equal(model.generate(**inputs, assistant="distilbert/distilgpt2").sequences, reference)


def test_bfloat16_parts_from_plain_only_at_a_near_tie():
    model, inputs = load(DRAFT, torch.bfloat16), chat(DRAFT)
    plain = model.generate(**inputs, output_logits=True)
    ours = model.generate(**inputs, assistant="self").sequences[0, inputs["input_ids"].shape[1] :]
    for token, logits in zip(ours, plain.logits, strict=False):
        assert logits.max() - logits[0, token] <= 0.5
        if token != logits.argmax():
            break


def test_gpt2():
    name = "openai-community/gpt2"
    model = load(name)
    inputs = {**AutoTokenizer.from_pretrained(name)("The ferry leaves at", return_tensors="pt"), "max_new_tokens": 24}
    out = model.generate(**inputs, assistant="distilbert/distilgpt2", return_dict_in_generate=True)
    assert torch.equal(out.sequences, model.generate(**inputs))
    assert out.speculation.accepted > 4


def test_the_toggle_survives_on_smollm2(tmp_path):
    model = load(DRAFT, "auto")
    model.generation_config.assistant = {"drafter": "ngram", "draft_tokens": 3}
    model.save_pretrained(tmp_path / "once")
    AutoModelForCausalLM.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "twice")
    stats = load(tmp_path / "twice").generate(**chat(DRAFT)).speculation
    assert list(stats.by_drafter) == ["ngram"]
    assert len(stats.by_position) == 3


def test_a_seed_gives_the_same_sample_in_a_new_process():
    flags = ["--model", DRAFT, "--assistant", "self", "--temperature", "1", "--seed", "3", "--max-new-tokens", "24"]
    first, second = (command("generate", "Tell me a story.", *flags).stdout for _ in range(2))
    assert first == second
    assert len(first.split()) > 5


def test_bench_reports_memory(tmp_path):
    (tmp_path / "prompts.txt").write_text("Name three rivers.\n")
    flags = ["--prompts", tmp_path / "prompts.txt", "--json", tmp_path / "out.json", "--max-new-tokens", "4"]
    done = command("bench", "--model", DRAFT, "--dtype", "float32", "--assistant", "self", *flags, "--baselines")
    assert re.search(r"ours, self .*x .*\(\+[\d.]+%\) +1/1", done.stdout)
    peaks = json.loads((tmp_path / "out.json").read_text())["peak_bytes"]
    assert 540e6 < peaks["plain generate"] < peaks["ours, self"] - 100e6  # the weights, and their 8-bit copy
