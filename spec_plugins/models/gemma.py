"""Gemma 2 and Gemma 3: Llama with a norm after each sublayer too, and with soft caps."""

from typing import Any

from torch import Tensor

from spec_plugins.hf import compat
from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.graph import Norm, floats
from spec_plugins.models.builder import Rope, epsilon, soft_cap
from spec_plugins.models.llama import Llama
from spec_plugins.models.qwen3 import Qwen3


class Gemma(Llama):
    """What the two have in common."""

    def layer(self, layer: Any) -> None:
        graph = self.graph
        x = self.attention(layer.self_attn, self.norm(graph.hidden, layer.input_layernorm))
        graph.add_residual(self.norm(x, layer.post_attention_layernorm, in_place=True))
        x = self.mlp(layer.mlp, self.norm(graph.hidden, layer.pre_feedforward_layernorm))
        graph.add_residual(self.norm(x, layer.post_feedforward_layernorm, in_place=True))

    def norm_weights(self, norm: Any) -> Norm:
        return Norm(floats(1 + norm.weight.float()), epsilon(norm))

    def finish_logits(self, logits: Tensor) -> None:
        """Gemma 3's vision wrapper applies no cap."""
        if not self.traits.is_multimodal:
            soft_cap(logits, self.config.final_logit_softcapping)


class Gemma2(Gemma):
    def softmax(self, attention: Any) -> Softmax:
        """transformers applies the cap only in eager attention."""
        is_eager = compat.attention_backend(self.traits.model) == "eager"
        return Softmax(attention.scaling, (is_eager and attention.attn_logit_softcapping) or 0.0)


class Gemma3(Gemma, Qwen3):
    """Its queries and keys are normalized, as Qwen3's are."""

    def rope(self, attention: Any) -> Rope | None:
        return (self.facts[-1].layer_type,)
