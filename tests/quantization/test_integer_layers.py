"""Layers that round their inputs too, and the input scales that pay for that."""

import pickle

import pytest
import torch
from helpers import PROMPT, fixed, generate, tiny
from peft import LoraConfig, get_peft_model

from spec_plugins import enable, quantize, quantized_copy
from spec_plugins.kernels import native
from spec_plugins.kernels.quantized import IntegerLinear

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine")


def wide(**settings):
    """A few of its inputs are far larger than the rest, as a trained model's are."""
    model = tiny(hidden_size=512, intermediate_size=544, initializer_range=0.02, **settings)
    for name, weight in model.named_parameters():
        if name.endswith("layernorm.weight"):
            weight.data[::100] = 12
    return model


def integer_layers(model):
    return [module for module in model.modules() if type(module) is IntegerLinear]


@pytest.mark.parametrize(
    ("dtype", "round_inputs", "count"),
    [(torch.bfloat16, None, 14), (torch.bfloat16, False, 0), (torch.float32, None, 0), (torch.float32, True, 14)],
)
def test_they_are_the_default_in_16_bits_only(dtype, round_inputs, count):
    assert len(integer_layers(quantize(wide(vocab_size=5).to(dtype), round_inputs=round_inputs))) == count


@torch.no_grad()
def test_the_scales_make_4_bits_more_accurate():
    model, ids = wide(), torch.arange(48)[None]
    copies = (quantized_copy(model, 4, round_inputs=each) for each in (True, False))
    integer, floats = ((each.model(ids)[0] - model.model(ids)[0]).norm() for each in copies)
    assert integer < floats


@pytest.mark.parametrize("bits", [8, 4])
def test_a_cast_or_a_pickle_keeps_the_kernel_and_the_logits(bits):
    def logits(model):
        out = generate(enable(model), fixed("ngram"), max_new_tokens=2, output_logits=True)
        assert out.speculation.paths["target"] == "native"
        return torch.cat(out.logits)

    model = quantize(wide().bfloat16(), bits)
    wanted = logits(model)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), wanted)
    assert torch.equal(logits(model.half().bfloat16()).argmax(-1), wanted.argmax(-1))
    assert all(layer.native_weight() for layer in integer_layers(model))


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_a_checkpoint_holds_the_scaled_weights_and_one_without_scales_is_not_rounded_again(bits):
    for rounds in (True, False):
        saved, loaded = quantize(wide().bfloat16(), bits, round_inputs=rounds), wide().bfloat16()
        loaded.load_state_dict(saved.state_dict())
        wanted = saved(PROMPT).logits
        assert (loaded(PROMPT).logits - wanted).norm() < 0.05 * wanted.norm()
    assert not integer_layers(quantize(loaded, bits))


def test_a_copy_is_the_same_whatever_was_built_before_it():
    model, reuse = get_peft_model(wide(), LoraConfig(init_lora_weights=False)).eval().get_base_model(), {}
    first = integer_layers(quantized_copy(model, round_inputs=True, reuse=reuse))
    model.model.layers[0].self_attn.v_proj.lora_B.default.weight.data *= 50
    assert integer_layers(quantized_copy(model, round_inputs=True, reuse=reuse)) == first
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight[7] = 30
    again, fresh = (integer_layers(quantized_copy(model, round_inputs=True, reuse=each)) for each in (reuse, None))
    assert all(torch.equal(one.codes, other.codes) for one, other in zip(again, fresh, strict=True))
    assert not torch.equal(again[0].input_scales, first[0].input_scales)
