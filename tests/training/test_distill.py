"""The command, on tiny models. With so long a budget a run ends by its epochs, and so is the same every time."""

import json
import shlex
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from distilling import save_inputs
from families import decoder, seq2seq, vision_language
from filelock import FileLock
from helpers import fixed, generate, save_with_tokenizer, tiny, tokenizer, tokens
from peft import LoraConfig, get_peft_model

from spec_plugins import enable, load_model, prompts
from spec_plugins.cli import main
from spec_plugins.training import examples
from spec_plugins.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DRAFT, HEAD = ("--draft", "draft"), ("--head", "eagle3")


class KilledError(BaseException):
    pass


@pytest.fixture
def distill(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spec_plugins.training.distillation.MAX_ANSWERS", 2)
    monkeypatch.setattr("spec_plugins.training.trainer.CPU_STEP_TOKENS", 128)
    shared = save_inputs()

    def run(*flags, status=0):
        assert main(["distill", *shared, "--max-new-tokens", "12", "--batch-size", "8", *flags]) == status
        return capsys.readouterr()

    return run


def state(folder="out"):
    return json.loads(Path(folder, "distill/run.json").read_text())["state"]


def gain(folder="out"):
    before, after = (state(folder)[key] for key in ("before", "after"))
    assert before["new_tokens"] == after["new_tokens"]
    return before["target_passes"] / after["target_passes"]


def held_out_file(report):
    return Path(shlex.split(report.splitlines()[-1])[-1])


def weights(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return path.read_bytes()


def raising(monkeypatch, owner, name, at_call, action):
    original, calls = getattr(owner, name), count(1)

    def wrapper(*arguments):
        if next(calls) == at_call:
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def kill():
    raise KilledError


@pytest.mark.parametrize("kind", [DRAFT, HEAD])
def test_the_result_is_accepted_more_and_runs_on_the_fast_path(distill, kind, monkeypatch, tmp_path):
    trained_on, answer = [], examples.answer

    def noting(target, arguments, layers):
        trained_on.extend(tokenizer().batch_decode(arguments["input_ids"], skip_special_tokens=True))
        return answer(target, arguments, layers)

    monkeypatch.setattr(examples, "answer", noting)
    report = distill(*kind).out
    assert gain() > 1.3 and f"({gain() - 1:+.0%})" in report
    held_out = {prompt.text for prompt in prompts.read(held_out_file(report))}
    assert held_out == set(Path("prompts.txt").read_text().split()) - set(trained_on) != set()
    assert sorted(path.name for path in Path("out/distill").glob("*.*")) == ["run.json"]
    assert (
        held_out_file(report).stat().st_mode & 0o777 == 0o600 and tmp_path / "out" not in held_out_file(report).parents
    )
    assert not Path("out/distill/examples").exists()
    held_out_file(report).rename("out/distill/held_out.jsonl")  # where an earlier release kept it
    again = distill(*kind)
    assert held_out_file(report).exists() and not Path("out/distill/held_out.jsonl").exists()
    assert again.out == report and "Nothing was trained" in again.err

    monkeypatch.chdir("draft")  # the result names its base model wherever it is used
    model = enable(load_model(tmp_path / "target"))
    assert tokens(model, str(tmp_path / "out")) == tokens(model)
    if kind is DRAFT:
        paths = [
            generate(model, fixed("model", 3, model=tmp_path / name)).speculation.paths for name in ("out", "draft")
        ]
        assert paths[0] == paths[1]


@pytest.mark.parametrize("kind", [DRAFT, HEAD])
def test_a_run_that_is_stopped_at_every_stage_ends_as_one_that_was_not(distill, kind, monkeypatch):
    distill(*kind, "--out", "whole")
    answering = raising(monkeypatch, examples, "answer", 3, kill)
    with pytest.raises(KilledError):
        distill(*kind)
    handler = signal.getsignal(signal.SIGINT)
    steps = raising(monkeypatch, Trainer, "_step", 4, lambda: signal.raise_signal(signal.SIGINT))
    assert "The same command goes on" in distill(*kind, status=130).err
    assert signal.getsignal(signal.SIGINT) is handler
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr("spec_plugins.training.trainer.SAVE_SECONDS", 0)
        raising(patch, Trainer, "_step", 3, kill)
        distill(*kind)
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr("spec_plugins.training.folder.RunFolder.publish_drafter", lambda *_: kill())
        distill(*kind)
    assert "Going on with the run" in distill(*kind).err
    assert weights("out") == weights("whole")
    assert next(steps) - 1 == state()["steps"] == state("whole")["steps"]  # no step was taken twice
    assert next(answering) - 1 == 1 + 2 * -(-state()["answers"] // 16)  # nor a batch, but the one that was cut


@pytest.fixture
def interrupted(distill, monkeypatch):
    """Kills a run once the target has given some answers."""

    def run(*flags):
        with monkeypatch.context() as patch, pytest.raises(KilledError):
            raising(patch, examples, "answer", 2, kill)
            distill(*flags)

    return run


@pytest.mark.parametrize(("kind", "own"), [(DRAFT, "adapter_config.json"), (HEAD, "config.json")])
def test_no_file_that_the_user_puts_in_the_folder_is_lost(distill, interrupted, kind, own):
    interrupted(*kind)
    mine = [Path("out", name) for name in ("README.md", "distill/examples/notes.txt", own)]
    for path in mine:
        path.write_text("mine")
    assert f"has a {own} already" in distill(*kind, "--minutes", "0.01", status=2).err
    mine[-1] = mine[-1].rename("out/moved.json")
    distill(*kind)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert list(Path("out/distill/examples").iterdir()) == [mine[1]]


@pytest.mark.parametrize("change", ["target", "draft", "template"])
def test_it_does_not_go_on_once_a_model_has_changed(distill, interrupted, change):
    interrupted(*DRAFT)
    if change == "template":
        Path("target/chat_template.jinja").write_text("{{ messages[0].content }}?")
    else:
        model = load_model(change)
        model.model.norm.weight.data[3] += 1e-3
        model.save_pretrained(change)
    message = distill(*DRAFT, status=2).err
    assert "has changed since it began" in message and "Going on" not in message


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_run_that_was_saved_with_no_digests_goes_by_its_answers(distill, interrupted, is_changed):
    interrupted(*HEAD)
    saved = json.loads((path := Path("out/distill/run.json")).read_text())
    path.write_text(json.dumps({key: saved[key] for key in ("version", "flags", "state")}))
    if is_changed:
        tiny(2, num_hidden_layers=4, initializer_range=0.05).save_pretrained("target")
    assert ("Going on" in distill(*HEAD, "--minutes", "0.01", status=2 * is_changed).err) != is_changed


def test_it_keeps_to_its_minutes(distill, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("spec_plugins.training.budget.time", SimpleNamespace(monotonic=lambda: now[0]))

    def taking(owner, name, seconds):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: now.append(now.pop() + seconds) or original(*a))

    taking(examples, "answer", 20), taking(Trainer, "_step", 5)
    distill(*HEAD, "--minutes", "2")
    assert now[0] == state()["seconds"] == 120
    assert state()["steps"] == 12


def test_it_writes_into_no_other_runs_folder(distill):
    def refusal(*flags):
        before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
        message = distill(*flags, status=2).err
        assert before == {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
        return message

    assert "holds config.json, and no run of distill" in refusal(*DRAFT, "--out", "draft")
    assert "Cannot use" in refusal(*DRAFT, "--out", "prompts.txt")
    distill(*DRAFT, "--minutes", "0.01")
    assert "holds another run: --draft is" in refusal(*HEAD)
    assert "--max-new-tokens is 12 there, and 9 here" in refusal(*DRAFT, "--max-new-tokens", "9")
    assert "--do-sample is False there" in refusal(*DRAFT, "--temperature", "0.5")
    with FileLock("out/distill/lock"):
        assert "Another distill is running" in refusal(*DRAFT)
    Path("prompts.txt").write_text("ab\nba")
    assert "--prompts is" in refusal(*DRAFT)
    Path("out/distill/run.json").write_text('{"version": 2}')
    assert "a later release wrote it" in refusal(*DRAFT)


def test_what_cannot_be_trained_is_refused_with_its_cause(distill):
    tiny(1).save_pretrained("foreign"), tokenizer("zyxwvutsrqponmlkjihgfedcba").save_pretrained("foreign")
    assert "another tokenizer than the target" in distill("--draft", "foreign", status=2).err
    get_peft_model(load_model("draft"), LoraConfig()).save_pretrained("adapter")
    assert "an adapter itself" in distill("--draft", "adapter", status=2).err
    save_with_tokenizer(tiny(1, max_position_embeddings=16), "short")
    assert "the draft's context holds 16" in distill("--draft", "short", status=2).err
    save_with_tokenizer(seq2seq("t5"), "t5")
    assert "only one of it and the target has an encoder" in distill(*DRAFT, "--model", "t5", status=2).err
    assert "no head for an encoder-decoder" in distill(*HEAD, "--model", "t5", status=2).err
    assert "nothing to draft" in distill(*HEAD, "--max-new-tokens", "2", "--out", "other", status=2).err
    Path("prompts.txt").write_text("ab\n" + "a" * 600)
    assert "Line 2: The prompt has 600 tokens" in distill(*HEAD, status=2).err
    Path("prompts.txt").write_text("ab\nab")
    assert "one distinct prompt" in distill(*HEAD, status=2).err


@pytest.mark.parametrize("kind", [DRAFT, HEAD])
@pytest.mark.parametrize("target", ["adapter", "int8", "bnb-8bit", "offloaded", "gpt2", "sampled", "bfloat16"])
def test_targets(distill, kind, target, monkeypatch):
    for module in ("trainer", "adapter") if target == "bfloat16" else ():  # as most CPUs are
        monkeypatch.setattr(f"spec_plugins.training.{module}.has_bfloat16_units", lambda device: False)
    flags = {"offloaded": ["--disk-layers", "1"], "sampled": ["--temperature", "0.05"]}.get(target, [])
    flags = ["--dtype", target] if target == "bfloat16" else flags
    if target == "adapter":  # whose folder has no tokenizer
        torch.manual_seed(0)
        get_peft_model(load_model("target"), LoraConfig(init_lora_weights=False)).save_pretrained("tuned")
        flags = ["--model", "tuned"]
    elif target == "gpt2":
        save_with_tokenizer(tiny(0, "gpt2", initializer_range=0.1), "target")
        save_with_tokenizer(tiny(1, "gpt2", initializer_range=0.1), "draft")
    distill(*kind, *flags or ["--quantize", target] * ("8" in target))
    assert gain() > 1


def test_an_adapter_for_an_encoder_decoder_on_conversations(distill):
    save_with_tokenizer(seq2seq("t5"), "target"), save_with_tokenizer(seq2seq("t5", 1), "draft")
    rows = [[{"role": "system", "content": "c"}, {"role": "user", "content": "ab" * n}] for n in range(1, 21)]
    Path("prompts.txt").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    report = distill(*DRAFT).out
    assert gain() > 1
    assert {prompt.content for prompt in prompts.read(held_out_file(report))} < {
        prompt.content for prompt in prompts.read("prompts.txt")
    }


@pytest.mark.parametrize("draft", ["mixtral", "llava"])
def test_a_draft_with_experts_or_a_vision_tower_loads_with_its_adapter(distill, draft):
    save_with_tokenizer(vision_language(47) if draft == "llava" else decoder(draft), "other")
    distill("--draft", "other", "--minutes", "0.01")
    assert state()["after"]["new_tokens"]
