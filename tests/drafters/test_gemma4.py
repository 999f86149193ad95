"""Gemma 4's assistant models, against transformers' module on the keys and values that the target shares."""

import copy

import heads
import pytest
import torch
import transformers
from heads import assert_logits_match, recorded_draws
from helpers import batch, fixed, generate, tiny, tokens
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface

from spec_plugins import ConfigError, enable, quantize
from spec_plugins.kernels import native

pytestmark = pytest.mark.slow


def oracle_for(model, assistant):
    def oracle(context, drafted):
        output = model(torch.tensor([context[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        hidden, shared = output.hidden_states[-1][:, -1:], output.shared_kv_states
        inputs = {"shared_kv_states": shared, "position_ids": torch.tensor([[len(context) - 1]])}
        for token in (context[-1], *drafted):
            embedding = model.get_input_embeddings()(torch.tensor([[token]]))
            output = assistant(inputs_embeds=torch.cat([embedding, hidden], dim=-1), **inputs)
            hidden = output.last_hidden_state
        return output.logits[0, 0]

    return oracle


@pytest.mark.parametrize(
    ("target", "own"),
    [
        ({"num_kv_shared_layers": 2}, {"use_ordered_embeddings": True, "num_centroids": 4}),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 1}, {}),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_its_logits(target, own, fused, tmp_path):
    model, assistant = heads.gemma4(target, **own)
    assistant.save_pretrained(tmp_path)
    setting = fixed("model", 3, model=tmp_path, engine={"fused": fused})
    assert_logits_match(enable(model), setting, oracle_for(model, assistant))
    paths = generate(model, setting).speculation.paths
    assert (paths["target"] == "native", paths.get("draft") == "fused") == (bool(fused and native.cpu()),) * 2


def test_one_whose_attention_takes_no_4d_mask_drafts_alike_and_keeps_its_setting():
    model, assistant = heads.gemma4()
    twin = copy.deepcopy(assistant)
    AttentionInterface.register("unusable", lambda *_, **__: pytest.fail("it was given a 4D mask"))
    twin.set_attn_implementation("unusable")
    assert_logits_match(enable(model), fixed("model", 3, model=twin), oracle_for(model, assistant))
    assert twin.model.config._attn_implementation == "unusable"


def test_its_first_draft_is_that_of_transformers_own_drafter():
    (model, assistant), theirs = heads.gemma4(), []
    assistant.generation_config.num_assistant_tokens = 3
    with assistant.register_forward_hook(lambda module, inputs, output: theirs.append(output.logits[0, 0])):
        generate(enable(model), False, assistant_model=assistant, max_new_tokens=6)
    with recorded_draws() as draws:
        generate(model, fixed("model", 3, model=assistant), max_new_tokens=6)
    torch.testing.assert_close([draw.logits for draw in draws[:3]], theirs[:3], atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["plain", "peft", "8-bit target", "8-bit head", "offloaded"])
@torch.no_grad()
def test_each_row_of_a_batch_drafts_as_it_would_alone(form, tmp_path):
    model, assistant = heads.gemma4(use_ordered_embeddings=True, num_centroids=4)
    if form == "peft":
        generate(enable(model), assistant, max_new_tokens=3)  # the adapter comes after the head is loaded
        model = get_peft_model(model, LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False))
    elif form == "8-bit target":
        quantize(model)
    elif form == "offloaded":
        model.save_pretrained(tmp_path)
        places = {f"model.{name}": "cpu" for name, _ in model.model.named_children()} | {"lm_head": "cpu"}
        places["model.layers"] = "disk"
        options = {"device_map": places, "offload_folder": tmp_path / "offload"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    setting, inputs = fixed("gemma4", 3, model=assistant, bits=8 if form == "8-bit head" else "auto"), batch(11, 3, 6)
    with recorded_draws() as draws:
        ours = generate(enable(model), setting, **inputs, max_new_tokens=6)
    assert ours.sequences.tolist() == generate(model, False, **inputs, max_new_tokens=6).sequences.tolist()
    assert {draw.row for draw in draws} == {0, 1, 2}
    # The tokens that it does not score get a value that depends on the batch.
    expected, ids = torch.stack([oracle_for(model, assistant)(draw.context, draw.drafted) for draw in draws]).topk(8)
    errors = (torch.stack([draw.logits for draw in draws]).gather(1, ids) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.2 if form == "8-bit head" else errors.max() < 1e-3  # rounding may pick other centroids


def test_auto_takes_it_and_another_target_is_refused():
    model, assistant = heads.gemma4()
    setting = {"drafter": "auto", "model": assistant}
    assert "gemma4" in generate(enable(model), setting).speculation.by_drafter
    assert tokens(model, setting) == tokens(model)
    with pytest.raises(ConfigError, match="keys and values of a Gemma 4, and this is a LlamaForCausalLM"):
        generate(enable(tiny()), assistant)
    with pytest.raises(ConfigError, match="of width 64, and this one has 32"):
        generate(enable(heads.gemma4({"hidden_size": 32})[0]), assistant)
