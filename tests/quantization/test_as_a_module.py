"""A quantized model under what else PyTorch does with a module: the right result, or an error."""

import pytest
import torch
from helpers import PROMPT, tiny
from torch.autograd import forward_ad

from spec_plugins import UnsupportedError, quantize, quantized_copy
from spec_plugins.kernels import quantized


@pytest.fixture(
    params=[(8, "auto", False), (4, "auto", False), (8, "auto", True), (8, "torch", False), (4, "torch", False)],
    ids=str,
)
def pair(request):
    """A quantized model, and a float one with its rounded weights."""
    bits, backend, round_inputs = request.param
    settings = {"hidden_size": 512, "num_hidden_layers": 1, "initializer_range": 0.05}
    model, reference = quantized_copy(tiny(**settings), bits, backend, round_inputs=round_inputs), tiny(**settings)
    reference.load_state_dict(model.state_dict())
    return model, reference


def test_gradients_are_those_of_the_rounded_weights(pair):
    def gradients(model):
        model(PROMPT, labels=PROMPT).loss.backward()
        return [model.model.embed_tokens.weight.grad, model.model.layers[0].input_layernorm.weight.grad]

    torch.testing.assert_close(*map(gradients, pair), atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_forward_derivatives_and_traces_go_through_the_weights(pair):
    layer, reference = (model.model.layers[0].mlp.up_proj for model in pair)
    first, second = torch.randn(2, 3, 512)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(first, second))).tangent
    torch.testing.assert_close(tangent, reference(second))
    with torch.no_grad():
        torch.testing.assert_close(
            torch.jit.trace(lambda x: layer(x), first, check_trace=False)(second), reference(second)
        )


def test_a_write_to_a_weight_is_refused_and_a_hook_stays():
    model, calls = tiny(), []
    handle = model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    layer = quantize(model).model.layers[0].mlp.down_proj
    model(PROMPT)
    handle.remove()
    model(PROMPT)
    assert calls == [1]
    for write in (
        lambda: layer.weight.zero_(),
        lambda: layer.weight.data[0].mul_(2),
        lambda: torch.nn.init.normal_(layer.weight),
    ):
        with pytest.raises(UnsupportedError, match="cannot be changed in place"):
            write()
    assert type(layer.weight.clone().zero_()) is torch.Tensor


def test_quantizing_says_so_where_it_is_slower(monkeypatch):
    monkeypatch.setattr(quantized, "builder", lambda *_: quantized.DequantizingLinear)
    with pytest.warns(UserWarning, match="makes the model slower"):
        quantize(tiny())
