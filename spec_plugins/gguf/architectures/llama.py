"""Llama and the architectures that differ from it in a few settings."""

import math
import re
from typing import ClassVar

import torch

from spec_plugins.gguf.architectures.base import Architecture, Settings, regrouped
from spec_plugins.gguf.file import Stored

# Every Llama 3 has these, and a file holds only the factors that follow from them.
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class Llama(Architecture):
    """Also Mistral and Mixtral."""

    @property
    def model_type(self) -> str:
        return "mixtral" if self.num_experts else "llama"

    def settings(self) -> Settings:
        biases = {"attention_bias": self.has("attn_output.bias"), "mlp_bias": self.has("ffn_down.bias")}
        return super().settings() | biases | self.mixture("num_local_experts")

    def rope(self) -> Settings:
        rope = super().rope()
        if "rope_freqs.weight" not in self.file.entries:
            return rope
        factors = self.file.floats(self.file.tensor("rope_freqs.weight")).double()
        factor = factors.max().item()
        frequencies = rope["rope_theta"] ** -(torch.arange(len(factors), device="cpu") / len(factors)).double()
        low, high, context = _LLAMA3_ROPE.values()
        unscaled = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        if rope["rope_type"] != "default" or not torch.allclose(1 / factors, unscaled + (1 - unscaled) / factor, 1e-3):
            raise self.file.error("it scales its rotary frequencies in another way than Llama 3")
        return rope | _LLAMA3_ROPE | {"rope_type": "llama3", "factor": factor}

    def tensor(self, name: str) -> Stored:
        """llama.cpp rotates neighbouring columns of a head, and transformers its two halves."""
        stored = super().tensor(name)
        return regrouped(stored, -1, self.head_size // 2, 2) if re.search(r"\.attn_[qk]\.", name) else stored


class SmolLM3(Llama):
    model_type = "smollm3"

    def settings(self) -> Settings:
        rotates = self.setting("attention.rope_pattern", [(index + 1) % 4 > 0 for index in range(self.num_layers)])
        return super().settings() | {"no_rope_layers": list(map(int, rotates))}


class Ministral3(Llama):
    """Mistral Small 3 has this architecture too, and is a Llama."""

    @property
    def model_type(self) -> str:
        return "ministral3" if self.setting("attention.temperature_scale", 0) else "llama"

    def rope(self) -> Settings:
        rope = super().rope()
        if beta := self.setting("attention.temperature_scale", 0):
            rope["llama_4_scaling_beta"] = beta
        if multiplier := self.setting("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return rope


class Granite(Llama):
    @property
    def model_type(self) -> str:
        return "granitemoe" if self.num_experts else "granite"

    def settings(self) -> Settings:
        return super().settings() | {
            "attention_multiplier": self.setting("attention.scale", self.head_size**-0.5),
            "embedding_multiplier": self.setting("embedding_scale", 1.0),
            "residual_multiplier": self.setting("residual_scale", 1.0),
            "logits_scaling": self.setting("logit_scale", 1.0),
        }


class Phi3(Architecture):
    model_type = "phi3"
    names: ClassVar[dict[str, str]] = Architecture.names | {"mlp.gate_up_proj": "ffn_up"}

    def settings(self) -> Settings:
        return super().settings() | {
            "sliding_window": self.setting("attention.sliding_window", 0) or None,
            "original_max_position_embeddings": self._original_context,
        }

    def rope(self) -> Settings:
        rope = super().rope()
        if "rope_factors_long.weight" not in self.file.entries:
            return rope
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = self.file.floats(self.file.tensor(f"rope_factors_{kind}.weight")).tolist()
        return rope | {
            "rope_type": "longrope",
            "factor": self.setting("context_length") / self._original_context,
            "attention_factor": self.setting("rope.scaling.attn_factor"),
            "original_max_position_embeddings": self._original_context,
        }

    @property
    def _original_context(self) -> int:
        return self.setting("rope.scaling.original_context_length", self.setting("context_length"))
