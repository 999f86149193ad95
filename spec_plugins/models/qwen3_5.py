"""Qwen3.5 and later, dense or with experts: gated delta nets in most layers, and gated attention in the others."""

from typing import Any

from spec_plugins.kernels.graph import Norm, floats
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.recurrent_state import RecurrentSpec
from spec_plugins.models.builder import ATTENDED, epsilon
from spec_plugins.models.moe import Mixtral
from spec_plugins.models.qwen_vl import Qwen2VL


class Qwen35(Qwen2VL, Mixtral):
    def layer(self, layer: Any) -> None:
        graph = self.graph
        x = self.norm(graph.hidden, layer.input_layernorm)
        is_recurrent = hasattr(layer, "linear_attn")
        graph.add_residual(self.delta_net(layer.linear_attn, x) if is_recurrent else self.attention(layer.self_attn, x))
        graph.add_residual(self.mlp(layer.mlp, self.norm(graph.hidden, layer.post_attention_layernorm)))

    def attention(self, attention: Any, x: Operand) -> Operand:
        graph = self.graph
        size = attention.head_dim
        gated_queries = graph.split_heads(self.linear(x, attention.q_proj), 2 * size)
        keys = graph.split_heads(self.linear(x, attention.k_proj), size)
        values = graph.split_heads(self.linear(x, attention.v_proj), size)
        queries, gate = graph.chunk(gated_queries, 2)
        self.norm(queries, attention.q_norm, in_place=True)
        self.norm(keys, attention.k_norm, in_place=True)
        self.rotate((), queries, keys)
        x = self.attend(attention, (queries, keys, values), self.softmax(attention))
        return self.linear(graph.activate("logistic", graph.merge_heads(gate), x), attention.o_proj)

    def delta_net(self, net: Any, x: Operand) -> Operand:
        graph = self.graph
        require(net.activation == "silu" and net.conv1d.bias is None, "a convolution with SiLU and no bias")
        require(net.layer_idx == self.facts[-1].index, "layers numbered in order")
        sizes = net.num_k_heads, net.num_v_heads, net.head_k_dim, net.head_v_dim, net.conv1d.weight.shape[-1]
        spec = RecurrentSpec(*sizes, dtype=self.cache_dtype)
        graph.scale(x, graph.input(ATTENDED, 1))  # zeroes the padding
        mixed = self.linear(x, net.in_proj_qkv)
        gate = self.linear(x, net.in_proj_z)
        a = self.linear(x, net.in_proj_a)
        b = self.linear(x, net.in_proj_b)
        taps = floats(net.conv1d.weight[:, 0].T)
        heads = graph.delta_net(spec, mixed, a, b, taps, floats(-net.A_log.float().exp()), floats(net.dt_bias))
        graph.norm(heads, super().norm_weights(net.norm), in_place=True)  # by `weight`, and not `1 + weight`
        return self.linear(graph.activate("silu", gate, graph.merge_heads(heads)), net.out_proj)

    def norm_weights(self, norm: Any) -> Norm:
        return Norm(floats(1 + norm.weight.float()), epsilon(norm))
