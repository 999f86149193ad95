"""Phi-3 and Phi-4: Llama with fused projections."""

from typing import Any

from spec_plugins.kernels.graph import Linear, linear, split
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.llama import Llama


class Phi3(Llama):
    def projections(self, attention: Any) -> list[Linear]:
        fused = linear(attention.qkv_proj)
        query_width = linear(attention.o_proj).weight.K
        key_width = (fused.weight.N - query_width) // 2
        return split(fused, [query_width, key_width, key_width])

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        down = linear(mlp.down_proj)
        gate, up = (self.graph.linear(x, part) for part in split(linear(mlp.gate_up_proj), [down.weight.K] * 2))
        return self.graph.linear(self.gate(mlp.activation_fn, gate, up), down)
