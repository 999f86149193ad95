"""Each kernel on each instruction set: its values, and that a position's bits do not depend on what shares its pass."""

import re
from dataclasses import replace
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf_files import random_blocks
from helpers import tiny
from native_families import build as family
from native_families import with_lora

from spec_plugins import quantized_copy
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import formats, native, products, tiles
from spec_plugins.kernels.attention import EagerAttention
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.kv_views import RowView
from spec_plugins.kernels.operands import Operand
from spec_plugins.kernels.recurrent_state import History, RecurrentSpec
from spec_plugins.kernels.segments import Segment
from spec_plugins.models.decoder import Decoder

emulator = pytest.importorskip("emulator", reason="needs llvmlite")
FLOATS = list(formats.FLOAT_FORMATS)
OPTIMIZED = native.optimized


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "AVX2")) for name in emulator.NAMES])
def isa(request, monkeypatch):
    emulator.use(request.param, monkeypatch)
    torch.manual_seed(0)
    return request.param


def assert_rows_are_independent(function, x, isa):
    whole = function(x)
    for rows in (1, 2, 7, 17, 30) if isa == "NEON" else (*range(19), 28, 29, 33, 65):
        assert torch.equal(function(x[3 : 3 + rows]), whole[3 : 3 + rows])
    return whole


@pytest.mark.parametrize("fmt", formats.FORMATS)
def test_the_float_product(isa, fmt):
    for N, K in ((12, 32), (13, 1056), (35, 96), (26, 8192)):
        weight, bias, x = torch.randn(N, K) / K**0.5, torch.randn(N), torch.randn(K, 101).T
        if fmt in formats.QUANTIZED_FORMATS:
            exact = formats.dequantize(*(stored := formats.quantize(weight, fmt)), fmt)
        else:
            exact = (stored := [weight.to(getattr(torch, fmt))])[0].float()
        layer = products.Weight.of(fmt, *stored)
        whole = assert_rows_are_independent(lambda rows: layer.linear(rows, bias), x, isa)  # noqa: B023
        torch.testing.assert_close(whole, F.linear(x, exact, bias), atol=1e-4, rtol=0)


def test_the_bfloat16_product(monkeypatch):
    if not (native.cpu() and native.cpu().has_bfloat16_dot):
        pytest.skip("this CPU has no vdpbf16ps")
    monkeypatch.setattr(native.Cpu, "multiplies_bfloat16", True)
    torch.manual_seed(0)
    for N, K in ((12, 32), (13, 1056), (35, 96), (26, 8192)):
        weight, x = (torch.randn(N, K) / K**0.5).bfloat16(), torch.randn(K, 201).T
        layer = products.Weight.of("bfloat16", weight)
        whole = assert_rows_are_independent(lambda rows: layer.linear(rows, None), x, "x86")  # noqa: B023
        torch.testing.assert_close(whole, F.linear(x.bfloat16().float(), weight.float()), atol=1e-4, rtol=0)
        layer.keep_float32_inputs()
        torch.testing.assert_close(layer.linear(x, None), F.linear(x, weight.float()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_integer_product(isa, bits):
    for N, K in ((12, 512), (35, 544), (26, 2016)):
        stored, scales = (
            formats.quantize(torch.randn(N, K).sign() if N == 12 else torch.randn(N, K), f"int{bits}"),
            torch.rand(K),
        )
        layer, exact = products.Weight.of(f"int{bits}", *stored, scales), formats.dequantize(*stored, f"int{bits}")
        x = torch.randn(101, K)
        whole = assert_rows_are_independent(lambda rows: layer.linear(rows, None), x, isa)  # noqa: B023
        assert 1e-3 < (whole - x * scales @ exact.T).norm() / whole.norm() < 1e-2
        # Inputs that 8 bits hold, and the largest codes that could saturate a sum.
        x = torch.cat([torch.randn(4, K).sign(), exact[:2].sign(), torch.zeros(1, K)])
        layer = products.Weight.of(f"int{bits}", *stored, torch.ones(K))
        torch.testing.assert_close(layer.linear(x, None), x @ exact.T, atol=2e-3, rtol=1e-5)
        x[1, -1], x[2, 0] = torch.nan, torch.inf
        assert layer.linear(x, None).isfinite().any(1).tolist() == [True, False, False, *[True] * 4]


@pytest.mark.parametrize("ggml_type", BLOCK_FORMATS)
def test_the_block_product(isa, ggml_type):
    columns = BLOCK_FORMATS[ggml_type].columns
    extremes = (0x7F, 0x80) if ggml_type == "Q8_0" else (0, 0xFF)  # codes that could overflow a sum
    for N, K, byte in (*product([1], [columns], extremes), (83, 512 + columns, None)):
        rows, exact = random_blocks(ggml_type, N, K, byte)
        codes = tiles.interleave(ggml_type, rows)
        assert torch.equal(tiles.values(ggml_type, codes, np.arange(N), torch.float32), exact)
        layer = products.BlockWeight(ggml_type, Operand(codes), N)
        x = torch.cat([torch.randn(4, K).sign(), exact[:2].sign(), torch.zeros(1, K)])  # inputs that 8 bits hold
        torch.testing.assert_close(layer.linear(x, None), x @ exact.T, atol=1e-5 * exact.abs().sum(1).max(), rtol=0)
    x[1, -1], x[2, 0] = torch.nan, torch.inf
    assert layer.linear(x, None).isfinite().any(1).tolist() == [True, False, False, *[True] * 4]
    x = torch.randn(101, K)
    whole = assert_rows_are_independent(lambda rows: layer.linear(rows, None), x, isa)
    assert 1e-3 < (whole - x @ exact.T).norm() / whole.norm() < 1e-2


@pytest.mark.parametrize("fmt", formats.FORMATS)
def test_the_number_of_streams_moves_no_bit(monkeypatch, fmt):
    if (host := native.cpu()) is None or host.is_arm:
        pytest.skip("needs x86")
    monkeypatch.setattr(native.Cpu, "multiplies_bfloat16", host.multiplies_bfloat16)
    results = []
    for name in ("skylake", "znver5"):  # the names steer only the tuning, since the features are the host's
        monkeypatch.setattr(native, "cpu", lambda name=name: replace(host, name=name))
        monkeypatch.setattr(native, "optimized", lambda source, _, jit: OPTIMIZED(source, host, jit))
        monkeypatch.setattr(native, "_modules", {})
        torch.manual_seed(0)
        weight, x = torch.randn(37, 1056), torch.randn(5, 1056)
        is_float = fmt in formats.FLOAT_FORMATS.values()
        stored = [weight.to(getattr(torch, fmt))] if is_float else [*formats.quantize(weight, fmt), torch.ones(1056)]
        layer = products.Weight.of(fmt, *stored)
        results.append(torch.cat([layer.linear(x[:rows], None) for rows in (1, 4, 5)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_transposed_product(isa, dtype):
    for N, K in ((32, 32), (45, 96), (1000, 64)):
        weight, bias, x = (torch.randn(K, N) / K**0.5).to(dtype), torch.randn(N), torch.randn(70, K)

        def multiply(rows, weight=weight, bias=bias):
            return products.TransposedWeight(formats.FLOAT_FORMATS[dtype], Operand(weight)).linear(rows, bias)

        whole = assert_rows_are_independent(multiply, x, isa)
        torch.testing.assert_close(whole, x @ weight.float() + bias, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", FLOATS)
def test_native_rounding_is_pytorchs(isa, dtype, bits):
    weight, divisors = (torch.randn(50, 96) * torch.rand(50, 1) ** 4).to(dtype), torch.rand(96) + 0.5
    weight[0], weight[1], weight[2] = 0, 3, weight[2].abs() + 100
    ours, wanted = (
        products.round_weight(weight, f"int{bits}", divisors),
        formats.quantize(weight / divisors, f"int{bits}"),
    )
    assert all(map(torch.equal, ours, wanted))


@pytest.mark.parametrize(("dtype", "size"), [*zip(FLOATS, (20, 64, 256), strict=True)])
def test_attention(isa, dtype, size):
    query, (key, value) = torch.randn(2, 6, 21, size).to(dtype), torch.randn(2, 2, 2, 50, size).to(dtype)
    seen = torch.rand(2, 1, 21, 50) > 0.5
    seen[0, :, :, 10:40] = seen[1, :, 3] = False
    tolerance = {"atol": max(1e-5, 2 * torch.finfo(dtype).eps), "rtol": torch.finfo(dtype).eps}
    for mask, is_causal in ((seen, False), (None, True), (None, False), (torch.randn(1, 6, 21, 50), False)):
        wide = (each.float() for each in (query, key, value))
        wanted = F.scaled_dot_product_attention(*wide, mask, is_causal=is_causal, scale=0.1, enable_gqa=True)
        ours = EagerAttention()(query, key, value, mask, is_causal, 0.1)
        torch.testing.assert_close(ours.float(), wanted, **tolerance)

    key[0, :, 10:40] = value[0, :, 10:40] = torch.nan  # no query sees them
    whole = EagerAttention()(query, key, value, seen, False, None)
    for row, index in ((0, 0), (0, 20), (1, 9)):
        own = [each[row, None][:, :, seen[row, 0, index]] for each in (key, value)]
        alone = EagerAttention()(query[row, None, :, index, None], *own, None, False, None)
        assert torch.equal(alone[0, :, 0], whole[row, :, index])


@pytest.mark.parametrize("size", [20, 96])
def test_splitting_a_long_context_among_threads_moves_no_bit(isa, size, threads):
    query, (key, value) = torch.randn(1, 4, 2, size).bfloat16(), torch.randn(2, 1, 1, 700, size).bfloat16()
    seen = torch.rand(1, 1, 2, 700) > 0.1
    seen[..., :300] = False  # a whole part sees nothing
    key[:, :, :300] = value[:, :, :300] = torch.nan
    wide = (tensor[:, :, -400:].float() for tensor in (query, key, value))
    wanted = F.scaled_dot_product_attention(*wide, seen[..., 300:], enable_gqa=True)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(EagerAttention()(query, key, value, seen, False, None))
    assert all(torch.equal(results[0], result) for result in results)
    torch.testing.assert_close(results[0].float(), wanted, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [
        (lambda: tiny(family="gemma2", head_dim=16, sliding_window=5), 1e-4),
        (lambda: tiny(family="qwen3", head_dim=32, initializer_range=0.1).half(), 0.01),
        (lambda: quantized_copy(tiny(hidden_size=512, initializer_range=0.03).bfloat16()), 0.05),
        (lambda: family("Granite MoE"), 1e-4),
        (
            lambda: quantized_copy(family("Mixtral", hidden_size=512, initializer_range=0.03), 4, round_inputs=True),
            0.05,
        ),
        (lambda: family("gpt-oss"), 1e-4),
        (lambda: family("Qwen3.5 with experts"), 1e-4),
        (lambda: with_lora(family("GPT-NeoX"), 6).get_base_model(), 1e-4),
    ],
    ids=["gemma2", "qwen3 in float16", "integers", "experts", "integer experts", "gpt-oss", "delta nets", "LoRA"],
)
@pytest.mark.slow
@torch.no_grad()
def test_a_whole_pass(isa, build, tolerance):
    model, ids = build(), torch.arange(1, 20)
    decoder = Decoder(ModelTraits(model))

    def logits(*stops):
        shapes = ((2, 1, heads, 19, size) for heads, size, _ in decoder.kv_specs.values())
        view = RowView([(*torch.empty(shape, dtype=decoder.dtype), 0) for shape in shapes])
        view.histories = {0: History(decoder.recurrent_spec)}
        for start, stop in zip((0, *stops), stops, strict=False):
            tokens, segment = decoder.embed(ids[start:stop].tolist()), Segment(0, start, stop)
            yield decoder(tokens, torch.arange(start, stop), [segment], view, range(stop - start))[0]

    (whole,) = logits(19)
    assert torch.equal(torch.cat(list(logits(1, 7, 8, 19))), whole)
    assert (whole - model(ids[None]).logits[0]).norm() < tolerance * whole.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "machine",
    [
        native.Cpu("x86_64-pc-windows-msvc-elf", "haswell", emulator.X86["AVX2"][2], 8, "maddubs"),
        native.Cpu("x86_64-pc-windows-msvc-elf", "alderlake", emulator.X86["AVX2-VNNI"][2], 8, "vnni"),
        native.Cpu("x86_64-pc-windows-msvc-elf", "znver4", emulator.X86["AVX-512-VNNI"][2], 16, "vnni"),
        native.Cpu("arm64-apple-darwin", "apple-m1", "+dotprod", 4, "sdot"),
    ],
    ids=lambda machine: machine.name,
)
def test_the_code_for_other_systems_needs_no_library(machine):
    """The JIT has no linker, so it could not call a stack probe, `memset` or a routine that converts floats."""
    emulator.object_code("", machine)  # sets up LLVM for every target
    generators = [("dispatch",), ("experts", 1), ("experts", machine.lanes)]
    layer_ops = [
        name for name in vars(import_module("spec_plugins.kernels.codegen.layer_ops")._LayerOps) if name[0] != "_"
    ]
    generators += [("layer_ops", name, lanes) for name in layer_ops for lanes in (4, machine.lanes)]
    quantized = product(("float_product", "integer_product"), ("int8", "int4"), (False, True))
    generators += [
        *quantized,
        *product(["block_product", "block_rows", "block_tiles"], ("Q4_K", "Q6_K", "Q8_0", "MXFP4")),
    ]
    generators += product(["block_fit"], ["bfloat16", "float16"], ["Q4_K", "Q6_K"])
    for fmt in ("bfloat16", "float16"):
        generators += [(name, fmt) for name in ("float_product", "transposed_product", "rounding")]
        generators += [
            ("transposed_product", fmt, True),
            ("thin_product", fmt, 1),
            ("thin_product", fmt, machine.lanes),
        ]
        generators += [("delta_net", RecurrentSpec(16, 32, 128, 128, 4, getattr(torch, fmt)), machine.lanes)]
        generators += [("attention", fmt, 256, machine.lanes, is_paged) for is_paged in (False, True)]
    for name, *arguments in generators:
        module, target = native.optimized(native.source(machine, name, *arguments), machine, jit=False)
        assert not re.findall(r"^\s*(?:callq?|bl)\s+\w+|\w*chkstk\w*", target.emit_assembly(module), re.MULTILINE), name
