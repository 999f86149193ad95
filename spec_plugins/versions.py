"""Values that change when a model does, for what is built from it and kept between calls."""

from itertools import chain
from typing import Any

from torch import Tensor


def layout(model: Any) -> list[Any]:
    """Where the model's tensors lie and which code runs on them. It stays the same when a weight is overwritten."""
    places = [(t.data_ptr(), t.dtype) for t in chain(model.parameters(), model.buffers())]
    return [*places, *((type(module), module.training, _adapters(module)) for module in model.modules())]


def contents(model: Any) -> list[Any]:
    """What the model computes."""
    return [*map(_weight, model.parameters()), *map(_adapters, model.modules())]


def _weight(weight: Tensor) -> tuple[Any, ...]:
    """A write through `.data` does not count as a new version, so a few of the values are compared too."""
    local = not (weight.is_meta or hasattr(weight, "to_local"))  # reading a shard's values would wait for every rank
    sample = weight.detach().flatten()[:: weight.numel() // 4 + 1].tolist() if local else None
    return weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version, sample


def _adapters(module: Any) -> str | None:
    """What decides the output of one of peft's layers, besides its weights."""
    if not hasattr(module, "disable_adapters") or not hasattr(type(module), "active_adapters"):
        return None
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    return repr([value for name in names if not callable(value := getattr(module, name, None))])
