"""Llama, Mistral and Qwen2. Most other architectures subclass this builder, and override what differs."""

from typing import Any

from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.builder import Builder, Rope


class Llama(Builder):
    def layer(self, layer: Any) -> None:
        graph = self.graph
        graph.add_residual(self.attention(layer.self_attn, self.norm(graph.hidden, layer.input_layernorm)))
        graph.add_residual(self.mlp(layer.mlp, self.norm(graph.hidden, layer.post_attention_layernorm)))

    def attention(self, attention: Any, x: Operand) -> Operand:
        queries, keys, values = self.heads(attention, x)
        if (rope := self.rope(attention)) is not None:
            self.rotate(rope, queries, keys)
        return self.linear(self.attend(attention, (queries, keys, values), self.softmax(attention)), attention.o_proj)

    def heads(self, attention: Any, x: Operand) -> list[Operand]:
        """Return the queries, keys and values."""
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        return [self.graph.split_heads(self.linear(x, projection), attention.head_dim) for projection in projections]

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        gate = self.linear(x, mlp.gate_proj)
        up = self.linear(x, mlp.up_proj)
        return self.linear(self.activate(mlp.act_fn, gate, up), mlp.down_proj)

    def rope(self, attention: Any) -> Rope | None:
        return ()

    def softmax(self, attention: Any) -> Softmax:
        return Softmax(attention.scaling)
