"""GPT-NeoX and Pythia: attention and the MLP may read the same hidden state."""

from typing import Any

from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.operands import Operand
from spec_plugins.models.builder import Builder


class GptNeoX(Builder):
    norm_name = "final_layer_norm"

    def layer(self, layer: Any) -> None:
        graph = self.graph
        attended = self.attention(layer.attention, self.norm(graph.hidden, layer.input_layernorm))
        if layer.use_parallel_residual:
            x = self.mlp(layer.mlp, self.norm(graph.hidden, layer.post_attention_layernorm))
            graph.add_residual(graph.add(x, attended))
        else:
            graph.add_residual(attended)
            graph.add_residual(self.mlp(layer.mlp, self.norm(graph.hidden, layer.post_attention_layernorm)))

    def attention(self, attention: Any, x: Operand) -> Operand:
        fused = self.graph.split_heads(self.linear(x, attention.query_key_value), 3 * attention.head_size)
        queries, keys, values = self.graph.chunk(fused, 3)
        self.rotate((), queries, keys)
        return self.linear(self.attend(attention, (queries, keys, values), Softmax(attention.scaling)), attention.dense)

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        return self.linear(self.activate(mlp.act, self.linear(x, mlp.dense_h_to_4h)), mlp.dense_4h_to_h)
