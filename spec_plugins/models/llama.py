"""Llama, Mistral and Qwen2. The other architectures subclass this builder, and override what differs."""

from typing import Any

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.graph import Attention, Graph, Linear, Norm, Rope, linear
from spec_plugins.kernels.operands import Operand, require

# By the class of transformers' module: the native operator.
ACTIVATIONS = {"SiLUActivation": "silu", "SiLU": "silu", "GELUTanh": "gelu_tanh"}


class Llama:
    """Each method takes a module of the model, and adds to the graph what that module's `forward` does."""

    def __init__(self, traits: ModelTraits, graph: Graph) -> None:
        self.traits = traits
        self.graph = graph
        self.activations: list[tuple[Any, str]] = []  # each module with its operator, for the probe to compare

    def layer(self, layer: Any, layer_type: str) -> None:
        graph = self.graph
        x = graph.rms_norm(graph.hidden, self.norm(layer.input_layernorm))
        graph.add_residual(self.attention(layer.self_attn, x, layer_type))
        x = graph.rms_norm(graph.hidden, self.norm(layer.post_attention_layernorm))
        graph.add_residual(self.mlp(layer.mlp, x))

    def attention(self, attention: Any, x: Operand, layer_type: str) -> Operand:
        queries, keys, values = self.heads(attention, x)
        window = self.traits.mask_windows[layer_type]
        rope = self.rope(attention, layer_type)
        step = Attention(queries, keys, values, attention.scaling, self.score_cap(attention), window, rope)
        return self.graph.linear(self.graph.attend(step), linear(attention.o_proj))

    def heads(self, attention: Any, x: Operand) -> list[Operand]:
        """Return the queries, keys and values."""
        graph = self.graph
        return [graph.split_heads(graph.linear(x, part), attention.head_dim) for part in self.projections(attention)]

    def projections(self, attention: Any) -> list[Linear]:
        return [linear(attention.q_proj), linear(attention.k_proj), linear(attention.v_proj)]

    def mlp(self, mlp: Any, x: Operand) -> Operand:
        gate = self.graph.linear(x, linear(mlp.gate_proj))
        up = self.graph.linear(x, linear(mlp.up_proj))
        return self.graph.linear(self.gate(mlp.act_fn, gate, up), linear(mlp.down_proj))

    def gate(self, activation: Any, gate: Operand, up: Operand) -> Operand:
        name = type(activation).__name__
        require(name in ACTIVATIONS, f"an activation that it knows, not {name}")
        self.activations.append((activation, ACTIVATIONS[name]))
        return self.graph.gate(ACTIVATIONS[name], gate, up)

    def norm(self, norm: Any) -> Norm:
        return Norm(Operand(norm.weight.detach().float().contiguous()), norm.variance_epsilon)

    def rope(self, attention: Any, layer_type: str) -> Rope | None:
        return ()

    def score_cap(self, attention: Any) -> float:
        return 0.0

    def logit_cap(self) -> float | None:
        return None
