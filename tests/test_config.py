"""Every form of `assistant=`, and the errors for wrong ones."""

import functools
import json
from pathlib import Path

import pytest
from helpers import generate, oracle, tiny, tokens
from transformers import AutoModelForCausalLM, GenerationConfig

from spec_plugins import ConfigError, enable, load_config, record
from spec_plugins.cli import main

TOML = """\
# Réglages
drafter = "self"
bits = 4
draft_tokens = 3

[verifier]
name = "rejection"

[engine]
kernels = "off"
"""
AS_DICT = {"drafter": "self", "bits": 4, "draft_tokens": 3, "verifier": "rejection", "engine": {"kernels": "off"}}


def used(model, assistant=None, **settings):
    """The names of the drafters that a call used."""
    with record() as runs:
        generate(model, assistant, max_new_tokens=4, **settings)
    return " ".join(runs[0].by_drafter) if runs else None


def test_each_form(model, folder):
    assert used(model, "ngram") == "ngram"
    assert used(model, True) == "ngram recycle"
    assert used(model, {"drafter": "auto", "model": folder, "draft_tokens": 2}) == "ngram model"
    assert used(model, oracle(tokens(model))) == "Scripted"
    for form in (folder, Path(folder), tiny(), {"model": folder}):
        assert used(model, form) == "model"
    assert used(model, False) is None
    assert used(model, None) is None


def test_the_call_beats_the_default_which_beats_the_toggle(model):
    model.generation_config.assistant = {"drafter": "self", "bits": 4}
    assert used(model) == "self"
    enable(model, "ngram")  # were they merged, ngram would get the option `bits`
    assert used(model) == "ngram"
    assert used(model, True) == "ngram recycle"
    assert used(model, False) is None
    enable(model, False)
    assert used(model) is None


def test_a_toggle_on_the_calls_generation_config(model):
    model.generation_config.assistant = "self"
    assert used(model, generation_config=GenerationConfig(assistant="ngram")) == "ngram"
    assert used(model, generation_config=GenerationConfig(assistant=False)) is None
    assert used(model, generation_config=GenerationConfig()) == "self"
    enable(model, True)
    assert used(model, generation_config=GenerationConfig(assistant=False)) is None
    assert used(model, generation_config=GenerationConfig(assistant="self")) == "ngram recycle"  # a copy of the toggle


def test_the_toggle_survives_saving(model, tmp_path):
    model.generation_config.assistant = AS_DICT
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "generation_config.json").read_text())["assistant"] == AS_DICT
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.generation_config.assistant == AS_DICT
    assert used(enable(loaded)) == "self"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_toml_file_equals_the_dict(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_text(TOML, encoding=encoding, newline=newline)
    assert load_config(tmp_path / "a.toml") == AS_DICT | {"verifier": {"name": "rejection"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"drafter = ngram", "not valid TOML.*line 1"), (TOML.encode("utf-16"), "not UTF-8")],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message) as error:
        load_config(tmp_path / "a.toml")
    assert "a.toml" in str(error.value)


@pytest.mark.parametrize(
    ("assistant", "message"),
    [
        (
            "ngrma",
            "Unknown drafter 'ngrma'. Choices: auto, cascade, .*ngram, .*recycle, self. Did you mean 'ngram'",
        ),
        ("gpt2", "'gpt2'.*openai-community/gpt2"),
        ({"verifier": "exact"}, "Unknown verifier 'exact'. Choices: block, coupled, greedy, rejection"),
        ({"verifier": {"name": "greedy", "slack": 1}}, "'greedy' verifier option 'slack'. Choices: .none."),
        ({"verifier": {"slack": 1}}, "needs the key 'name'"),
        ({"drafter": "self", "bit": 4}, "'self' drafter option 'bit'. Choices: backend, bits.*draft_tokens"),
        ({"drafter": "self", "bits": 3}, "'bits' must be 'auto' or 8 or 4, not 3"),
        ({"drafter": "self", "backend": "gpu"}, "'backend' must be 'auto' or 'native' or"),
        ({"drafter": "ngram", "min_match": "2"}, "'min_match' must be int"),
        ({"drafter": "ngram", "min_match": 0}, "'min_match' must be 1 or more"),
        ({"drafter": oracle([]), "bits": 4}, r"Options \(bits\) go with a name"),
        ("model", "needs the option 'model'"),
        ({"model": 3}, "must be a hub id, a folder or a loaded model"),
        (
            {"engine": {"kernel": "off"}},
            "engine option 'kernel'. Choices: calibrate, compile, fused, graphs, kernels, prefix_cache, static, trees",
        ),
        ({"engine": {"kernels": False}}, "'auto' or 'torch' or 'off'"),
        ({"engine": "off"}, "engine must be a dict"),
        *[
            ({"draft_tokens": n}, f"'auto' or a whole number from 0 to 128, not {n!r}")
            for n in (-1, 129, 2.5, True, "4")
        ],
        ("nobody/no-such-model", "'nobody/no-such-model'.*hub id.*folder"),
        ("./no-such-folder", "'./no-such-folder': there is no such folder.*hub id"),
        ("./settings.toml", "load_config"),
        (4, "assistant must be"),
    ],
)
def test_errors_name_the_fault_and_the_choices(model, assistant, message):
    with pytest.raises(ConfigError, match=message):
        generate(model, assistant)


def test_enable_checks_its_default_and_changes_nothing_when_it_is_wrong():
    model = tiny()
    with pytest.raises(ConfigError, match="Unknown drafter"):
        enable(model, "ngrma")
    assert "generate" not in vars(model)


def nested(depth, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), "ngram")


def test_a_setting_that_holds_itself_or_is_nested_too_deep(model):
    team, table = ["ngram"], {}
    team.append(team)
    table["drafters"] = [table]
    deep = [nested(2000, wrap) for wrap in (lambda x: [x], lambda x: {"drafters": [x]}, lambda x: {"engine": x})]
    for assistant in (team, table, {"documents": team}, {"verifier": {"name": "greedy", "x": team}}, *deep):
        for use in (generate, enable):
            with pytest.raises(ConfigError, match="holds itself, or is nested more than 40 levels deep"):
                use(model, assistant)
    assert used(model, assistant=nested(15, lambda x: {"drafters": [x]})) == "ngram"


@pytest.mark.parametrize(
    "text",
    ["drafters = " + "[" * 2000 + "]" * 2000, "a = " + "{a = " * 2000 + "1" + "}" * 2000, "a." * 900 + "a = 1"],
    ids=["arrays", "tables", "dotted keys"],
)
def test_a_file_that_is_nested_too_deep(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError, match="nested more than 40 levels deep"):
        load_config(tmp_path / "a.toml")


def test_a_flag_that_is_nested_too_deep(capsys):
    assert main(["generate", "abc", "--assistant", "[" * 50_000 + "]" * 50_000]) == 2
    assert "nested more than 40 levels deep" in capsys.readouterr().err
