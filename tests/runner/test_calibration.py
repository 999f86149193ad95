"""Costs that are measured once and kept."""

import itertools
import json

import pytest
import torch
from families import seq2seq
from helpers import fixed, generate, oracle, tiny, tokens
from peft import LoraConfig, get_peft_model

from spec_plugins import enable, stateless
from spec_plugins.cli import main
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native
from spec_plugins.runner import calibration, cost_files
from spec_plugins.utils import files

pytestmark = pytest.mark.slow


class Clock:
    """An idle machine's, whatever else runs beside the tests. Each sample takes 10 microseconds."""

    def __init__(self):
        self.running = self.waiting = 0.0

    def thread_time(self):
        return self.running

    def perf_counter(self):
        self.running += 1e-5
        return self.running + self.waiting


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(calibration, "time", Clock())
    return calibration.time


@pytest.fixture(autouse=True)
def measured(monkeypatch):
    """Counts the measurements, and takes them of tiny models too."""
    taken, measure = [], calibration._measure
    monkeypatch.setattr(calibration, "MIN_BYTES", 0)
    monkeypatch.setattr(calibration, "_measure", lambda *arguments: taken.append(1) or measure(*arguments))
    return taken


def test_it_is_taken_once_for_a_shape_of_model_and_touches_nothing(model, measured, calibrations):
    hooked, state = [], torch.get_rng_state()
    model.lm_head.register_forward_hook(stateless(lambda *_: hooked.append(1)))
    assert generate(model, "ngram").speculation.target_passes == len(hooked)
    assert torch.equal(torch.get_rng_state(), state)
    generate(enable(tiny(1)), fixed("ngram", "auto", engine={"fused": False}))  # eager, as the hooked one is
    assert len(measured) == 1
    (path,) = calibrations.glob("*.json")
    kept = json.loads(path.read_text())
    assert kept["rows"] == list(calibration.ROWS)
    assert kept["seconds"] == sorted(kept["seconds"])
    generate(enable(tiny(intermediate_size=96)), "ngram")
    assert len(measured) == 2


def test_it_is_taken_again_for_other_kernels(model, measured, monkeypatch):
    generate(model, "ngram")
    generate(model, fixed("ngram", "auto", engine={"fused": False}))
    monkeypatch.setattr(native, "toolchain", lambda: ["another compiler"])
    generate(model, "ngram")
    monkeypatch.setattr(files, "source_digest", lambda *packages: "other code")
    generate(model, "ngram")
    assert len(measured) == 3 + (native.cpu() is not None)


def test_the_kept_costs_set_the_length_of_a_draft(model, calibrations):
    def longest(seconds):
        path.write_text(json.dumps({"seconds": list(map(seconds, calibration.ROWS))}))
        return len(generate(model, oracle(reference), max_new_tokens=100).speculation.by_position)

    reference = tokens(model, max_new_tokens=100)
    generate(model, "ngram")
    (path,) = calibrations.glob("*.json")
    assert longest(lambda rows: 1) == 31
    assert longest(lambda rows: 1 if rows <= 6 else rows) == 5
    assert longest(lambda rows: rows) == 0


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"seconds": [1]}', b"\xff\xfe\x00"])
def test_a_damaged_file_is_measured_again(model, measured, calibrations, damage):
    generate(model, "ngram", max_new_tokens=2)
    next(calibrations.glob("*.json")).write_bytes(damage)
    for _ in range(2):
        generate(model, "ngram", max_new_tokens=2)
    assert len(measured) == 2


def test_none_is_taken_if_it_is_turned_off_or_cannot_be_kept(model, measured, calibrations):
    generate(model, {"drafter": "ngram", "engine": {"calibrate": False}})
    calibrations.parent.write_text("a file, where the folder would go")
    assert tokens(model, "ngram") == tokens(model)
    assert not measured


def half_with_float32_layers():
    model = seq2seq("t5").bfloat16()
    for block in (*model.encoder.block, *model.decoder.block):
        block.layer[-1].DenseReluDense.wo.float()
    return model


@pytest.mark.parametrize(
    "build",
    [half_with_float32_layers, lambda: get_peft_model(tiny(), LoraConfig(target_modules=["embed_tokens"])).eval()],
    ids=["mixed dtypes", "an adapted embedding"],
)
def test_layers_that_take_another_input(build, measured, calibrations):
    assert generate(enable(build()), "ngram", max_new_tokens=3).speculation.new_tokens == 3
    assert len(measured) == len(list(calibrations.glob("*.json"))) == 1


def test_a_busy_machines_timings_are_not_kept(model, measured, calibrations, monkeypatch):
    with monkeypatch.context() as busy:
        busy.setattr(calibration.time, "thread_time", lambda: 0.0)  # the thread never has a core
        busy.setattr(calibration.time, "perf_counter", itertools.count().__next__)
        with pytest.warns(UserWarning, match="spec-plugins calibrate") as caught:
            assert tokens(model, "ngram") == tokens(model, "ngram") == tokens(model)
    assert len(caught) == len(measured) == 1
    assert not list(calibrations.glob("*.json"))
    with cost_files.afresh():
        generate(model, "ngram")
    assert len(list(calibrations.glob("*.json"))) == 1


def test_a_sample_that_was_interrupted_is_taken_again(model, calibrations, clock):
    pauses, forward = [0.5], model.lm_head.forward

    def interrupted_once(x):
        clock.waiting += pauses.pop() if pauses and x.shape[1] == calibration.ROWS[-1] else 0
        return forward(x)

    model.lm_head.forward = interrupted_once
    generate(model, "ngram", max_new_tokens=2)
    assert json.loads(next(calibrations.glob("*.json")).read_text())["seconds"][-1] < 0.5
    assert not pauses


@pytest.mark.filterwarnings("ignore:Planning from estimates")
@pytest.mark.parametrize(
    ("seconds", "kept"),
    [(lambda rows: 0.5 + rows / 200, False), (lambda rows: rows / 2, True), (lambda rows: 1e-3, True)],
    ids=["high and flat", "high and steep", "low and flat"],
)
def test_the_shape_of_the_curve_gives_away_threads_that_wait(model, calibrations, monkeypatch, seconds, kept):
    monkeypatch.setattr(calibration, "_measure", lambda *_: list(map(seconds, calibration.ROWS)))
    generate(model, "ngram", max_new_tokens=2)
    assert bool(list(calibrations.glob("*.json"))) == kept


def test_the_command_measures_again_and_shows_what_is_stored(folder, measured, calibrations, capsys, monkeypatch):
    command = ["calibrate", "--model", folder, "--assistant", "self"]
    assert main(command) == main(command) == 0
    assert len(measured) == 4  # the target and its copy, twice
    printed, stored = capsys.readouterr().out, {path: path.read_text() for path in calibrations.glob("*.json")}
    for path, text in stored.items():
        assert str(path) in printed
        assert f"{1000 * json.loads(text)['seconds'][-1]:.1f}" in printed
    monkeypatch.setattr(calibration, "_measure", lambda *_: None)
    assert main(command) == 1
    assert "too busy" in capsys.readouterr().out
    assert {path: path.read_text() for path in calibrations.glob("*.json")} == stored
    monkeypatch.setattr(calibration, "MIN_BYTES", 1 << 26)
    assert main(command) == 0
    assert "less than 64 MB" in capsys.readouterr().out


def test_with_no_draft_tokens_nothing_is_started_or_timed(model, measured):
    stats = generate(model, fixed("model", 0, model="./no-such-folder")).speculation
    assert (stats.tokens_per_pass, stats.by_drafter, measured) == (1, {}, [])


def test_an_implausible_file_is_measured_again(model, measured, calibrations, monkeypatch):
    monkeypatch.setattr(calibration, "_JUDGED_BYTES", 0)
    generate(model, "ngram", max_new_tokens=2)
    (path,) = calibrations.glob("*.json")
    path.write_text(json.dumps({"seconds": [0.5] * len(calibration.ROWS)}))
    for _ in range(2):
        generate(model, "ngram", max_new_tokens=2)
    assert len(measured) == 2
    assert json.loads(path.read_text())["seconds"][0] < 0.5


def test_a_target_in_training_mode_is_timed_like_its_copy_and_moves_no_generator(measured):
    model = get_peft_model(tiny(), LoraConfig(lora_dropout=0.5)).get_base_model().train()
    state = torch.get_rng_state()
    assert calibration.linear_seconds(ModelTraits(model), "auto", 1)
    assert torch.equal(torch.get_rng_state(), state)
