"""`quantize(bits=4)` on the CPU kernels: the types and the bytes of a Q4_K_M file, with no more loss."""

import pickle

import gguf
import numpy as np
import pytest
import torch
from gguf_files import CHAT, original
from helpers import PROMPT, tiny, tokens
from native_families import build

from spec_plugins import enable, load_model, quantize
from spec_plugins.kernels import native, tiles
from spec_plugins.kernels.block_layers import BlockEmbedding, BlockLinear
from spec_plugins.kernels.block_rounding import ENCODERS, round_to_tiles
from spec_plugins.quantization.equalization import importance

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the kernels do not run on this machine")
# Squared errors on normal weights, as llama.cpp's own rounding leaves them. The gguf package writes no such types.
BOUNDS = {"Q4_K": 5.12e-3, "Q6_K": 3.13e-4}


def rounded(ggml_type, weight, importance=None):
    return tiles.values(ggml_type, round_to_tiles(ggml_type, weight, importance), np.arange(len(weight)), torch.float32)


def types(model):
    return {path: module.ggml_type for path, module in model.named_modules() if hasattr(module, "ggml_type")}


@pytest.mark.parametrize("ggml_type", ENCODERS)
def test_each_type_rounds_as_closely_as_llama_cpp(ggml_type):
    weight = torch.randn(70, 1024, generator=torch.Generator().manual_seed(0))
    if (bound := BOUNDS.get(ggml_type)) is None:
        kind = gguf.GGMLQuantizationType[ggml_type]
        bound = np.square(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind) - weight.numpy()).mean()
    assert (rounded(ggml_type, weight) - weight).square().mean() < bound

    flat = torch.tensor([0.0, 0.5, -0.5])[:, None].repeat(1, 256)
    torch.testing.assert_close(rounded(ggml_type, flat), flat, atol=5e-3, rtol=0)


def test_an_important_column_gets_a_smaller_error():
    weight, factors = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)), torch.ones(512)
    factors[::32] = 1000
    plain, weighted = ((rounded("Q4_K", weight, counts) - weight)[:, ::32].norm() for counts in (None, factors))
    assert weighted < 0.5 * plain


def test_it_has_the_types_and_the_bytes_of_llama_cpps_file():
    model, file = quantize(original("chat"), 4), load_model(CHAT, dtype="float32")
    assert types(model) == types(file)
    assert model.get_memory_footprint() == file.get_memory_footprint()
    assert model.lm_head.codes is model.get_input_embeddings().codes


def test_some_layers_get_more_bits():
    model = quantize(tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=8, tie_word_embeddings=False), 4)
    wider = {path for path, ggml_type in types(model).items() if ggml_type != "Q4_K"}
    parts = "self_attn.v_proj", "mlp.down_proj"
    assert wider == {"lm_head", *(f"model.layers.{index}.{part}" for index in (0, 3, 6, 7) for part in parts)}


@pytest.mark.parametrize("family", ["Granite MoE", "gpt-oss", "Gemma 3", "Gemma 4 E2B and E4B", "GPT-2"])
@torch.no_grad()
def test_a_family_stays_close_and_can_be_stored(family, monkeypatch):
    model, floats = quantize(build(family), 4), build(family)
    assert isinstance(model.get_output_embeddings(), BlockLinear)
    assert isinstance(model.get_input_embeddings(), BlockEmbedding)
    for key, tensor in model.state_dict().items():
        assert (tensor - floats.state_dict()[key]).norm() <= 0.1 * tensor.norm(), key
    floats.load_state_dict(model.state_dict())
    errors = (model(PROMPT).logits - floats(PROMPT).logits).norm(dim=-1) / floats(PROMPT).logits.norm(dim=-1)
    assert errors.median() < 0.05

    stored = pickle.dumps(model)
    monkeypatch.setattr(native, "cpu", lambda: None)
    torch.testing.assert_close(pickle.loads(stored)(PROMPT).logits, floats(PROMPT).logits, atol=1e-3, rtol=0)


def test_one_huge_input_does_not_spoil_its_group():
    weight, sizes = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)), torch.ones(1024)
    sizes[0] = 1e5
    assert (rounded("Q4_K", weight, importance(sizes)) - weight)[:, :32].norm() < 0.1 * weight[:, :32].norm()


@pytest.mark.parametrize("ggml_type", ENCODERS)
def test_a_weight_that_is_not_finite_stays_so(ggml_type):
    weight = torch.ones(3, 256)
    weight[0, 5], weight[1, 200] = torch.nan, torch.inf
    assert rounded(ggml_type, weight).isfinite().all(1).tolist() == [False, False, True]


@pytest.mark.parametrize(("family", "settings"), [("GPT-2", {}), ("Mixtral", {"intermediate_size": 96})])
def test_an_8_bit_model_goes_on_to_4(family, settings):
    model, floats = quantize(quantize(build(family, **settings)), 4), build(family, **settings)
    for key, tensor in model.state_dict().items():
        assert (tensor - floats.state_dict()[key]).norm() <= 0.1 * tensor.norm(), key


def test_another_family_keeps_its_embeddings_and_generates():
    model = quantize(tiny(family="olmo"), 4)  # it has no other parameter, from which to tell its device
    assert types(model) and type(model.get_input_embeddings()) is torch.nn.Embedding
    assert tokens(enable(model), "ngram") == tokens(model)


def test_a_checkpoint_with_another_vocabulary_is_refused():
    with pytest.raises(RuntimeError, match="has 47 rows, and the layer has 48"):
        quantize(tiny(), 4).load_state_dict(tiny(vocab_size=47).state_dict())


def test_without_rounded_inputs_the_output_layer_stays():
    model = quantize(tiny(), 4, round_inputs=False)
    assert not types(model) and type(model.lm_head) is torch.nn.Linear and model.quantized_bits == 4
