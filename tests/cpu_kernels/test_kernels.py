from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import PROMPT, fixed, generate, tiny, tokens

from spec_plugins import ConfigError, enable, quantized_copy
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import formats, native, quantized, routing
from spec_plugins.kernels.eager_products import EagerProducts

needs_native = pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")


@pytest.fixture
def wide():
    """Large enough for oneDNN to take its feed-forward layers."""
    return enable(tiny(intermediate_size=4096, mlp_bias=True))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.1)])
def test_rounding(bits, error):
    torch.manual_seed(0)
    weight = torch.randn(5000, 128)
    weight[0] = 0
    restored = formats.dequantize(*formats.quantize(weight, f"int{bits}"), f"int{bits}")
    assert (restored - weight).norm() / weight.norm() < error
    assert restored[0].abs().max() < 1e-12


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("rows", [1, 40])
def test_back_ends_agree_with_the_rounded_weights(backend, bits, rows):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(48, 64) / 8, torch.randn(48), torch.randn(1, rows, 64)
    layer = quantized.builder(backend, bits, weight.device)(weight, bias, bits)
    rounded = formats.dequantize(*formats.quantize(weight, f"int{bits}"), f"int{bits}")
    assert torch.allclose(layer(x), F.linear(x, rounded, bias), atol=0.05)
    assert torch.allclose(layer.weight, rounded, atol=0.01)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_quantized_copy_shares_all_but_its_linear_layers(family):
    model = tiny(family=family)
    copy = quantized_copy(model)
    assert {id(p) for p in copy.parameters()} < {id(p) for p in model.parameters()}
    assert all("embed" in name or "wte" in name or "wpe" in name for name, p in copy.named_parameters() if p.dim() == 2)
    with torch.no_grad():
        assert 0 < (copy(PROMPT).logits - model(PROMPT).logits).norm() < 0.15 * model(PROMPT).logits.norm()


@pytest.mark.parametrize("kernels", ["auto", "torch", "off"])
def test_routed_output_equals_plain(wide, kernels):
    prompt = PROMPT.repeat(1, 5)
    assistant = fixed("self", engine={"kernels": kernels})
    assert tokens(wide, assistant, prompt=prompt) == tokens(wide, prompt=prompt)


@needs_native
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_speculative_passes_are_routed(wide, monkeypatch, dtype):
    settings, eager = {"max_new_tokens": 2, "output_logits": True}, {"drafter": "ngram", "engine": {"fused": False}}
    generate(wide.to(dtype), eager, **settings)  # the probe
    rows, linear = [], EagerProducts.linear
    monkeypatch.setattr(EagerProducts, "linear", lambda *args: rows.append(args[1].shape[1]) or linear(*args))
    plain = generate(wide, False, **settings)
    generate(wide, fixed("ngram", engine={"kernels": "off"}), **settings)
    assert not rows
    ours = generate(wide, eager, **settings)
    assert rows == [9] * 14 + [1] * 16  # 2 passes, each with 2 layers of 7 products and the output layer
    assert (ours.logits[0] - plain.logits[0]).norm() < 0.05 * plain.logits[0].norm()


@needs_native
@pytest.mark.parametrize(
    "function",
    [F.silu, F.gelu, partial(F.gelu, approximate="tanh"), torch.sigmoid],
    ids=["silu", "gelu", "tanh", "sigmoid"],
)
@torch.no_grad()
def test_a_routed_activation_treats_all_values_alike(wide, function):
    x = torch.cat([torch.linspace(-9, 9, 500), torch.tensor([-1e4, 1e4, 0])])
    with routing.routed(ModelTraits(wide), "auto")():
        whole, parts = function(x), torch.cat([function(part) for part in x.split(3)])
    assert torch.equal(whole, parts)
    torch.testing.assert_close(whole, function(x))


@needs_native
@pytest.mark.parametrize("is_transposed", [False, True])
@torch.no_grad()
def test_an_experts_row_has_the_same_bits_in_any_company(wide, is_transposed):
    weights = torch.randn(4, 64, 96) if is_transposed else torch.randn(4, 96, 64).mT
    x, experts = torch.randn(7, 64), [0, 0, 2, 2, 2, 2, 3]

    def product(rows):
        ends = torch.tensor([experts[row] for row in rows]).bincount(minlength=4).cumsum(0).int()
        return F.grouped_mm(x[rows], weights, offs=ends)

    with routing.routed(ModelTraits(wide), "auto")():
        together, alone = product(list(range(7))), torch.cat([product([row]) for row in range(7)])
    assert torch.equal(together, alone)
    torch.testing.assert_close(together, torch.einsum("rk,rkn->rn", x, weights[experts]), atol=1e-4, rtol=0)


@needs_native
@torch.no_grad()
def test_a_bound_weight_is_read_as_it_now_is_and_a_result_is_not_written_over(wide):
    layer, x = wide.lm_head, torch.randn(2, wide.lm_head.in_features)
    with routing.routed(ModelTraits(wide), "auto")():
        first = layer(x)
        layer.weight.mul_(2)
        second = layer(x)
        layer.weight.data = -layer.weight
        assert torch.equal(second, 2 * first) and torch.equal(layer(x), -second) and first.any()


def test_what_the_kernels_cannot_take_goes_to_pytorch(wide):
    weight = torch.randn(4096, 64)
    with torch.no_grad(), routing.routed(ModelTraits(wide), "auto")():
        with pytest.raises(RuntimeError, match="shapes"):
            F.linear(torch.randn(2, 32), weight)
        with torch.autocast("cpu"):
            assert F.linear(torch.randn(2, 64), weight).dtype == torch.bfloat16
        x = torch.randn(2, 4096)
        assert torch.allclose(F.linear(x, weight.T), x @ weight, atol=1e-3)


def test_without_the_native_kernel(wide, monkeypatch):
    monkeypatch.setattr(native, "cpu", lambda: None)
    for bits in (8, 4):
        out = generate(wide, fixed("self", bits=bits))
        assert out.sequences[0].tolist() == tokens(wide)
        assert out.speculation.accepted > 0
    with pytest.raises(ConfigError, match="'native' needs"):
        generate(wide, {"drafter": "self", "backend": "native"})
