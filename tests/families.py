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
    "bamba": {"family": "bamba", "attn_layer_indices": [1], **MAMBA, "initializer_range": 0.2},
    "falcon_h1": {"family": "falcon_h1", "mamba_d_ssm": 64, "head_dim": 16, **MAMBA, "initializer_range": 0.2},
    "mamba": {"family": "mamba", "initializer_range": 0.5, "tie_word_embeddings": False},
}
DECODERS = ATTENTION | SWITCHING | RECURRENT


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
