"""Gemma 2 and Gemma 3: Llama with a norm after each sublayer too, and with soft caps."""

from typing import Any

from spec_plugins.hf import compat
from spec_plugins.kernels.graph import Norm, Rope
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.llama import Llama
from spec_plugins.models.qwen3 import Qwen3


class Gemma(Llama):
    """What the two have in common."""

    def layer(self, layer: Any, layer_type: str) -> None:
        graph = self.graph
        x = graph.rms_norm(graph.hidden, self.norm(layer.input_layernorm))
        x = self.attention(layer.self_attn, x, layer_type)
        graph.add_residual(graph.rms_norm(x, self.norm(layer.post_attention_layernorm), in_place=True))
        x = graph.rms_norm(graph.hidden, self.norm(layer.pre_feedforward_layernorm))
        x = self.mlp(layer.mlp, x)
        graph.add_residual(graph.rms_norm(x, self.norm(layer.post_feedforward_layernorm), in_place=True))

    def norm(self, norm: Any) -> Norm:
        return Norm(Operand(1 + norm.weight.detach().float()), norm.eps)

    def logit_cap(self) -> float | None:
        return self.traits.config.final_logit_softcapping


class Gemma2(Gemma):
    def score_cap(self, attention: Any) -> float:
        """transformers applies the cap only in eager attention."""
        is_eager = compat.attention_backend(self.traits.model) == "eager"
        return (is_eager and attention.attn_logit_softcapping) or 0.0


class Gemma3(Gemma, Qwen3):
    """Its queries and keys are normalized, as Qwen3's are."""

    def rope(self, attention: Any, layer_type: str) -> Rope | None:
        return (layer_type,)
