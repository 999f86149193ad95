"""GPT-2: learned positions, LayerNorm, and weights that lie transposed."""

from typing import Any

from torch import Tensor

from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.builder import Builder


class Gpt2(Builder):
    layers_name = "h"
    norm_name = "ln_f"

    def prologue(self) -> None:
        graph = self.graph
        graph.add_residual(self.by_position("position embeddings", graph.hidden.shape[1], Gpt2._position_embeddings))

    def layer(self, layer: Any) -> None:
        graph = self.graph
        graph.add_residual(self.attention(layer.attn, self.norm(graph.hidden, layer.ln_1)))
        x = self.linear(self.norm(graph.hidden, layer.ln_2), layer.mlp.c_fc)
        graph.add_residual(self.linear(self.activate(layer.mlp.act, x), layer.mlp.c_proj))

    def attention(self, attention: Any, x: Operand) -> Operand:
        graph = self.graph
        heads = [
            graph.split_heads(part, attention.head_dim) for part in graph.chunk(self.linear(x, attention.c_attn), 3)
        ]
        return self.linear(self.attend(attention, heads, Softmax(attention.scaling)), attention.c_proj)

    def _position_embeddings(self, position_ids: Tensor) -> Tensor:
        return self.tower.wpe(position_ids)
