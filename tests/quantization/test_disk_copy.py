"""A quantized copy that the next process reads from the cache folder."""

import pytest
import torch
from helpers import PROMPT, fixed, generate, tiny
from peft import LoraConfig, get_peft_model

from spec_plugins import enable, quantized_copy
from spec_plugins.kernels import native, products
from spec_plugins.quantization import disk_copy

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine"),
]


@pytest.fixture(autouse=True)
def roundings(monkeypatch):
    calls, round_weight = [], products.round_weight
    monkeypatch.setattr(disk_copy, "MIN_BYTES", 0)
    monkeypatch.setattr(products, "round_weight", lambda *arguments: calls.append(1) or round_weight(*arguments))
    return calls


@pytest.fixture
def files(calibrations):
    return lambda: sorted(calibrations.glob("copy-*"))


@torch.no_grad()
def logits(model, bits=4, on_disk=True):
    return quantized_copy(model, bits, "native", round_inputs=True, on_disk=on_disk)(PROMPT).logits


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "build",
    [lambda: tiny(hidden_size=512, mlp_bias=True).bfloat16(), lambda: tiny(family="gpt2")],
    ids=["llama", "gpt2"],
)
def test_it_has_the_bits_of_one_that_is_built(build, bits, roundings, files):
    built = logits(build(), bits)
    roundings.clear()
    assert torch.equal(logits(build(), bits), built)
    assert (roundings, len(files())) == ([], 1)


@pytest.mark.parametrize("change", ["a value", "the config", "the bits"])
def test_no_other_model_gets_it(change, files):
    logits(tiny(hidden_size=512))
    other, bits = tiny(hidden_size=512, **{"rms_norm_eps": 0.5} if change == "the config" else {}), 4
    if change == "a value":
        other.model.layers[1].mlp.up_proj.weight.data[3, 77] += 1
    bits = 8 if change == "the bits" else bits
    assert torch.equal(logits(other, bits), logits(other, bits, on_disk=False))
    assert len(files()) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-999] + bytes(999),
        lambda data: data.replace(b'.codes"', b'.coder"', 1),
        lambda data: data.replace(b"layers.1.", b"layers.7."),
        lambda data: data[:-24] + data[-16:-8] + data[-24:-16] + data[-8:],
    ],
    ids=["empty", "cut", "zeroed", "a buffer's name", "a layer's name", "two words swapped"],
)
def test_a_damaged_file_is_made_again(damage, files):
    built = logits(tiny())
    (path,) = files()
    path.write_bytes(damage(whole := path.read_bytes()))
    assert torch.equal(logits(tiny()), built)
    assert path.read_bytes() == whole


def test_the_two_that_were_used_last_are_kept(files, roundings):
    for seed in (0, 1, 0, 2):
        logits(tiny(seed=seed))
    roundings.clear()
    logits(tiny(seed=0))
    assert (roundings, len(files())) == ([], 2)


def test_nothing_is_saved_where_it_may_not_be(monkeypatch, files, tmp_path):
    logits(get_peft_model(tiny(), LoraConfig()).get_base_model())
    monkeypatch.setenv("SPEC_PLUGINS_DISK_COPIES", "0")
    built = logits(tiny())
    monkeypatch.setenv("SPEC_PLUGINS_DISK_COPIES", "off")
    with pytest.warns(UserWarning, match="SPEC_PLUGINS_DISK_COPIES"):
        logits(tiny())
    assert not files()
    monkeypatch.delenv("SPEC_PLUGINS_DISK_COPIES")
    (tmp_path / "cache").touch()  # so it cannot be a folder
    assert torch.equal(logits(tiny()), built)


def test_a_drafter_saves_only_if_asked_to_and_only_the_weights_that_it_met_first(files, monkeypatch):
    monkeypatch.delenv("SPEC_PLUGINS_DISK_COPIES", raising=False)
    generate(enable(tiny()), fixed("self"), max_new_tokens=4)
    assert not files()
    monkeypatch.setenv("SPEC_PLUGINS_DISK_COPIES", "2")
    model = enable(tiny())
    for _ in range(2):
        generate(model, fixed("self"), max_new_tokens=4)
        model.lm_head.weight.data += 0.01
    assert [path.stat().st_mode & 0o777 for path in files()] == [0o600]
