"""SmolLM2 and GPT-2 from the hub."""

import json
import re
import subprocess
import sys

import llguidance.hf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import spec_plugins
from spec_plugins.kernels import native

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


def test_gpt2_drafts_for_smollm2(target):
    model, inputs, reference = target
    out = model.generate(**inputs, assistant={"model": "openai-community/gpt2", "draft_tokens": 2})
    assert torch.equal(out.sequences, reference)
    assert out.speculation.accepted >= 4


@pytest.mark.parametrize("prompts", [["Ada Lovelace"], ["Ada Lovelace", "the first person to walk on the Moon"]])
def test_a_json_grammar(prompts):
    model, tokenizer = load(DRAFT), AutoTokenizer.from_pretrained(DRAFT, padding_side="left")
    inputs = tokenizer([f"A JSON record of {prompt}:\n" for prompt in prompts], padding=True, return_tensors="pt")
    words = llguidance.hf.from_tokenizer(tokenizer)
    fields = {"name": {"type": "string", "maxLength": 20}, "born": {"type": "integer", "maximum": 9999}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})

    def generate(assistant):
        matchers = [llguidance.LLMatcher(words, grammar) for _ in prompts]

        def constrain(ids, scores):
            """It takes each call for one more token, so a rejected one would derail it."""
            for row, matcher in enumerate(matchers):
                if ids.shape[1] > inputs["input_ids"].shape[1] and not matcher.is_stopped():
                    assert matcher.consume_token(int(ids[row, -1]))
                scores[row, torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
            return scores

        return model.generate(**inputs, assistant=assistant, logits_processor=[constrain], max_new_tokens=40)

    with spec_plugins.record() as runs:
        ours = generate({"drafter": "self", "draft_tokens": 4})
    assert torch.equal(ours, generate(False))
    assert runs[0].drafted > runs[0].accepted > 0
    for text in tokenizer.batch_decode(ours[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True):
        assert list(json.loads(text)) == ["name", "born"]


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


@pytest.mark.long
def test_a_seed_gives_the_same_sample_in_a_new_process():
    flags = ["--model", DRAFT, "--assistant", "self", "--temperature", "1", "--seed", "3", "--max-new-tokens", "24"]
    first, second = (command("generate", "Tell me a story.", *flags).stdout for _ in range(2))
    assert first == second
    assert len(first.split()) > 5


@pytest.mark.long
def test_bench_reports_memory(tmp_path):
    (tmp_path / "prompts.txt").write_text("Name three rivers.\n")
    flags = ["--prompts", tmp_path / "prompts.txt", "--json", tmp_path / "out.json", "--max-new-tokens", "4"]
    done = command("bench", "--model", DRAFT, "--dtype", "float32", "--assistant", "self", *flags, "--baselines")
    assert re.search(r"ours, self .*x .*\(\+[\d.]+%\) +1/1", done.stdout)
    peaks = json.loads((tmp_path / "out.json").read_text())["peak_bytes"]
    assert 540e6 < peaks["plain generate"] < peaks["ours, self"] - 100e6  # the weights, and their 8-bit copy


@pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine")
def test_in_bfloat16_auto_drafts_from_a_4_bit_copy_and_moves_no_bit():
    model, inputs = load(DRAFT, torch.bfloat16), chat(DRAFT) | {"max_new_tokens": 64, "output_logits": True}
    ours, steps = (model.generate(**inputs, assistant={"draft_tokens": count}) for count in (4, 0))
    assert torch.equal(torch.stack(ours.logits), torch.stack(steps.logits))
    assert ours.speculation.paths["target"] == "native"
    assert ours.speculation.by_drafter["self"].acceptance_rate > 0.5
