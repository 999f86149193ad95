"""What a forward pass costs, from a model's size and the device's features. Nothing here reads the clock."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from spec_plugins import traits
from spec_plugins.config import Kernels
from spec_plugins.kernels import routing

# Python and kernel launches for one layer, as the bytes that the device could have read in that time.
_CPU_LAYER_BYTES = 12e6
_ACCELERATOR_LAYER_BYTES = 500e6
_OFFLOAD_FACTOR = 4  # fetching an offloaded weight and reading it, against reading it


@dataclass(frozen=True)
class PassCost:
    """A pass costs about the same up to `flat_rows` rows, and grows in proportion from there."""

    flat_rows: float

    def __call__(self, rows: int) -> float:
        """In single-token passes."""
        return max(1.0, rows / self.flat_rows) + 0.03 * (rows - 1)


def pass_cost(model: Any, kernels: Kernels) -> PassCost:
    if traits.input_device(model).type != "cpu":
        return PassCost(64)
    held, offloaded = _weight_bytes(model)
    if held + offloaded < _overhead_bytes(model):
        return PassCost(32)
    fetching = (held + _OFFLOAD_FACTOR * offloaded) / (held + offloaded)  # it takes no longer for more rows
    return PassCost(routing.flat_rows(model, kernels) * fetching)


def step_cost(model: Any) -> float:
    """The cost of one single-token pass, in bytes read."""
    held, offloaded = _weight_bytes(model)
    return held + _OFFLOAD_FACTOR * offloaded + _overhead_bytes(model)


def _weight_bytes(model: Any) -> tuple[int, int]:
    """In memory, and offloaded: every weight of a step but the input embedding, of which it reads one row."""
    embedding = model.get_input_embeddings()
    modules = (module for module in traits.stepped_modules(model) if module is not embedding)
    tensors = chain.from_iterable(chain(m.parameters(recurse=False), m.buffers(recurse=False)) for m in modules)
    sizes = [0, 0]
    for tensor in tensors:
        sizes[tensor.is_meta] += tensor.numel() * tensor.element_size()
    return sizes[0], sizes[1]


def _overhead_bytes(model: Any) -> float:
    layers = getattr(traits.text_config(model), "num_hidden_layers", 1)
    return layers * (_CPU_LAYER_BYTES if traits.input_device(model).type == "cpu" else _ACCELERATOR_LAYER_BYTES)
