"""GPT-2, GPT-NeoX and gpt-oss."""

from typing import ClassVar

from spec_plugins.gguf.architectures.base import Architecture, Settings, regrouped
from spec_plugins.gguf.file import Stored


class Gpt2(Architecture):
    model_type = "gpt2"
    names: ClassVar[dict[str, str]] = Architecture.names | {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "ln_1": "attn_norm",
        "ln_2": "ffn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def settings(self) -> Settings:
        sizes = self.sizes()
        width = sizes.pop("intermediate_size")
        return sizes | {"n_inner": width, "layer_norm_epsilon": self.setting("attention.layer_norm_epsilon")}


class GptNeoX(Architecture):
    model_type = "gpt_neox"
    names: ClassVar[dict[str, str]] = Architecture.names | {
        "gpt_neox.embed_in": "token_embd",
        "gpt_neox.final_layer_norm": "output_norm",
        "embed_out": "output",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }

    def settings(self) -> Settings:
        return self.sizes() | {
            "layer_norm_eps": self.setting("attention.layer_norm_epsilon"),
            "use_parallel_residual": self.setting("use_parallel_residual"),
            "rope_parameters": {"partial_rotary_factor": 1.0} | self.rope(),
        }

    def tensor(self, name: str) -> Stored:
        """transformers has each head's query, key and value together."""
        stored = super().tensor(name)
        return regrouped(stored, 1, 3, self.num_heads, -1) if ".attn_qkv." in name else stored


class GptOss(Architecture):
    model_type = "gpt_oss"
    names: ClassVar[dict[str, str]] = Architecture.names | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
    }
    interleaves_gate_and_up = True

    def settings(self) -> Settings:
        return (
            super().settings()
            | self.mixture("num_local_experts")
            | {"sliding_window": self.setting("attention.sliding_window"), "layer_types": self.layer_types(2)}
        )

    def rope(self) -> Settings:
        """Earlier converters leave out that gpt-oss does not round YaRN's bounds."""
        rope = super().rope()
        return {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
