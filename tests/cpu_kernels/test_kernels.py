from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import PROMPT, fixed, generate, tiny, tokens

from spec_plugins import ConfigError, enable, quantized_copy
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import formats, native, quantized, routing

needs_native = pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")


@pytest.fixture
def wide():
    """Large enough for its feed-forward layers to be routed."""
    return enable(tiny(intermediate_size=4096, mlp_bias=True))


@needs_native
@pytest.mark.parametrize("lanes", [8, 16], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("fmt", formats.WEIGHT_BITS)
def test_the_native_kernel(fmt, lanes):
    if lanes > native.cpu().lanes:
        pytest.skip("this CPU's registers are too narrow")
    kernel = native.Kernel(fmt, replace(native.cpu(), lanes=lanes))
    torch.manual_seed(0)
    for outer, inner in ((12, 32), (13, 64), (35, 96), (130, 8192)):
        weight, bias = torch.randn(outer, inner) / inner**0.5, torch.randn(outer)
        if fmt.startswith("int"):
            stored = formats.quantize(weight, formats.WEIGHT_BITS[fmt])
            exact = formats.dequantize(*stored)
        else:
            stored = weight.to(getattr(torch, fmt)), None
            exact = stored[0].float()
        x = torch.randn(inner, 70).T
        whole = kernel(x, *stored, bias)
        assert torch.allclose(whole, F.linear(x, exact, bias), atol=1e-4)
        for rows in range(19):  # a row's result does not depend on its company, to the last bit
            assert torch.equal(kernel(x[None, :rows], *stored, bias)[0], whole[:rows])


@needs_native
@pytest.mark.parametrize(
    ("dtype", "units", "taken"),
    [("float32", True, [12, 13]), ("bfloat16", True, [12]), ("bfloat16", False, None), ("float16", True, None)],
)
def test_many_rows_go_to_pytorch_only_where_the_cpu_has_units_for_them(monkeypatch, dtype, units, taken):
    seen, weight = [], torch.zeros(512, 512, dtype=getattr(torch, dtype))
    monkeypatch.setattr(native, "kernel", lambda fmt: lambda x, *rest: seen.append(len(x)))
    with torch.no_grad(), routing._Router(replace(native.cpu(), has_bfloat16_units=units)):
        for rows in (12, 13, 33):
            F.linear(weight[:rows], weight)
    assert seen == (taken or [12, 13, 33])


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.1)])
def test_rounding(bits, error):
    torch.manual_seed(0)
    weight = torch.randn(5000, 128)
    weight[0] = 0
    restored = formats.dequantize(*formats.quantize(weight, bits))
    assert (restored - weight).norm() / weight.norm() < error
    assert restored[0].abs().max() < 1e-12


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("rows", [1, 40])
def test_back_ends_agree_with_the_rounded_weights(backend, bits, rows):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(48, 64) / 8, torch.randn(48), torch.randn(1, rows, 64)
    layer = quantized.builder(backend, bits, weight.device)(weight, bias, bits)
    rounded = formats.dequantize(*formats.quantize(weight, bits))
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
    formats_used, kernel = [], native.kernel
    monkeypatch.setattr(native, "kernel", lambda fmt: formats_used.append(fmt) or kernel(fmt))
    settings = {"max_new_tokens": 2, "output_logits": True}
    plain = generate(wide.to(dtype), False, **settings)
    generate(wide, fixed("ngram", engine={"kernels": "off"}), **settings)
    assert not formats_used
    ours = generate(wide, "ngram", **settings)
    assert formats_used == [formats.FLOAT_FORMATS[dtype]] * 12  # 2 passes, 2 layers, 3 products
    assert torch.allclose(ours.logits[0], plain.logits[0], atol=0.1)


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
    monkeypatch.setattr(native, "kernel", None)
    for bits in (8, 4):
        out = generate(wide, fixed("self", bits=bits))
        assert out.sequences[0].tolist() == tokens(wide)
        assert out.speculation.accepted > 0
    with pytest.raises(ConfigError, match="'native' needs"):
        generate(wide, {"drafter": "self", "backend": "native"})
