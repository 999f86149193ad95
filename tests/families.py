"""A tiny model of each family that the manual names, with windows and limits that a short output passes."""

import copy

import pytest
import torch
import transformers
from helpers import VOCAB, tiny

from spec_plugins.hf.traits import ModelTraits

SPECIAL = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
SLIDING = {"sliding_window": 7, "head_dim": 16}
MAMBA = {"initializer_range": 0.1, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DELTA = dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 16)
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "mlp_only_layers": [0, 1]}

ATTENTION = {
    "llama": {},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3", "head_dim": 16},
    "mistral": {"family": "mistral", **SLIDING},
    "gemma2": {"family": "gemma2", **SLIDING, "tie_word_embeddings": False},
    "gemma3": {
        "family": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,
        **SLIDING,
    },
    "gpt2": {"family": "gpt2"},
    "bloom": {"family": "bloom"},
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
}
SWITCHING = {
    "phi3": {"family": "phi3", "original_max_position_embeddings": 20, "rope_parameters": LONG_ROPE},
    "longrope": {"rope_parameters": {**LONG_ROPE, "factor": 4.0, "original_max_position_embeddings": 20}},
    "dynamic": {
        "max_position_embeddings": 20,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    },
}
RECURRENT = {
    "lfm2": {"family": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_next": {"family": "qwen3_next", "layer_types": ["linear_attention", "full_attention"], **DELTA},
    "qwen3_5": {"family": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], **DELTA},
    "bamba": {"family": "bamba", "attn_layer_indices": [1], **MAMBA, "initializer_range": 0.2},
    "falcon_h1": {"family": "falcon_h1", "mamba_d_ssm": 64, "head_dim": 16, **MAMBA, "initializer_range": 0.2},
    "mamba": {"family": "mamba", "initializer_range": 0.5, "tie_word_embeddings": False},
}
# With two indexer heads, a quarter of the scores are exactly 0, and so tie.
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "initializer_range": 0.15}
GROUPS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
INDEXER = {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 2}
QWEN4 = DELTA | {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 2}
QWEN4 |= {"hc_lowrank": 8, "layer_types": ["linear_attention", "indexed_attention"], "initializer_range": 0.15}
COMPRESSED = {
    "deepseek_v32": GROUPS | LATENT | INDEXER | {"num_key_value_heads": 4},
    "glm_moe_dsa": GROUPS | LATENT | INDEXER | {"num_key_value_heads": 4},
    "deepseek_v4": {
        **EXPERTS | INDEXER | SLIDING,
        **{"n_routed_experts": 4, "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2},
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
    },
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
}
# Older versions of transformers cannot roll these back.
COMPRESSED = COMPRESSED if hasattr(transformers.cache_utils, "DynamicCompressedLayer") else {}
DECODERS = ATTENTION | SWITCHING | RECURRENT | {name: {"family": name, **each} for name, each in COMPRESSED.items()}


def decoder(name, seed=0, **settings):
    return tiny(seed, **copy.deepcopy(DECODERS[name]) | settings)


def served(name, seed=0, **settings):
    """Skips where the installed transformers cannot roll this family back."""
    model = decoder(name, seed, **settings)
    if getattr(model, "_is_stateful", False):
        pytest.skip(ModelTraits(model).unsupported_cache_reason())
    return model


def seq2seq(name, seed=0):
    torch.manual_seed(seed)
    special = {**SPECIAL, "decoder_start_token_id": 1, "vocab_size": VOCAB, "d_model": 32}
    if name == "t5":
        config = transformers.T5Config(d_ff=32, d_kv=8, num_layers=2, initializer_factor=2.0, **special)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    special |= {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    if name == "whisper":
        audio = {"num_mel_bins": 4, "max_source_positions": 8, "suppress_tokens": None, "begin_suppress_tokens": None}
        config = transformers.WhisperConfig(init_std=0.5, **special | audio | {"eos_token_id": 2})
        return transformers.WhisperForConditionalGeneration(config).eval()
    config = transformers.BartConfig(init_std=0.5, forced_eos_token_id=None, **special)
    return transformers.BartForConditionalGeneration(config).eval()


def vision_language(image_token):
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config, image_token_index=image_token)
    return transformers.LlavaForConditionalGeneration(config).eval()
