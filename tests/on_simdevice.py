"""Calls on simulated accelerators. test_devices.py runs this file in a process of its own."""

import pytest
import simdevice
import torch
from families import decoder, seq2seq
from helpers import batch, batch_oracle, branching, fixed, generate, tiny

from spec_plugins import enable

STATIC = {"static": True}
SETTINGS = {"max_new_tokens": 8, "output_logits": True}


@pytest.fixture(scope="module", autouse=True)
def like_mps():
    """The strictest device: it has no float64, and loses an upload that does not block."""
    simdevice.install()
    simdevice.rules.missing_dtypes, simdevice.rules.loses_uploads = {torch.float64}, True


def on(device, inputs):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def check(model, assistant, **inputs):
    """`assistant` may be a function of plain decoding's output."""
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        given = (assistant(outputs[0]) if callable(assistant) else assistant) if outputs else False
        outputs.append(generate(model, given, **SETTINGS | inputs))
    plain, ours = outputs
    assert (ours.sequences.tolist(), ours.sequences.device) == (plain.sequences.tolist(), plain.sequences.device)
    torch.testing.assert_close(torch.stack(ours.logits).cpu(), torch.stack(plain.logits).cpu(), atol=5e-3, rtol=0)
    assert ours.speculation.drafted
    return ours.speculation


def takes_host_inputs(model):
    try:
        generate(model, False, **batch(3), max_new_tokens=1)
    except RuntimeError:
        pytest.skip("plain generate takes no inputs on the host in this version of transformers")
    return model


def test_the_simulation_keeps_the_rules():
    with pytest.raises(RuntimeError, match="one device"):
        torch.ones(2, device="sim:0") + torch.ones(2, device="sim:1")
    assert torch.ones(2).to("sim:0", non_blocking=True).tolist() == [0, 0]


@pytest.mark.parametrize("where", ["cpu", "sim:0"])
@pytest.mark.parametrize(
    ("shape", "engine"), [(branching, {}), (lambda chains: chains, STATIC)], ids=["tree", "static"]
)
def test_a_ragged_batch_with_a_processor_that_reads_the_text(where, shape, engine):
    model, inputs = enable(decoder("gemma3").to("sim:0")), on(where, batch(9, 4))
    model = takes_host_inputs(model) if where == "cpu" else model
    stats = check(
        model, lambda plain: fixed(shape(batch_oracle(plain, 9)), engine=engine), **inputs, repetition_penalty=1.5
    )
    assert stats.accepted
    assert stats.paths["verify"] == ("device" if engine and where != "cpu" else "host")


def test_token_types_and_positions_on_the_host():
    inputs = batch(6, 6) | {"token_type_ids": torch.ones(2, 6).long(), "position_ids": torch.arange(2, 8).repeat(2, 1)}
    model = takes_host_inputs(enable(decoder("gpt2").to("sim:0")))
    check(model, lambda plain: fixed(batch_oracle(plain, 6)), **inputs)


def test_an_encoders_mask_on_the_host():
    model = takes_host_inputs(enable(seq2seq("t5").to("sim:0")))
    check(model, lambda plain: fixed(batch_oracle(plain, 1)), **batch(6, 3))


@pytest.mark.parametrize("engine", [{}, STATIC], ids=str)
@pytest.mark.parametrize("draft_on", ["cpu", "sim:0", "sim:1"])
def test_a_draft_on_any_device(draft_on, engine):
    assistant = fixed("model", 3, model=tiny().to(draft_on), engine=engine)
    stats = check(enable(tiny().to("sim:0")), assistant, **on("sim:0", batch(5, 3)), do_sample=True, top_k=1)
    assert stats.acceptance_rate > 0.9


@pytest.mark.parametrize("where", ["cpu", "sim:0"])
def test_coupled_sampling_with_a_copy(where):
    model = enable(tiny().to("sim:0"))
    model = takes_host_inputs(model) if where == "cpu" else model
    assert check(model, fixed("self", 3, verifier="coupled"), **on(where, batch(5)), do_sample=True).accepted
