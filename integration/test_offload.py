"""Targets that accelerate has split by layer."""

import pytest
import torch
from helpers import assert_same, batch, batch_oracle, fixed, generate, save_with_tokenizer, tiny
from transformers import AutoModelForCausalLM

from spec_plugins import ConfigError, UnsupportedError, enable, quantize
from spec_plugins.cli import main

PARTS = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tiny(), tmp_path_factory.mktemp("target"))


@pytest.fixture(params=["half on disk", "all on disk", "cpu_offload"])
def model(request, folder, tmp_path):
    if request.param == "cpu_offload":
        from accelerate import cpu_offload

        return enable(cpu_offload(tiny(), execution_device=torch.device("cpu")))
    on_disk = PARTS[2:3] if request.param == "half on disk" else set(PARTS) - {"model.rotary_emb"}
    device_map = {part: "disk" if part in on_disk else "cpu" for part in PARTS}
    return enable(AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=tmp_path))


@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_every_drafter(model, folder, lengths):
    inputs = batch(*lengths) | {"output_logits": True}
    plain = generate(enable(tiny()), False, **inputs)
    for assistant in (fixed(batch_oracle(plain, 9)), "self", {"model": folder, "device": "cpu"}):
        ours = generate(model, assistant, **inputs)
        assert_same(ours, plain)
        assert ours.speculation.target_passes < 16
    assert model.model.layers[1].mlp.up_proj.weight.is_meta


def test_an_offloaded_draft(model):
    assert generate(enable(tiny()), fixed("model", model=model)).speculation.acceptance_rate == 1
    with pytest.raises(UnsupportedError, match="offloaded"):
        quantize(model)


def test_the_drafts_device_is_checked(folder):
    with pytest.raises(ConfigError, match="cannot use the device 'cuda:99'"):
        generate(enable(tiny()), {"model": folder, "device": "cuda:99"})


def test_the_command(folder, capsys):
    def run(*flags):
        status = main(["generate", "abc abc", "--model", folder, "--max-new-tokens", "12", *flags])
        return status, *capsys.readouterr()

    reference = run("--assistant", "none")[:2]
    assert run("--disk-layers", "1", "--assistant", "self")[:2] == run("--device", "auto")[:2] == reference
    assert "has 2 layers" in run("--disk-layers", "3")[2]
