"""A tiny model for each builder in `models/`, and for each config switch that its published checkpoints use."""

import copy

import pytest
import torch
import transformers
from helpers import VOCAB, tiny
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from spec_plugins.hf.traits import ModelTraits

IMAGE = VOCAB - 1  # the placeholder
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 128}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 2.0}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 32}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": SECTIONS | {"partial_rotary_factor": 0.5},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "initializer_range": 0.15,
}
GEMMA4 = WINDOWS | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0, "pad_token_id": 0}
GEMMA4 |= {"initializer_range": 0.1, "tie_word_embeddings": False}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB}
GEMMA4_SMALL |= {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {"use_double_wide_mlp": True}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 32}

# By name: the model type and its settings.
TEXT = {
    "Llama": ("llama", {"attention_bias": True}),
    "Mistral": ("mistral", {"sliding_window": 6}),
    "Ministral 3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 6},
        },
    ),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"head_dim": 32}),
    "SmolLM3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "Phi-3": ("phi3", {"partial_rotary_factor": 0.5}),
    "Granite": ("granite", GRANITE),
    "Gemma 2": ("gemma2", {"head_dim": 32, **WINDOWS}),
    "Gemma 3": ("gemma3_text", {"head_dim": 32, **WINDOWS}),
    "Gemma 4 E2B and E4B": ("gemma4_text", GEMMA4_SMALL),
    "Gemma 4 12B": ("gemma4_unified_text", GEMMA4_LARGE),
    "Gemma 4 31B": ("gemma4_text", GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    "Gemma 4 with experts": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "Granite MoE": ("granitemoe", GRANITE | {"num_local_experts": 32, "num_experts_per_tok": 8}),
    "Mixtral": ("mixtral", {"num_local_experts": 8}),
    "Qwen2-MoE": ("qwen2_moe", QWEN_EXPERTS | SHARED_EXPERT | {"norm_topk_prob": False}),
    "Qwen3-MoE": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "gpt-oss": ("gpt_oss", WINDOWS | {"head_dim": 16, "num_local_experts": 6, "rope_parameters": YARN}),
    "Qwen3.5": ("qwen3_5_text", QWEN35),
    "Qwen3.5 with experts": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | SHARED_EXPERT | {"linear_num_value_heads": 4}),
    "GPT-2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "GPT-NeoX": ("gpt_neox", {}),
    "GPT-NeoX in sequence": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new", "rotary_pct": 1.0}),
}

VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = VIT | {"image_size": 8, "patch_size": 4}
QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_VIT |= {"out_hidden_size": 64, "num_position_embeddings": 16}
QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": IMAGE - 1, "vision_start_token_id": IMAGE - 2}
GEMMA4_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
GEMMA4_PATCHES = {"patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 16, "output_proj_dims": 16}
GEMMA4_TOKENS = {"image_token_id": IMAGE, "video_token_id": IMAGE - 1, "audio_token_id": IMAGE - 2}
VL_TEXT = {"head_dim": 16, "rope_parameters": SECTIONS}
DEEPSTACK = QWEN_VIT | {"deepstack_visual_indexes": [0]}

# By name: the model type, its text model as in `TEXT`, the vision encoder's settings, and the wrapper's.
MULTIMODAL = {
    "LLaVA": ("llava", TEXT["Llama"], SQUARE, {"image_token_index": IMAGE}),
    "Mistral 3": ("mistral3", TEXT["Ministral 3"], SQUARE, {"image_token_index": IMAGE, "spatial_merge_size": 1}),
    "Gemma 3 with vision": ("gemma3", TEXT["Gemma 3"], SQUARE, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "Gemma 4 E2B with vision": ("gemma4", TEXT["Gemma 4 E2B and E4B"], GEMMA4_VIT, GEMMA4_TOKENS),
    "Gemma 4 12B with vision": ("gemma4_unified", TEXT["Gemma 4 12B"], GEMMA4_PATCHES, GEMMA4_TOKENS),
    "Gemma 4 31B with vision": ("gemma4", TEXT["Gemma 4 31B"], GEMMA4_VIT, GEMMA4_TOKENS),
    "Qwen2-VL": ("qwen2_vl", ("qwen2_vl_text", VL_TEXT), QWEN_VIT | {"embed_dim": 16, "hidden_size": 64}, QWEN_TOKENS),
    "Qwen2.5-VL": ("qwen2_5_vl", ("qwen2_5_vl_text", VL_TEXT), QWEN_VIT | {"window_size": 8}, QWEN_TOKENS),
    "Qwen3-VL": ("qwen3_vl", ("qwen3_vl_text", VL_TEXT), DEEPSTACK, QWEN_TOKENS),
    "Qwen3-VL with experts": ("qwen3_vl_moe", ("qwen3_vl_moe_text", VL_TEXT | QWEN_EXPERTS), DEEPSTACK, QWEN_TOKENS),
    "Qwen3.5 with vision": ("qwen3_5", TEXT["Qwen3.5"], QWEN_VIT, QWEN_TOKENS),
    "Qwen3.5 with experts and vision": ("qwen3_5_moe", TEXT["Qwen3.5 with experts"], QWEN_VIT, QWEN_TOKENS),
}
NAMES = [*TEXT, *MULTIMODAL]


def build(name, seed=0, audio=None, **sizes):
    """Its norms, biases and scales are not at their neutral values. It skips where transformers cannot roll it back."""
    model_type, settings = copy.deepcopy(TEXT[name] if name in TEXT else MULTIMODAL[name][1])
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = (
        tiny(seed, model_type, **settings | sizes) if name in TEXT else _wrapped(name, seed, settings | sizes, audio)
    )
    if getattr(model, "_is_stateful", False):
        pytest.skip("this transformers cannot roll its states back")
    scalars = (buffer for key, buffer in model.named_buffers() if key.endswith("layer_scalar"))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.dim() == 1 or key.endswith("bias") or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
            if key.endswith("A_log"):  # slow decays, so that a wrong state shows many tokens later
                parameter -= 4
        for scalar in scalars:
            scalar.fill_(0.8)
    return model


def _wrapped(name, seed, settings, audio):
    model_type, (text_type, _), vision, outer = copy.deepcopy(MULTIMODAL[name])
    text = tiny(family="llama").config.to_diff_dict()
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "max_position_embeddings", "initializer_range")
    text = {key: text[key] for key in names} | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    text |= settings | {"model_type": text_type}
    outer |= {"audio_config": audio} if audio else {}
    if "out_hidden_size" in vision:
        vision["hidden_size" if "embed_dim" in vision else "out_hidden_size"] = text["hidden_size"]
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, tie_word_embeddings=False, **outer
    )
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        model.lm_head.weight.normal_(0, 0.3)
    return model


def with_images(model, *lengths, seed=0):
    """Left-padded prompts with one image of four tokens each, as keywords of `generate`."""
    generator = torch.Generator().manual_seed(seed)
    rows, width = len(lengths), max(lengths)
    ids = torch.randint(1, IMAGE - 2, (rows, width), generator=generator)
    mask = (torch.arange(width, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    ids[:, -7:-3] = IMAGE
    inputs = {"prompt": ids * mask, "attention_mask": mask, "pad_token_id": 0}
    types = (ids == IMAGE).long()
    model_type = model.config.model_type

    def pixels(*shape):
        return {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}

    if model_type.startswith("qwen"):
        ids[:, -8] = inputs["prompt"][:, -8] = IMAGE - 2
        grids = torch.tensor([[1, 4, 4]] * rows)
        return inputs | pixels(rows * 16, 24) | {"image_grid_thw": grids, "mm_token_type_ids": types}
    if model_type.startswith("gemma4"):
        patches = 16 if model_type == "gemma4" else 4
        places = torch.tensor([[[index % 4, index // 4] for index in range(patches)]] * rows)
        return inputs | pixels(rows, patches, 12) | {"image_position_ids": places, "mm_token_type_ids": types}
    extras = {"gemma3": {"token_type_ids": types}, "mistral3": {"image_sizes": torch.tensor([[8, 8]] * rows)}}
    return inputs | pixels(rows, 3, 8, 8) | extras.get(model_type, {})


def with_lora(model, rank, **settings):
    """Return a peft model with a LoRA that changes every linear layer of the text model."""
    tower = set(ModelTraits(model).tower.modules())
    linears = [
        name for name, module in model.named_modules() if module in tower and type(module) in (nn.Linear, Conv1D)
    ]
    torch.manual_seed(rank)
    config = LoraConfig(r=rank, lora_alpha=rank / 2, target_modules=linears, init_lora_weights=False, **settings)
    return get_peft_model(model, config).eval()
