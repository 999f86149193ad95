"""Costs are measured on the device and kept, and a copy that would be slow is not built."""

import json
from contextlib import nullcontext

import pytest
import simdevice
import torch
from accelerator import DEVICE, IS_SIMULATED, llm_int8, new, only_simulated
from helpers import Scripted, fixed, generate, oracle, save_with_tokenizer, tiny, tokens

from spec_plugins import Drafter, quantized_copy, stateless
from spec_plugins.cli import main
from spec_plugins.conformance.device import exactness, speed
from spec_plugins.kernels import quantized
from spec_plugins.probe import timing
from spec_plugins.runner import calibration
from spec_plugins.runner.costs import PASS_TOKENS


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path, no_calibration):
    """Tiny models are timed too, by the simulated device's count of its launches. Returns the files of each kind."""
    monkeypatch.setattr("spec_plugins.utils.files.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(calibration, "MIN_BYTES", 0)
    if IS_SIMULATED:
        clock = type("Clock", (), {"perf_counter": lambda: 1e-5 * simdevice.operators.total()})
        monkeypatch.setattr(timing, "time", clock)

    def of_kind(key):
        return [path for path in tmp_path.glob("costs-*.json") if key in json.loads(path.read_text())]

    return of_kind


def seconds(path):
    return json.loads(path.read_text())["seconds"]


def test_they_are_measured_once_for_each_path_and_touch_nothing(files, monkeypatch):
    model, hooked = new(), []
    model.lm_head.register_forward_hook(stateless(lambda *_: hooked.append(1)))
    assert generate(model, "ngram", max_new_tokens=4).speculation.target_passes == len(hooked)
    (passes,) = files("model")
    assert json.loads(passes.read_text())["rows"] == list(PASS_TOKENS)
    assert seconds(passes) == sorted(seconds(passes)) and min(seconds(passes)) > 0
    generate(new(), {"engine": {"graphs": True}}, max_new_tokens=4)
    (graphed,) = set(files("model")) - {passes}
    if IS_SIMULATED:
        assert 5 * seconds(graphed)[0] < seconds(passes)[0]
    monkeypatch.delattr(timing, "_steady_seconds")
    assert tokens(new(seed=1), "ngram") == tokens(new(seed=1))


def test_the_kept_costs_set_the_length_of_a_draft_and_whether_a_draft_model_runs(files):
    def stats(cost, assistant):
        path.write_text(json.dumps({"seconds": list(map(cost, PASS_TOKENS))}))
        return generate(model, assistant, max_new_tokens=40).speculation

    model = new()
    reference = tokens(model, max_new_tokens=40)
    generate(model, "ngram", max_new_tokens=2)
    (path,) = files("model")
    assert len(stats(lambda count: 1, oracle(reference)).by_position) > 16
    assert len(stats(lambda count: 1 if count <= 5 else count, oracle(reference)).by_position) == 4
    assert stats(lambda count: 1, {"model": new()}).accepted < 8  # its step costs the target's, so it is only tried


def test_a_drafter_that_is_not_timed_costs_the_same_share_on_a_slow_device(files):
    class Priced(Drafter):
        def start(self, call):
            shares.append(call.cost(head))
            return Scripted(lambda request: [])

    model, shares = new(), []
    head = new().model  # like a trained head, it has no `generate`
    generate(model, Priced(), max_new_tokens=2)
    (path,) = files("model")
    path.write_text(json.dumps({"seconds": [20 * duration for duration in seconds(path)]}))
    generate(model, Priced(), max_new_tokens=2)
    assert shares[0] == shares[1] > 0.5


def test_llm_int8_is_priced_as_it_runs(files, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny(initializer_range=0.15).save_pretrained(tmp_path)
    generate(new(), "ngram", max_new_tokens=2)
    (floats,) = files("model")
    generate(llm_int8(tmp_path), "ngram", max_new_tokens=2)
    (int8,) = set(files("model")) - {floats}
    block = PASS_TOKENS.index(5)  # its outliers and its attention take more launches for each token
    assert seconds(int8)[block] > 1.5 * seconds(int8)[0] > 1.5 * seconds(floats)[block]


@only_simulated
def test_timings_that_do_not_agree_are_not_kept(files, monkeypatch):
    ticks = iter(sum(0.2 / 1.3 ** (each % 32) for each in range(count)) for count in range(10**6))
    monkeypatch.setattr(timing.time, "perf_counter", ticks.__next__)
    model = new()
    with pytest.warns(UserWarning, match="spec-plugins calibrate"):
        assert tokens(model, "ngram", max_new_tokens=4) == tokens(model, max_new_tokens=4)
    assert not files("seconds")


def test_they_are_measured_outside_the_callers_modes_and_warn_of_nothing(files, monkeypatch):
    modes, steady = [], timing._steady_seconds
    monkeypatch.setattr(
        timing,
        "_steady_seconds",
        lambda run: modes.append(torch.overrides._get_current_function_mode()) or steady(run),
    )
    model = new(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.warns(UserWarning, match="runs without CUDA graphs") as caught:
        generate(model, {"model": new(), "verifier": "coupled", "engine": {"graphs": True}}, max_new_tokens=3)
    assert (len(caught), set(modes)) == (1, {None})


def test_the_command_shows_them(files, tmp_path, capsys):
    folder = save_with_tokenizer(tiny(), tmp_path / "target")
    assert main(["calibrate", "--model", folder, "--device", DEVICE]) == 0
    printed = capsys.readouterr().out
    assert "  ms  " in printed and len(files("seconds")) == 1
    assert all(str(path) in printed for path in files("seconds"))


def test_the_4_bit_operator_is_used():
    assert quantized.builder("auto", 4, torch.device(DEVICE)) is quantized.TorchInt4Linear


def test_8_bit_layers_are_multiples_of_32():
    with simdevice.like_mps() if IS_SIMULATED else nullcontext():
        copy = quantized_copy(model := new(), 8)
        assert (type(copy.model.layers[0].mlp.up_proj), type(copy.lm_head)) == (
            quantized.TorchInt8Linear,
            torch.nn.Linear,
        )
        assert generate(model, fixed("self", bits=8), max_new_tokens=8).speculation.accepted


def test_a_copy_with_no_fast_operator_does_not_draft(monkeypatch):
    monkeypatch.setattr(quantized, "_agrees", lambda *_: False)
    model = new()
    with pytest.warns(UserWarning, match="'ngram' in place of a quantized copy"):
        ours = generate(model, fixed("self"), max_new_tokens=8)
    assert list(ours.speculation.by_drafter) == ["ngram"]
    with pytest.warns(UserWarning, match="stays in floats"):
        assert generate(model, fixed("model", model=new(), bits=4), max_new_tokens=8).speculation.acceptance_rate == 1
    assert type(quantized_copy(model).model.layers[0].mlp.up_proj) is quantized.DequantizingLinear


def test_the_check_of_a_device(capsys, monkeypatch):
    if IS_SIMULATED:
        monkeypatch.setattr(speed, "_SMALL", (speed.Sizes(128, 64, 64, 1, 2, 1),) * 2)
        monkeypatch.setattr(speed, "_REPEATS", 1)
        monkeypatch.setattr(speed, "_LONG", 12)
        monkeypatch.setattr(exactness, "_NEW_TOKENS", 8)
    status = main(["check", "--device", DEVICE])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert printed.count("passed") == 3 * len(exactness.CHECKS) + 7
    assert "graph, round with a head" in printed
