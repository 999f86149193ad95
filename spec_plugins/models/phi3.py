"""Phi-3 and Phi-4: Llama with fused projections."""

from typing import Any

from spec_plugins.kernels.operands import Operand
from spec_plugins.models import weights
from spec_plugins.models.llama import Llama


class Phi3(Llama):
    def heads(self, attention: Any, x: Operand) -> list[Operand]:
        fused = self.linear(x, attention.qkv_proj)
        query_width = weights.linear(attention.o_proj).weight.K
        key_width = (fused.shape[1] - query_width) // 2
        parts = self.graph.split(fused, [query_width, key_width, key_width])
        return [self.graph.split_heads(part, attention.head_dim) for part in parts]

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        gated = self.graph.activate_halves(self.operator(mlp.activation_fn), self.linear(x, mlp.gate_up_proj))
        return self.linear(gated, mlp.down_proj)
