"""What each release saved still opens, and its public surface still stands. `released/save.py` adds a release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from released import probes, surface
from transformers import AutoModelForCausalLM

from spec_plugins import disable, enable, load_config
from spec_plugins.kernels import native

RELEASES = sorted(path.parent for path in Path(__file__).with_name("released").glob("*/expected.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def read(path):
    return json.loads(path.read_bytes())


def files(section):
    """List each release's files of one kind, with what the release made of them."""
    return [
        pytest.param(release / name, expected, id=f"{release.name}/{name}")
        for release in RELEASES
        for name, expected in read(release / "expected.json")[section].items()
    ]


def each_file(section):
    return pytest.mark.parametrize(("path", "expected"), files(section))


def unpickle(path):
    return torch.load(path, weights_only=False)


def sampled_run(model, **settings):
    """Trace a seeded call. Unlike greedy tokens, the trace changes with the drafter, the verifier and the engine."""
    torch.manual_seed(0)
    output = probes.generate(model, 40, do_sample=True, **settings)
    stats = output.speculation
    return output.sequences.tolist(), stats.origins, stats.by_position, stats.by_drafter, stats.paths


def assert_keeps_its_default(model, expected):
    assert probes.greedy_tokens(model) == expected["tokens"]
    assert probes.drafters(model) == expected["drafters"]
    if expected["assistant"] is not None:  # JSON cannot hold a default that is a loaded model
        assert sampled_run(model) == sampled_run(model, assistant=expected["assistant"])


@each_file("enabled")
def test_an_enabled_model(path, expected):
    model = unpickle(path)
    assert_keeps_its_default(model, expected)
    assert "generate" not in vars(disable(model))


def assert_same_quantized_model(model, expected):
    assert model.quantized_bits == expected["bits"]
    capability = torch.backends.cpu.get_cpu_capability()
    if expected.get("packed_for", capability) != capability:
        pytest.skip(f"PyTorch packed these weights for {expected['packed_for']}, and reads them as for {capability}")
    # Allow for the PyTorch back end's bfloat16, which rounds differently on each kind of CPU.
    assert probes.last_logits(model) == pytest.approx(expected["logits"], abs=0.05)
    assert probes.greedy_tokens(model) == expected["tokens"]
    assert {key: list(tensor.shape) for key, tensor in model.state_dict().items()} == expected["shapes"]
    assert probes.greedy_tokens(enable(model), assistant="ngram") == expected["tokens"]


@each_file("quantized")
def test_a_quantized_model(path, expected):
    assert_same_quantized_model(unpickle(path), expected)


@each_file("quantized")
def test_a_quantized_model_where_the_native_kernel_does_not_run(path, expected, monkeypatch):
    monkeypatch.setattr(native, "cpu", lambda: None)
    assert_same_quantized_model(unpickle(path), expected)


@each_release
def test_a_toggle(release):
    model = enable(AutoModelForCausalLM.from_pretrained(release / "model"))
    assert_keeps_its_default(model, read(release / "expected.json")["toggle"])


@each_release
def test_a_config_file(release, monkeypatch):
    monkeypatch.chdir(release)  # the file names its draft model by a relative path
    expected, assistant = read(release / "expected.json")["config"], load_config("config.toml")
    assert assistant == expected["assistant"]
    assert_keeps_its_default(enable(AutoModelForCausalLM.from_pretrained("model"), assistant), expected)


@each_file("results")
def test_results(path, expected, tmp_path):
    assert set(expected) <= set(probes.report_figures(shutil.copy(path, tmp_path)))
    assert "plain generate" in (tmp_path / path.name).with_suffix(".html").read_text(encoding="utf-8")


@each_release
def test_the_public_surface(release):
    assert surface.breaks(read(release / "surface.json"), surface.describe()) == []


def function(example):
    return {"f": {"kind": "function", "parameters": surface.parameters_of(example)}}


def flag(**facts):
    return {"f": {"parameters": [{"name": "--x", "kind": "keyword_only", "nargs": None, **facts}]}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (function(lambda a: 0), {}, "f is gone"),
        (function(lambda a, b=1: 0), function(lambda a: 0), "f: b is gone"),
        (function(lambda a=1: 0), function(lambda b=1: 0), "f: a is gone"),
        (function(lambda a, **rest: 0), function(lambda a: 0), "f: rest is gone"),
        (function(lambda a, b: 0), function(lambda b, a: 0), "f changed its order"),
        (function(lambda a, b=1: 0), function(lambda a, c=2, b=1: 0), "f changed its order"),
        (function(lambda a: 0), function(lambda a, *, b: 0), "f: b is new and required"),
        (function(lambda a=1: 0), function(lambda a=2: 0), "f: a changed its default from 1 to 2"),
        (function(lambda a=None: 0), function(lambda a: 0), "f: a changed its default"),
        (function(lambda a: 0), function(lambda *, a: 0), "f: a changed its kind"),
        (flag(choices=["a", "b"]), flag(choices=["a"]), "f: --x changed its choices"),
        (flag(), flag(choices=["a"]), "f: --x now takes only"),
        (flag(), flag(nargs=2), "f: --x changed its nargs"),
        ({"f": {"bases": ["ValueError"]}}, {"f": {"bases": ["Exception"]}}, "f changed its bases"),
        ({"f": {"abstract": []}}, {"f": {"abstract": ["start"]}}, "f changed its abstract"),
    ],
)
def test_the_comparison_finds_a_break(old, new, message):
    (found,) = surface.breaks(old, new)
    assert found.startswith(message)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, function(lambda a: 0)),
        (function(lambda a: 0), function(lambda a=1, b=2, *more, c=3, **rest: 0)),
        (function(lambda *, a, b: 0), function(lambda *, b, a: 0)),
        (flag(choices=["a"]), flag(choices=["b", "a"])),
        (flag(choices=["a"]), flag()),
        ({"f": {"bases": ["Exception"]}}, {"f": {"bases": ["ValueError", "Exception"]}}),
    ],
)
def test_the_comparison_allows_an_addition(old, new):
    assert surface.breaks(old, new) == []
