"""The target's own multi-token layers, against transformers' module run from scratch."""

import heads
import pytest
import torch
from families import COMPRESSED, GROUPS
from heads import assert_logits_match, recorded_draws, taps
from helpers import batch, fixed, generate, tiny, tokens
from mtp_targets import FAMILIES, has_mtp, with_mtp
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, modeling_layers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from spec_plugins import UnsupportedError, disable, enable, quantize
from spec_plugins.kernels import native

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_mtp(), reason="needs a later transformers")]


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits(family, tmp_path):
    model, layers = with_mtp(family, tmp_path)

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, (64,), weight + family.startswith("qwen"), model.config.rms_norm_eps)

    def run(index, hidden, ids):
        block, (projection, embedding_norm, hidden_norm, last_norm) = layers[index]
        x = torch.cat(
            [norm(model.model.embed_tokens(torch.tensor([ids])), embedding_norm), norm(hidden, hidden_norm)], -1
        )
        x, positions = x @ projection.T, torch.arange(len(ids))[None]
        rope = model.model.rotary_emb(x, positions.expand(3, 1, -1) if "qwen3_5" in family else positions)
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)[None, None]
        mask = torch.arange(len(ids) + 1)[None] if family in COMPRESSED else mask  # counts of tokens
        output = block(x, attention_mask=mask, position_embeddings=rope)
        return norm(output[0] if isinstance(output, tuple) else output, last_norm)

    def oracle(context, drafted):
        hidden, ids = taps(model, context[:-1], [-1]), context[1:] + drafted
        for step in range(1 + len(drafted)):
            if len(layers) > 1:
                hidden = output = run(step, hidden, ids[step:][: hidden.shape[1]])
            else:
                output = run(0, hidden, ids[: hidden.shape[1]])
                hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return model.lm_head(output[0, -1])

    assert_logits_match(model, fixed("mtp"), oracle)
    if family.startswith("qwen3_5") and native.cpu():
        paths = generate(model, fixed("mtp")).speculation.paths
        assert (paths["target"], paths["draft"]) == ("native", "fused")
        assert_logits_match(model, fixed("mtp", engine={"fused": False}), oracle)


def test_its_first_draw_is_that_of_transformers_own_drafter(tmp_path, monkeypatch):
    model, _ = with_mtp("glm4_moe", tmp_path)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.[234]\."]
    theirs, forward = [], modeling_layers.MtpModel.forward
    monkeypatch.setattr(
        modeling_layers.MtpModel, "forward", lambda *a, **k: theirs.append(forward(*a, **k)) or theirs[-1]
    )
    generate(model, False, use_mtp=True, max_new_tokens=6)
    with recorded_draws() as draws:
        generate(model, fixed("mtp"), max_new_tokens=6)
    torch.testing.assert_close(torch.stack([draw.logits for draw in draws[:3]]), theirs[0][1][0], atol=1e-4, rtol=0)


def test_it_drafts_where_recording_takes_no_keyword(tmp_path, monkeypatch):
    """As in transformers 5.20 to 5.24."""
    activate = DynamicCache.activate_past_recording
    monkeypatch.setattr(DynamicCache, "activate_past_recording", lambda cache: activate(cache))
    assert generate(with_mtp("glm4_moe", tmp_path)[0], fixed("mtp")).speculation.drafted


def test_a_hub_id_is_found_in_the_cache_and_never_downloaded(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--someone--target" / "snapshots" / ("a" * 40)
    with_mtp("glm4_moe", snapshot)
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs" / "main").write_text(snapshot.name)
    model = enable(AutoModelForCausalLM.from_pretrained("someone/target", cache_dir=tmp_path))
    with pytest.raises(UnsupportedError, match="default cache"):
        generate(model, "mtp")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert generate(enable(disable(model) or model), fixed("mtp")).speculation.drafted


def test_auto_finds_them_and_they_are_loaded_once(tmp_path):
    model, _ = with_mtp("deepseek_v3", tmp_path)
    before = [(each._version, each.data_ptr()) for each in (*model.parameters(), *model.buffers())]
    assert "mtp" not in generate(model, {"mtp": False}).speculation.by_drafter
    assert "mtp" not in generate(model, "auto", **batch(200), max_new_tokens=3).speculation.by_drafter
    for assistant in ("auto", "mtp", fixed("mtp", 2)):
        for inputs in (batch(9), batch(9, 1, 4)):
            ours = generate(model, assistant, **inputs)
            assert ours.sequences.tolist() == generate(model, False, **inputs).sequences.tolist()
            assert "mtp" in ours.speculation.by_drafter
            (tmp_path / "config.json").unlink(missing_ok=True)
    assert [(each._version, each.data_ptr()) for each in (*model.parameters(), *model.buffers())] == before


@pytest.mark.parametrize("form", ["8-bit layers", "8-bit target", "peft"])
def test_other_forms(form, tmp_path):
    model, _ = with_mtp("glm4_moe", tmp_path)
    assistant = fixed("mtp", bits=8 if form == "8-bit layers" else "auto")
    with recorded_draws() as draws:
        generate(model, fixed("mtp"), max_new_tokens=3)
        if form == "8-bit target":
            quantize(model)
        elif form == "peft":
            model = enable(get_peft_model(model, LoraConfig(target_modules=["q_proj"])))
        generate(model, assistant, max_new_tokens=3)
    assert (draws[0].logits - draws[1].logits).norm() < 0.2 * draws[0].logits.norm()
    assert tokens(model, assistant) == tokens(model)


def test_without_them_auto_goes_on_and_mtp_says_why(model, tmp_path):
    tiny(0, "glm4_moe", **GROUPS).save_pretrained(tmp_path)
    resaved = enable(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert "mtp" not in generate(resaved, "auto").speculation.by_drafter
    with pytest.raises(UnsupportedError, match="missing"):
        generate(resaved, "mtp")
    with pytest.raises(UnsupportedError, match="LlamaForCausalLM has no multi-token"):
        generate(model, "mtp")


@pytest.mark.parametrize("family", [name for name in COMPRESSED if "qwen4" in name])
def test_qwen4s_layer_reads_and_feeds_back_every_residual_stream(family, tmp_path):
    target = tiny(0, family, **COMPRESSED[family] | {"indexer_n_heads": 32})
    target.save_pretrained(tmp_path, save_original_format=False)
    config, saved = heads.read(tmp_path)
    target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["indexed_attention"]})
    theirs = modeling_layers.MtpModel(target, 1).eval()
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "e_proj": "fc_embedding"}
    names |= {"h_proj": "fc_hidden", "mtp_block": "layers.0"}
    for name, weight in theirs.layers[0].named_parameters():
        first, rest = name.split(".", 1)
        saved[f"mtp.{names.get(first, first)}.{rest}"] = weight.data = 0.15 * torch.randn_like(weight)
    heads.save(tmp_path, config, saved)
    model, streams = enable(AutoModelForCausalLM.from_pretrained(tmp_path)), []
    theirs.tie_with_main_model(model)
    theirs.layers[0].mtp_block.register_forward_hook(lambda module, inputs, output: streams.append(output))

    def oracle(context, drafted):
        ids, options = torch.tensor([context + drafted]), {"tie_last_hidden_states": False}
        hidden = model(ids[:, : len(context) - 1], output_hidden_states=True, **options).hidden_states[-1]
        for _ in range(1 + len(drafted)):
            positions = torch.arange(1, hidden.shape[1] + 1)[None]
            output = theirs.forward_layer(0, hidden, positions, None, input_ids=ids[:, positions[0]])
            hidden = torch.cat([hidden, streams[-1][:, -1:]], dim=1)
        return model.lm_head(output[0, -1])

    assert_logits_match(model, fixed("mtp"), oracle)
    with pytest.raises(UnsupportedError, match="output_hidden_states on Qwen4"):
        generate(model, "mtp", output_hidden_states=True)


def test_layers_with_another_attention_back_end_get_no_4d_mask(tmp_path):
    def attend(module, query, key, value, mask, **options):
        masks.append(mask)
        causal = torch.ones(query.shape[2], key.shape[2]).tril(key.shape[2] - query.shape[2]).bool()
        return sdpa_attention_forward(module, query, key, value, causal[None, None], **options)

    masks = []
    AttentionInterface.register("no_masks", attend)
    with_mtp("deepseek_v3", tmp_path)
    model = enable(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="no_masks"))
    assert generate(model, fixed("mtp", engine={"static": True}), max_new_tokens=4).speculation.drafted
    assert all(mask is None for mask in masks)
