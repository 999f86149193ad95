"""Values that change when a model does, for what is built from it and kept between calls."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def layout(model: Any) -> list[Any]:
    """Where the model's tensors lie and which code runs on them. It stays the same when a weight is overwritten."""
    places = [(_address(t), t.dtype) for t in chain(model.parameters(), model.buffers())]
    return [*places, *((type(module), module.training, _adapters(module)) for module in model.modules())]


def contents(model: Any) -> list[Any]:
    """What the model computes."""
    return [*map(_weight, model.parameters()), *map(_adapters, model.modules())]


def of_layer(layer: nn.Module) -> list[Any]:
    """What one linear layer computes."""
    return list(map(_weight, chain(layer.parameters(), layer.buffers())))


def _weight(weight: Tensor) -> tuple[Any, ...]:
    """A write through `.data` does not count as a new version, so a few of the values are compared too."""
    readable = _is_dense(weight) and not weight.is_meta
    sample = weight.detach().flatten()[:: weight.numel() // 4 + 1].tolist() if readable else None
    return _address(weight), weight.dtype, 0 if weight.is_inference() else weight._version, sample


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if _is_dense(tensor) else id(tensor)


def _is_dense(tensor: Tensor) -> bool:
    """A sparse tensor, a shard or a quantizer's subclass has no memory of its own, and may not take an index."""
    return tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _adapters(module: Any) -> str | None:
    """What decides the output of one of peft's layers, besides its weights."""
    if not hasattr(module, "disable_adapters") or not hasattr(type(module), "active_adapters"):
        return None
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    return repr([value for name in names if not callable(value := getattr(module, name, None))])
