"""Each text model of the installed transformers, shrunk, gets plain decoding's logits or is refused.

Run this, with `-m long`, before widening the range of transformers versions in pyproject.toml.
"""

from pathlib import Path

import pytest
import torch
from helpers import VOCAB, batch, batch_oracle, branching, fixed, generate
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

from spec_plugins import UnsupportedError, enable, stateless
from spec_plugins.config import tomllib

FAMILIES = [(AutoModelForCausalLM, name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
FAMILIES += [(AutoModelForSeq2SeqLM, name) for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES]
# Older versions of transformers cannot roll these back.
RECURRENT = {"falcon_h1", "falcon_mamba", "mamba", "nemotron_h", "olmo_hybrid", "qwen3_5_text", "qwen3_next"}
COMPRESSED = {"deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4_text", "qwen4_moe_text"} & set(CONFIG_MAPPING.keys())
QUICK = {  # these also run without `-m long`
    *("bloom", "cohere2", "deepseek_v3", "falcon", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox"),
    *("gpt_oss", "lfm2", "llama", "llama4_text", "marian", "mistral", "mixtral", "mt5", "olmo2", "opt", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "smollm3"),
}
SERVED = tomllib.loads(Path(__file__).with_name("served.toml").read_text())
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model intermediate_size ffn_dim n_inner word_embed_proj_dim d_ff "
    "encoder_ffn_dim decoder_ffn_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    16: "head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "index_head_dim indexer_head_dim o_lora_rank hc_lowrank linear_key_head_dim linear_value_head_dim",
    12: "sliding_window attention_chunk_size keep_window_size",
    8: "rotary_dim index_topk indexer_budget",
    4: "num_attention_heads n_head n_heads decoder_attention_heads num_key_value_heads "
    "encoder_attention_heads num_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_experts_per_tok eos_token_id "
    "encoder_layers num_decoder_layers index_n_heads indexer_n_heads o_groups index_block_size index_topk_blocks",
    1: "n_group topk_group bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"initializer_range": 0.2, "is_decoder": True}
SETTINGS = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "output_logits": True, "use_cache": True}


def shrunk(kind):
    default = kind()
    settings = {name: value for name, value in SMALL.items() if name in vars(default)}
    if vars(default).get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(default.layer_types)) * 2)[:2]
    if default.is_encoder_decoder:
        settings.pop("is_decoder", None)
    parts = {name: getattr(default, name, None) for name in default.sub_configs}
    return kind(**settings, **{name: shrunk(type(part)) for name, part in parts.items() if part is not None})


def cases():
    for auto, family in FAMILIES:
        marks = [] if family in QUICK else [pytest.mark.long]
        yield pytest.param(auto, family, marks=marks, id=f"{auto.__name__}-{family}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("auto", "family"), list(cases()))
def test_exact_or_refused(auto, family):
    def give_up(cause):
        too_old = family in RECURRENT | COMPRESSED and ("cannot roll back" in cause or "layers of type" in cause)
        (pytest.fail if family in SERVED[auto.__name__] and not too_old else pytest.skip)(cause)

    try:
        config = shrunk(CONFIG_MAPPING[family])
        with torch.device("meta"):
            assert auto.from_config(config).num_parameters() < 60e6
        torch.manual_seed(0)
        model = enable(auto.from_config(config).eval().float())
        alone = generate(model, False, **batch(9), **SETTINGS)
    except Exception as error:
        give_up(f"this family does not shrink by the common rule: {error!r:.200}")
    try:
        stats = compare(model, "self", batch(9), alone)
    except UnsupportedError as error:
        assert "does not serve" in str(error) or "Cannot" in str(error), "refused only after decoding had begun"
        give_up(f"refused: {error}")
    if stats.paths.get("target", "plain") == "plain":
        give_up(f"exact, but decoded plainly: {stats.reasons.get('target')}")
    assert stats.drafted
    try:
        together = generate(model, False, **batch(5, 2, 4), **SETTINGS)
    except Exception as error:
        give_up(f"plain decoding takes no batch: {error!r}")
    oracle = batch_oracle(together, -16)
    for drafter, engine in ((oracle, {}), (oracle, {"static": True}), (branching(oracle), {})):
        stats = compare(model, drafter, batch(5, 2, 4), together, **engine)
        if not stats.drafted:
            give_up(f"a batch is exact, but decoded plainly: {stats.reasons.get('target')}")
    compare_rows_that_leave(model)


def compare_rows_that_leave(model):
    """Rows leave only if the cache is not returned, so a processor takes the longest row's last scores."""
    inputs, seen, starts = batch(5, 2, 4), [], []

    def stop(ids, scores):
        starts.append(ids.shape[1] - 1)
        return ids.shape[1] >= starts[0] + torch.tensor([3, 16, 9])

    settings = SETTINGS | inputs | {"stopping_criteria": [stop], "eos_token_id": 10**6, "output_logits": False}
    settings |= {"logits_processor": [stateless(lambda ids, scores: seen.append(scores) or scores)]}
    prompt = settings.pop("prompt")
    plain, expected = model.generate(prompt, **settings), seen[-1][1]
    assert model.generate(prompt, assistant=fixed("ngram", 0), **settings).tolist() == plain.tolist()
    torch.testing.assert_close(seen[-1][len(seen[-1]) // 2], expected, atol=2e-3, rtol=1e-3)


def test_the_families_that_must_pass_exist():
    served = {(name, family) for name, families in SERVED.items() for family in families}
    assert served <= {(auto.__name__, family) for auto, family in FAMILIES}
    assert {family for _, family in served} >= QUICK


def compare(model, drafter, inputs, plain, **engine):
    ours = generate(model, fixed(drafter, 6, engine=engine), **inputs, **SETTINGS)
    assert ours.sequences.shape == plain.sequences.shape
    torch.testing.assert_close(torch.cat(ours.logits), torch.cat(plain.logits), atol=2e-3, rtol=1e-3)
    return ours.speculation
