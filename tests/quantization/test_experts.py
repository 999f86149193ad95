"""Quantized experts, as a module, as a checkpoint and in a copy."""

import copy
import pickle

import pytest
import torch
from helpers import PROMPT
from native_families import build

from spec_plugins import UnsupportedError, quantize, quantized_copy
from spec_plugins.kernels import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(native.cpu() is None, reason="only the native back end rounds experts"),
]


@pytest.mark.parametrize("name", ["Granite MoE", "gpt-oss", "Qwen3-VL with experts"])
@torch.no_grad()
def test_they_shrink_and_are_saved_as_floats(name, tmp_path):
    original = build(name, initializer_range=0.1)
    model = quantize(copy.deepcopy(original))
    logits = model(PROMPT).logits
    wanted = original(PROMPT).logits
    assert 0 < ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.05
    assert model.get_memory_footprint() < 0.5 * original.get_memory_footprint()
    assert torch.equal(pickle.loads(pickle.dumps(model))(PROMPT).logits, logits)

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(PROMPT).logits, logits, atol=1e-3, rtol=0)
    other = quantize(build(name, seed=1))
    other.load_state_dict(original.state_dict())
    assert torch.equal(other(PROMPT).logits, logits)


@torch.no_grad()
def test_a_copy_on_another_back_end_keeps_them_and_a_write_is_refused():
    model = quantize(build("Mixtral", initializer_range=0.1))
    logits = model(PROMPT).logits
    assert (quantized_copy(model, backend="torch")(PROMPT).logits - logits).norm() < 0.5 * logits.norm()
    with pytest.raises(UnsupportedError):
        model.model.layers[0].mlp.experts.down_proj.zero_()


def test_gradients_flow_through_them():
    model = quantize(build("Mixtral"))
    model(PROMPT, labels=PROMPT).loss.backward()
    assert model.model.layers[0].post_attention_layernorm.weight.grad.any()


@torch.no_grad()
def test_a_copy_comes_back_from_the_disk(monkeypatch):
    monkeypatch.setattr("spec_plugins.quantization.disk_copy.MIN_BYTES", 0)
    model = build("Mixtral", hidden_size=512, initializer_range=0.03).bfloat16()
    first = quantized_copy(model, 4, "native", on_disk=True)
    monkeypatch.setattr("spec_plugins.kernels.quantized._round", pytest.fail)
    assert torch.equal(quantized_copy(model, 4, "native", on_disk=True)(PROMPT).logits, first(PROMPT).logits)
