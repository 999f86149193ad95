"""Gemma 2 to Gemma 4."""

from typing import ClassVar

from spec_plugins.gguf.architectures.base import Architecture, Settings
from spec_plugins.gguf.file import Stored

_NORMS = Architecture.names | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Gemma2(Architecture):
    model_type = "gemma2"
    names: ClassVar[dict[str, str]] = _NORMS
    period = 2  # of the layers with full attention
    layers_of_27b = 46  # that model scales its scores by another size than its heads', which no file states

    def settings(self) -> Settings:
        is_27b = self.num_layers == self.layers_of_27b
        window = self.setting("attention.sliding_window", None)
        return super().settings() | {
            "query_pre_attn_scalar": self.setting("embedding_length") // self.num_heads if is_27b else self.head_size,
            "sliding_window": window,
            "layer_types": self.layer_types(self.period if window else 1),
            "attn_logit_softcapping": self.setting("attn_logit_softcapping", None),
            "final_logit_softcapping": self.setting("final_logit_softcapping", None),
        }

    def tensor(self, name: str) -> Stored:
        stored = super().tensor(name)
        return self.less_one(stored) if name.endswith("norm.weight") else stored


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    period = 6
    layers_of_27b = 62

    def rope(self) -> Settings:
        sliding = {"rope_type": "default", "rope_theta": self.setting("rope.freq_base_swa", 1e4)}
        return {"full_attention": super().rope(), "sliding_attention": sliding}


class Gemma4(Architecture):
    model_type = "gemma4_text"
    names: ClassVar[dict[str, str]] = _NORMS | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def settings(self) -> Settings:
        settings = super().settings()
        layer_types = self.layer_types(6)
        full, sliding = map(layer_types.index, ("full_attention", "sliding_attention"))
        widths = self._by_layer("feed_forward_length")
        key_heads = self._by_layer("attention.head_count_kv")
        settings |= {
            "layer_types": layer_types,
            "sliding_window": self.setting("attention.sliding_window"),
            "head_dim": self.setting("attention.key_length_swa"),
            "global_head_dim": self.head_size,
            "num_key_value_heads": key_heads[sliding],
            "num_global_key_value_heads": key_heads[full],
            "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in self.file.entries,
            "num_kv_shared_layers": self.setting("attention.shared_kv_layers", 0),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": self.setting("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": settings["vocab_size"],
            "final_logit_softcapping": self.setting("final_logit_softcapping", None),
        }
        # Published checkpoints have key and value weights for the layers that share another's, and never use them.
        for layer in range(self.num_layers)[self.num_layers - settings["num_kv_shared_layers"] :]:
            self.file.unread -= {f"blk.{layer}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
        if not self.num_experts:
            return settings
        return settings | {
            "enable_moe_block": True,
            "num_experts": self.num_experts,
            "top_k_experts": self.setting("expert_used_count"),
            "moe_intermediate_size": self.setting("expert_feed_forward_length"),
        }

    def rope(self) -> Settings:
        """The file divides the frequencies that do not rotate by a huge factor."""
        factors = self.file.floats(self.file.tensor("rope_freqs.weight"))
        share = (factors == 1).sum().item() / len(factors)
        full = {"rope_type": "proportional", "rope_theta": self.setting("rope.freq_base")}
        sliding = {"rope_type": "default", "rope_theta": self.setting("rope.freq_base_swa")}
        return {"full_attention": full | {"partial_rotary_factor": share}, "sliding_attention": sliding}

    def _by_layer(self, key: str) -> list[int]:
        value = self.setting(key)
        return value if isinstance(value, list) else [value] * self.num_layers
