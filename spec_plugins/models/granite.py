"""Granite, dense or with experts: Llama with factors on its embeddings, its residuals and its logits."""

from typing import Any

from torch import Tensor

from spec_plugins.kernels.operands import Operand
from spec_plugins.models import weights
from spec_plugins.models.llama import Llama


class Granite(Llama):
    def prologue(self) -> None:
        self.graph.scale(self.graph.hidden, self.tower.embedding_multiplier)

    def layer(self, layer: Any) -> None:
        graph = self.graph
        x = self.attention(layer.self_attn, self.norm(graph.hidden, layer.input_layernorm))
        graph.add_residual(x, layer.residual_multiplier)
        x = self.norm(graph.hidden, layer.post_attention_layernorm)
        x = self.mlp(layer.mlp, x) if hasattr(layer, "mlp") else self.mixture(layer.block_sparse_moe, x)
        graph.add_residual(x, layer.residual_multiplier)

    def mixture(self, moe: Any, x: Operand) -> Operand:
        logits = self.graph.linear(x, weights.matrix(moe.router.weight))
        return self.experts(moe.experts, x, self.graph.route(logits, moe.router.top_k))

    def finish_logits(self, logits: Tensor) -> None:
        logits.div_(self.config.logits_scaling)
