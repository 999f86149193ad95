"""Qwen2 to Qwen3.5, dense or with experts. For text alone, a vision model's rotary sections are plain RoPE."""

import re
from typing import ClassVar

from spec_plugins.gguf.architectures.base import Architecture, Settings, regrouped
from spec_plugins.gguf.file import Stored

_DELTA_NET = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
}
_MTP = {"eh_proj": "eh_proj", "enorm": "enorm", "hnorm": "hnorm", "post_norm": "shared_head_norm"}


class Qwen2(Architecture):
    @property
    def model_type(self) -> str:
        return "qwen2_moe" if self.num_experts else "qwen2"

    def settings(self) -> Settings:
        settings = super().settings()
        if not self.num_experts:
            return settings
        settings |= self.mixture("num_experts") | {"moe_intermediate_size": self._width("ffn_down_exps.weight")}
        if shared_width := self._width("ffn_down_shexp.weight"):
            settings["shared_expert_intermediate_size"] = shared_width
        return settings | {"norm_topk_prob": self.model_type != "qwen2_moe"}

    def _width(self, name: str) -> int:
        """Return the inputs of the first layer's tensor with this name, or 0. Older files do not state them."""
        return next((entry.shape[-1] for key, entry in self.file.entries.items() if key.endswith(name)), 0)


class Qwen3(Qwen2):
    @property
    def model_type(self) -> str:
        return "qwen3_moe" if self.num_experts else "qwen3"


class Qwen35(Qwen2):
    """Where a key head serves several value heads, the file has each one's first, then each one's second, and so on."""

    names: ClassVar[dict[str, str]] = Qwen2.names | {
        "post_attention_layernorm": "post_attention_norm",
        **{f"linear_attn.{path}": name for path, name in _DELTA_NET.items()},
        **{path: f"nextn.{name}" for path, name in _MTP.items()},
    }

    @property
    def model_type(self) -> str:
        return "qwen3_5_moe_text" if self.num_experts else "qwen3_5_text"

    def settings(self) -> Settings:
        value_heads = self.setting("ssm.time_step_rank")
        return super().settings() | {
            "layer_types": self.layer_types(self.setting("full_attention_interval", 4), "linear_attention"),
            "linear_conv_kernel_dim": self.setting("ssm.conv_kernel"),
            "linear_key_head_dim": self.setting("ssm.state_size"),
            "linear_value_head_dim": self.setting("ssm.inner_size") // value_heads,
            "linear_num_key_heads": self.setting("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "mtp_num_hidden_layers": self.num_mtp_layers,
        }

    def rope(self) -> Settings:
        sections = {"mrope_section": self.setting("rope.dimension_sections")[:3], "mrope_interleaved": True}
        return {"partial_rotary_factor": 1.0} | super().rope() | sections

    def tensor(self, name: str) -> Stored:
        config = self.config
        key_heads, members = self._groups
        kind = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
        stored = self._unfused(name, kind)
        if kind == "ssm_a":
            stored = Stored.of(self.file.floats(stored).neg().log())
        if kind in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") and members > 1:
            start = 2 * key_heads * config.linear_key_head_dim if kind in ("attn_qkv", "ssm_conv1d") else 0
            return regrouped(stored, 1, members, key_heads, -1, start=start)
        return self.less_one(stored) if kind.endswith("norm") and kind != "ssm_norm" else stored

    def input_groups(self, name: str) -> tuple[int, int] | None:
        return self._groups if name.endswith(".ssm_out.weight") and self._groups[1] > 1 else None

    @property
    def _groups(self) -> tuple[int, int]:
        key_heads = self.config.linear_num_key_heads
        return key_heads, self.config.linear_num_value_heads // key_heads

    def _unfused(self, name: str, kind: str) -> Stored:
        """Later converters join the projections that have the same input."""
        heads = self.config.linear_num_value_heads
        width = heads * self.config.linear_value_head_dim
        parts = {
            "attn_qkv": ("attn_qkv_gate", slice(-width)),
            "attn_gate": ("attn_qkv_gate", slice(-width, None)),
            "ssm_beta": ("ssm_beta_alpha", slice(heads)),
            "ssm_alpha": ("ssm_beta_alpha", slice(heads, None)),
        }
        if kind not in parts or name in self.file.entries:
            return super().tensor(name)
        fused, rows = parts[kind]
        return self.file.tensor(name.replace(kind, fused)).rows(rows)
