"""The families that the native runner takes, each described by how it differs from Llama.

On a model's first use, the probe compares the result with the model's own forward.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """Names are those of a decoder layer's modules."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one layer that has all three
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one that has both
    attention_norms: tuple[str, ...] = ("input_layernorm",)  # one before the attention, and optionally one after it
    mlp_norms: tuple[str, ...] = ("post_attention_layernorm",)
    head_norms: tuple[str, ...] = ()  # on each query, and on each key
    norm_offset: float = 0.0  # added to each norm's weight
    activation: str = "act_fn"
    activation_key: str = "hidden_act"  # in the config
    rope_flag: str | None = None  # the attribute that says whether an attention layer has rotary embeddings
    rope_by_layer_type: bool = False
    caps_scores: bool = False  # by the attention layer's `attn_logit_softcapping`, in eager attention
    caps_logits: bool = False  # by the config's `final_logit_softcapping`


_GEMMA: dict[str, Any] = {
    "attention_norms": ("input_layernorm", "post_attention_layernorm"),
    "mlp_norms": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    "norm_offset": 1.0,
    "activation_key": "hidden_activation",
    "caps_logits": True,
}

FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(),
    "Qwen2ForCausalLM": Family(),
    "Qwen3ForCausalLM": Family(head_norms=("q_norm", "k_norm")),
    "SmolLM3ForCausalLM": Family(rope_flag="use_rope"),
    "Gemma2ForCausalLM": Family(**_GEMMA, caps_scores=True),
    "Gemma3ForCausalLM": Family(**_GEMMA, head_norms=("q_norm", "k_norm"), rope_by_layer_type=True),
    "Phi3ForCausalLM": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn"),
}

# By the name in a config: the class of transformers' module for it, and the native operator.
ACTIVATIONS = {
    "silu": ("SiLUActivation", "silu"),
    "swish": ("SiLU", "silu"),
    "gelu_pytorch_tanh": ("GELUTanh", "gelu_tanh"),
}
