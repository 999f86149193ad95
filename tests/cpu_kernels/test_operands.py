"""The native boundary: no tensor reaches native code unless its own layout is the one that the code reads."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, batch, fixed, generate, tiny

from spec_plugins import enable, quantized_copy
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels import native, routing
from spec_plugins.kernels.kv_views import RowView
from spec_plugins.kernels.operands import LayoutError, Operand
from spec_plugins.kernels.products import Weight
from spec_plugins.kernels.quantized import NativeLinear
from spec_plugins.kernels.segments import Segment
from spec_plugins.models.decoder import Decoder

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")

WIDE = {"hidden_size": 128, "intermediate_size": 96, "initializer_range": 0.15}


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(8, 32)
    tensor.untyped_storage().resize_(16)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.ones(32, 8).T,
        lambda: torch.ones(64)[::2],
        lambda: torch.ones(1).expand(32),
        lambda: torch.ones(8, 32).to_sparse(),
        lambda: torch.ones(8, 32).to_sparse_csr(),
        lambda: torch.ones(8, 32).to_mkldnn(),
        lambda: torch.ones(8, 32, device="meta"),
        lambda: torch.ones(8, 32).as_subclass(Subclass),
        lambda: torch._neg_view(torch.ones(8, 32)),
        lambda: None,
        freed,
    ],
)
def test_only_dense_cpu_memory_has_an_address(build):
    with pytest.raises(LayoutError):
        Operand(build())


@pytest.mark.parametrize(
    "damage",
    [
        {"codes": lambda codes: codes[:8]},
        {"codes": lambda codes: codes[:, :32].contiguous()},
        {"codes": lambda codes: codes.float()},
        {"scales": lambda scales: scales[:8]},
        {"scales": lambda scales: scales.double()},
        {"scales": lambda scales: None},
        {"x": lambda x: x[:, :32]},
        {"x": lambda x: x.long()},
    ],
)
@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_takes_only_operands_that_fit_together(damage, bits):
    layer = NativeLinear(torch.randn(64, 2048), None, bits)
    operands = {"x": torch.randn(3, 2048), "codes": layer.codes, "scales": layer.scales}

    def product(x, codes, scales):
        return Weight.of(layer.format, codes, scales).linear(x, None)

    assert product(**operands).shape == (3, 64)
    operands |= {name: change(operands[name]) for name, change in damage.items()}
    with pytest.raises(LayoutError):
        product(**operands)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("strided", ["x", "weight", "bias"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@torch.no_grad()
def test_a_routed_product_reads_strided_tensors_as_pytorch_does(rows, strided, kernels):
    torch.manual_seed(0)
    operands = {"x": torch.randn(rows, 512), "weight": torch.randn(512, 512), "bias": torch.randn(512)}
    operands[strided] = torch.stack([operands[strided], -operands[strided]], dim=-1)[..., 0]
    with routing.routed(ModelTraits(tiny(hidden_size=512)), kernels)():
        routed = F.linear(*operands.values())
    torch.testing.assert_close(routed, F.linear(*operands.values()), atol=1e-3, rtol=0)


def resize_mlp(mlp, width):
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight = torch.nn.Parameter(0.1 * torch.randn(width, layer.in_features))
    mlp.down_proj.weight = torch.nn.Parameter(0.1 * torch.randn(mlp.down_proj.out_features, width))


@pytest.mark.parametrize("rows", [1, 64])
def test_a_draft_with_a_layer_wider_than_its_config_is_sized_by_its_tensors(rows):
    model, inputs = enable(tiny(**WIDE)), batch(*[4] * rows) | {"max_new_tokens": 6}
    resize_mlp(model.model.layers[1].mlp, 2048)
    ours = generate(model, fixed("self"), **inputs)
    assert_same(ours, generate(model, False, **inputs))
    assert ours.speculation.paths["draft"] == "fused"
    assert ours.speculation.acceptance_rate > 0.6


def test_a_model_with_a_strided_weight_runs_eagerly():
    model = enable(tiny(**WIDE))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(48, 256)[:, ::2])
    stats = generate(model, fixed("self")).speculation
    assert stats.paths["target"] == "eager"
    assert "contiguous" in stats.reasons["target"]
    assert stats.acceptance_rate > 0.6


@pytest.fixture
def step():
    """Runs a native pass over one token at `place`, on a cache of 2 rows and 8 columns."""
    copy = quantized_copy(tiny(**WIDE))
    decoder = Decoder(ModelTraits(copy))

    @torch.no_grad()
    def run(place=(1, 7), start=0, shape=(2, 2, 8, 32), dtype=torch.float32, layers=2):
        view = RowView([(*torch.zeros((2, *shape), dtype=dtype), start) for _ in range(layers)])
        return decoder(torch.ones(1, 128), torch.tensor([0]), [Segment(*place, place[1] + 1)], view, [0])[0]

    run.model = copy
    assert run().shape == (1, 48)
    return run


@pytest.mark.parametrize(
    "wrong",
    [
        {"place": (2, 0)},
        {"place": (0, 8)},
        {"place": (-1, 0)},
        {"place": (0, 3), "start": 4},
        {"shape": (2, 1, 8, 32)},
        {"shape": (2, 2, 8, 16)},
        {"dtype": torch.float64},
        {"layers": 1},
    ],
    ids=str,
)
def test_a_native_pass_stays_inside_its_cache(step, wrong):
    with pytest.raises(LayoutError):
        step(**wrong)


def test_a_native_pass_notices_a_weight_whose_memory_has_moved(step):
    step.model.model.layers[0].mlp.up_proj.codes.share_memory_()
    with pytest.raises(LayoutError):
        step()
