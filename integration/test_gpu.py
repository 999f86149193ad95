"""On a CUDA GPU, with tiny random models and no download."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import ATTENTION, decoder
from helpers import PROMPT, assert_same, batch, batch_oracle, fixed, generate, tiny
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from spec_plugins import enable, record
from spec_plugins.conformance import distribution
from spec_plugins.kernels import quantized

DEVICE = "cuda"
GRAPHS = {"graphs": True}
ENGINES = pytest.mark.parametrize("engine", [{}, {"static": True}, GRAPHS], ids=["eager", "static", "graphs"])

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def run(model, assistant, prompt=PROMPT, **settings):
    settings = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in settings.items()}
    return generate(model, assistant, prompt.to(DEVICE), **settings)


def new(**settings):
    return enable(tiny(**settings).to(DEVICE))


@ENGINES
@pytest.mark.parametrize("lengths", [(9,), (11, 3, 6)])
@pytest.mark.parametrize("family", ATTENTION)
def test_parity(family, lengths, engine):
    model, inputs = enable(decoder(family).to(DEVICE)), batch(*lengths) | {"output_logits": True, "eos_token_id": 5}
    plain = run(model, False, **inputs)
    for drafter in (fixed(batch_oracle(plain, max(lengths))), fixed("self"), {"model": new(seed=1)}, fixed("ngram")):
        assert_same(run(model, drafter | {"engine": engine}, **inputs), plain)


@pytest.mark.parametrize("engine", [GRAPHS, GRAPHS | {"compile": True}], ids=str)
@pytest.mark.parametrize("drafter", ["self", "model"])
def test_graphs_run_and_are_reused(drafter, engine, monkeypatch):
    model = new()
    assistant = fixed(drafter, engine=engine) | ({"model": new()} if drafter == "model" else {"bits": 4})
    first = run(model, assistant)
    assert first.speculation.reasons.keys() == {"shape"}  # static drafts are chains
    assert first.speculation.paths["verify"] == "device"
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    assert first.sequences.tolist() == run(model, assistant).sequences.tolist() == run(model, False).sequences.tolist()


@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 0.8}], ids=str)
def test_the_host_waits_once_a_round(settings):
    model, assistant, counts = new(), fixed("model", model=new(seed=1), engine=GRAPHS), []
    for limit in (30, 10, 30, 10):  # the first two capture
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                stats = run(model, assistant, **batch(9, 4), max_new_tokens=limit, **settings).speculation
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append((sum("synchroniz" in str(each.message) for each in caught), stats.target_passes))
    assert 0 < counts[2][0] - counts[3][0] <= counts[2][1] - counts[3][1]


@ENGINES
def test_the_distribution(engine):
    sizes = {"vocab_size": 4, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
    assistant = fixed("model", 2, model=new(seed=1, num_hidden_layers=1, **sizes), engine=engine)
    model = new(num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    with record() as runs:
        p = distribution.p_value(model, assistant, 40, 50, temperature=1.3, top_k=3, top_p=0.95)
    assert p > 1e-3
    assert 0 < sum(each.accepted for each in runs) < sum(each.drafted for each in runs)


@ENGINES
def test_a_seed_fixes_the_output_whether_or_not_the_call_captures(engine):
    model, assistant, outputs = new(), {"model": new(seed=1), "engine": engine}, []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outputs.append(run(model, assistant, do_sample=True).sequences.tolist())
    assert outputs[0] == outputs[2] != outputs[1]


def test_threads():
    model, assistant = new(), fixed("model", model=new(), engine=GRAPHS)

    def output(seed, assistant=assistant):
        return run(model, assistant, **batch(9, seed=seed)).sequences.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(output, range(12))) == [output(seed, False) for seed in range(12)]


def test_threads_sample_while_others_capture():
    model, assistant = new(), fixed("model", model=new(), engine=GRAPHS)
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda rows: run(model, assistant, **batch(*[9] * rows), do_sample=True), range(1, 9))
        assert [out.speculation.reasons.keys() for out in outputs] == [{"shape"}] * 8


def test_sampling_survives_a_failed_capture(monkeypatch):
    model = new(max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    monkeypatch.setattr("spec_plugins.runner.static.graphs.needs_the_host", lambda run: None)
    out = run(model, fixed("ngram", engine=GRAPHS), do_sample=True, top_k=1)
    assert "the capture failed" in out.speculation.reasons["target"]
    assert out.sequences.tolist() == run(model, False, do_sample=True, top_k=1).sequences.tolist()


def test_the_4_bit_operator_is_used():
    assert quantized.builder("auto", 4, torch.device(DEVICE)) is quantized.TorchInt4Linear


def test_a_bitsandbytes_8_bit_target(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny(initializer_range=0.15).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
    model = enable(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE))
    plain = run(model, False, output_logits=True)
    for drafter in (batch_oracle(plain, 9), "self"):
        ours = run(model, fixed(drafter, engine=GRAPHS), output_logits=True)
        assert_same(ours, plain)
        assert "LLM.int8" in ours.speculation.reasons["target"]


@pytest.mark.parametrize("draft_device", [DEVICE, "cpu"])
def test_a_target_split_between_the_gpu_and_the_cpu(tmp_path, draft_device):
    pytest.importorskip("accelerate")
    tiny().save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(parts, 0) | {"model.layers.1": "cpu"}
    model = enable(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map))
    ours = run(model, fixed("model", model=tmp_path, device=draft_device, engine=GRAPHS), **batch(9, 4))
    assert_same(ours, run(model, False, **batch(9, 4)))
    assert ours.speculation.acceptance_rate == 1
    assert "offloaded" in ours.speculation.reasons["target"]
