"""A layer's experts with 8-bit or 4-bit weights. Stored pickles name this class."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.hf import compat
from spec_plugins.utils.read_only import ReadOnlyWeight

PROJECTIONS = ("gate_up_proj", "down_proj")


class QuantizedExperts(nn.Module):
    """Takes the place of one of transformers' fused experts modules, and saves and loads its weights as floats."""

    stacks: nn.ModuleDict  # by projection: one quantized layer [experts * outputs, inputs]
    num_experts: int
    has_bias: bool
    is_transposed: bool  # whether a checkpoint has [experts, inputs, outputs]

    def __init__(self, original: Any, gate_up_proj: nn.Module, down_proj: nn.Module) -> None:
        super().__init__()
        settings = {
            name: value for name, value in vars(original).items() if isinstance(value, int | float | str | None)
        }
        vars(self).update(settings, num_experts=len(original.down_proj))  # the original's gate reads some of them
        self.original_class = type(original)
        self.stacks = nn.ModuleDict(dict(zip(PROJECTIONS, (gate_up_proj, down_proj), strict=True)))
        for name in PROJECTIONS if original.has_bias else ():
            self.register_parameter(f"{name}_bias", getattr(original, f"{name}_bias"))
        self._modules.update(original._modules)  # the activation

    # For code that looks the original's parameters up, as `save_pretrained` may. They refuse a write.

    @property
    def gate_up_proj(self) -> Tensor:
        return self._parameter("gate_up_proj")

    @property
    def down_proj(self) -> Tensor:
        return self._parameter("down_proj")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            gate_up = self._linear("gate_up_proj", expert, hidden_states[tokens])
            update = self._linear("down_proj", expert, compat.gated(self.original_class, self, gate_up))
            output.index_add_(0, tokens, update.float() * top_k_weights[tokens, ranks, None])
        return output.to(hidden_states.dtype)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        for name in PROJECTIONS:
            state[prefix + name] = self._unstacked(state.pop(f"{prefix}stacks.{name}.weight"))
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in PROJECTIONS:
            if (weights := state_dict.pop(prefix + name, None)) is not None:
                state_dict[f"{prefix}stacks.{name}.weight"] = stacked(weights, self.is_transposed)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _unstacked(self, matrix: Tensor) -> Tensor:
        weights = matrix.unflatten(0, (self.num_experts, -1))
        return weights.mT.contiguous() if self.is_transposed else weights

    def _parameter(self, name: str) -> Tensor:
        layer: Any = self.stacks[name]
        weights = self._unstacked(layer.dequantized()).as_subclass(ReadOnlyWeight)
        weights._is_param = True  # noqa: SLF001
        return weights

    def _linear(self, name: str, expert: int, x: Tensor) -> Tensor:
        layer: Any = copy.copy(self.stacks[name])
        layer.out_features //= self.num_experts
        rows = layer.rows_of(expert * layer.out_features, (expert + 1) * layer.out_features)
        bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
        layer._buffers = layer._buffers | rows | {"bias": bias}
        return layer(x)


def stacked(weights: Tensor, is_transposed: bool) -> Tensor:
    """Return the experts' `weights` as one matrix [experts * outputs, inputs]."""
    return (weights.mT if is_transposed else weights).flatten(0, 1)
