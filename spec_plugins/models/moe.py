"""Mixtral and Qwen's mixtures of experts: a router and experts in the place of some or all MLPs."""

from typing import Any

from spec_plugins.kernels.operands import Operand
from spec_plugins.models import weights
from spec_plugins.models.llama import Llama
from spec_plugins.models.qwen3 import Qwen3


class Mixtral(Llama):
    """Also Qwen2-MoE, which has a shared expert."""

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        if not hasattr(mlp, "experts"):
            return super().mlp(mlp, x)
        graph = self.graph
        router = mlp.gate
        logits = graph.linear(x, weights.matrix(router.weight))
        y = self.experts(mlp.experts, x, graph.route(logits, router.top_k, getattr(router, "norm_topk_prob", True)))
        if hasattr(mlp, "shared_expert"):
            share = graph.activate("logistic", self.linear(x, mlp.shared_expert_gate))
            graph.add(y, graph.scale(super().mlp(mlp.shared_expert, x), share))
        return y


class Qwen3Moe(Mixtral, Qwen3):
    pass
