"""What every architecture's builder has: the model's outer parts, and the steps that many families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.attention import Softmax
from spec_plugins.kernels.experts import Routing
from spec_plugins.kernels.graph import Attention, Graph, Norm, Tap, floats
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.models import weights

# By the class of transformers' module: the native operator.
ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}
# Inputs of the graph that the decoder fills in.
ATTENDED = "attended"  # [tokens, 1]: the attention mask
EXTRAS = "extras"  # the columns that `embed` returns past the model's width

FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")  # a rotary embedding takes its dtype from an activation

# From a builder and position ids. A bound method would make a cycle, which keeps the weights until a collection.
PositionalInput = Callable[[Any, Tensor], Tensor]
Rope = tuple[str, ...]  # what the model's rotary embedding takes besides the positions


@dataclass
class LayerFacts:
    """What a builder has assumed of one layer, for the probe to compare with the model's own code."""

    index: int
    layer_type: str
    attention: Any = None  # the module; None in a recurrent layer
    rope: Rope | None = None
    activations: list[tuple[Any, str]] = field(default_factory=list)  # each module with its operator


class Builder(ABC):
    """Each method takes a module of the model, and adds to the graph what that module's `forward` does."""

    layers_name = "layers"  # the tower's attributes
    norm_name = "norm"

    def __init__(self, traits: ModelTraits, graph: Graph, cache_dtype: torch.dtype) -> None:
        self.traits = traits
        self.config = traits.config
        self.tower = traits.tower
        self.graph = graph
        self.cache_dtype = cache_dtype
        self.facts: list[LayerFacts] = []  # the last is that of the layer being built
        self._positional: dict[Hashable, PositionalInput] = {}

    @abstractmethod
    def layer(self, layer: Any) -> None: ...

    def add_layers(self, layers: Sequence[Any]) -> None:
        # Without `layer_types`, the one key of `mask_windows` is every layer's type.
        layer_types = getattr(self.config, "layer_types", None) or list(self.traits.mask_windows) * len(layers)
        for index, (layer, layer_type) in enumerate(zip(layers, layer_types, strict=False)):
            self.graph.steps.append(Tap(index))
            self.facts.append(LayerFacts(index, layer_type))
            self.layer(layer)

    @property
    def rotary(self) -> Any:
        return self.tower.rotary_emb

    # Before the first layer and after the last.

    def embed(self, ids: Tensor) -> Tensor:
        """Return [tokens, width]. Any further columns become the graph's input `EXTRAS`."""
        return self.tower.get_input_embeddings()(ids)

    def given_embeddings(self, inputs: dict[str, Any]) -> Tensor:
        """Return the same [rows, tokens, ...] from the tower's `inputs`, and remove from them what was used."""
        return inputs.pop("inputs_embeds")

    def prologue(self) -> None:  # noqa: B027
        """Add the steps between the embeddings and the first layer."""

    def finish_logits(self, logits: Tensor) -> None:  # noqa: B027
        """Change the output layer's result in place."""

    # Shared steps.

    def linear(self, x: Operand, module: Any) -> Operand:
        return self.graph.linear(x, weights.linear(module))

    def norm(self, x: Operand, module: Any, in_place: bool = False) -> Operand:
        return self.graph.norm(x, self.norm_weights(module), in_place)

    def norm_weights(self, norm: Any) -> Norm:
        bias = floats(norm.bias) if type(norm) is nn.LayerNorm else None
        return Norm(floats(norm.weight), epsilon(norm), bias)

    def activate(self, activation: Any, x: Operand, up: Operand | None = None) -> Operand:
        return self.graph.activate(self.operator(activation), x, up)

    def operator(self, activation: Any) -> str:
        """Return the name of the graph's operator for an activation module."""
        name = type(activation).__name__
        require(name in ACTIVATIONS, f"an activation that it knows, not {name}")
        self.facts[-1].activations.append((activation, ACTIVATIONS[name]))
        return ACTIVATIONS[name]

    def by_position(self, name: Hashable, width: int, function: PositionalInput) -> Operand:
        """Return an input of the graph [tokens, width], which `function` computes from the position ids of a pass."""
        self._positional.setdefault(name, function)
        return self.graph.input(name, width)

    def positional_inputs(self, position_ids: Tensor) -> dict[Hashable, Tensor]:
        return {name: function(self, position_ids) for name, function in self._positional.items()}

    def rotate(self, rope: Rope, *heads: Operand) -> None:
        self.facts[-1].rope = rope
        half = len(getattr(self.rotary, "_".join([*rope, "inv_freq"])))
        rotation = self.by_position(rope, 2 * half, partial(Builder._rotation, rope=rope, half=half))
        for x in heads:
            self.graph.rotate(x, rotation)

    def rotary_embedding(self, position_ids: Tensor, rope: Rope) -> Sequence[Tensor]:
        """Return the model's own cosines and sines, in float32."""
        return self.rotary(FLOAT32, position_ids[None], *rope)

    def attend(self, attention: Any, heads: Sequence[Any], softmax: Softmax, cache: int | None = None) -> Operand:
        """`heads` are the queries, keys and values. With `cache`, it reads that layer's, and they are None."""
        facts = self.facts[-1]
        facts.attention = attention
        require(attention.layer_idx == facts.index, "layers numbered in order")
        queries, keys, values = heads
        window = self.traits.mask_windows[facts.layer_type]
        return self.graph.attend(
            Attention(queries, keys, values, softmax, window, facts.index if cache is None else cache)
        )

    def experts(self, experts: Any, x: Operand, routing: Routing) -> Operand:
        graph = self.graph
        require(experts.num_experts == routing.num_experts, "a router's output for each expert")
        gate_up = graph.expert_linear(
            graph.dispatch(x, routing), weights.expert_linear(experts, "gate_up_proj"), routing
        )
        gated = self.expert_gate(experts, gate_up)
        return graph.combine(graph.expert_linear(gated, weights.expert_linear(experts, "down_proj"), routing), routing)

    def expert_gate(self, experts: Any, gate_up: Operand) -> Operand:
        return self.graph.activate_halves(self.operator(experts.act_fn), gate_up)

    def _rotation(self, position_ids: Tensor, rope: Rope, half: int) -> Tensor:
        return torch.cat([table[0, :, :half] for table in self.rotary_embedding(position_ids, rope)], dim=1)


def epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def soft_cap(logits: Tensor, cap: float | None) -> None:
    if cap:
        logits.div_(cap).tanh_().mul_(cap)
