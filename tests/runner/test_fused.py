"""A quantized draft's step as one native program."""

from dataclasses import replace

import pytest
import torch
from helpers import Scripted, assert_same, batch, fixed, generate, tiny

from spec_plugins import enable, quantized_copy
from spec_plugins.kernels import layer_calls, native

pytestmark = pytest.mark.skipif(native.cpu() is None, reason="the native kernel does not run on this machine")

WIDE = {"hidden_size": 128, "intermediate_size": 96, "initializer_range": 0.15}
MODELS = {
    "llama": {"mlp_bias": True, "attention_bias": True},
    "qwen2": {"family": "qwen2", "num_attention_heads": 2, "num_key_value_heads": 2},
    "qwen3": {"family": "qwen3", "head_dim": 64},
    "mistral": {"family": "mistral", "sliding_window": None},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
}


def wide(**settings):
    model = tiny(**WIDE | settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (parameter.dim() == 1) * 0.2 * torch.randn_like(parameter)  # norms and biases
    return model


def compare(model, copy, **inputs):
    """The copy's logits through a runner, against its own forward, as a sequence grows and is cut back."""
    errors = []

    class Checking(Scripted):
        supports_batches = True

        def start(self, call):
            self.call, self.runner = call, call.runner(copy)
            return self

        def propose_batch(self, requests):
            for runner in (self.runner, self.call.fork(copy)):
                for extra, guess in (([], ()), ([7, 8], [9, 3]), ([7, 8, 9], ()), ([2], ())):
                    sequences = {each.row: [*each.tokens, *extra[each.row :]] for each in requests}
                    for row, found in runner.next_logits(sequences, guess).items():
                        if runner is self.runner or model is copy:
                            errors.append((found - copy(torch.tensor([sequences[row]])).logits[0, -1]).abs().max())
            return [[] for _ in requests]

    stats = generate(enable(model), fixed(Checking(None)), **{"max_new_tokens": 5} | inputs).speculation
    assert len(errors) > 5
    assert max(errors) < 2e-3
    return stats.paths["draft"]


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_the_models_own_logits(name):
    copy = quantized_copy(wide(**MODELS[name]), 4 if name == "mistral" else 8)
    assert compare(copy, copy, **batch(37)) == compare(copy, copy, **batch(3, 18, 1)) == "fused"


def test_a_cache_that_outgrows_its_room(monkeypatch):
    monkeypatch.setattr("spec_plugins.kv_cache.layer._HEADROOM", 2)
    copy = quantized_copy(wide())
    assert compare(copy, copy, max_new_tokens=12) == "fused"


def test_with_narrow_registers(monkeypatch):
    narrow = replace(native.cpu(), lanes=8)
    monkeypatch.setattr(native, "cpu", lambda: narrow)
    monkeypatch.setattr(native, "_kernels", {})
    monkeypatch.setattr(layer_calls, "_compiled", layer_calls._compiled.__wrapped__)
    copy = quantized_copy(wide())
    assert compare(copy, copy, **batch(21)) == "fused"


@pytest.mark.parametrize(
    "build",
    [
        lambda: wide(),
        lambda: quantized_copy(wide(hidden_act="gelu")),
        lambda: quantized_copy(wide(family="mistral", sliding_window=4)),
        lambda: quantized_copy(wide(num_attention_heads=8)),
        lambda: quantized_copy(wide(intermediate_size=100)),
    ],
    ids=["float", "gelu", "window", "small heads", "a float layer"],
)
def test_any_other_model_runs_eagerly(build):
    assert compare(draft := build(), draft) == "eager"


@pytest.mark.parametrize(("engine", "path"), [({}, "fused"), ({"fused": False}, None)])
def test_self_leaves_the_targets_cache_as_it_was(engine, path):
    model, inputs = enable(wide()), batch(9, 2)
    inputs["attention_mask"][0, 4] = 0  # a hole, which the native step cannot hide
    for given in (batch(9, 2), inputs):
        ours = generate(model, fixed("self", engine=engine), **given)
        assert_same(ours, generate(model, False, **given))
        assert ours.speculation.acceptance_rate > 0.7
        assert ours.speculation.paths.get("draft") == path


def test_under_autocast_it_leaves_the_16_bit_cache_alone():
    model = enable(wide())
    with torch.autocast("cpu"):
        ours, plain = (generate(model, each, max_new_tokens=6) for each in (fixed("self"), False))
    assert ours.sequences.tolist() == plain.sequences.tolist()
    assert ours.speculation.accepted
