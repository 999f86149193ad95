"""Values that change when a model does, for what is built from it and kept between calls."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from spec_plugins.utils.transfers import download

_SAMPLES = 256


def layout(model: Any) -> list[Any]:
    """Where the model's tensors lie and which code runs on them. It stays the same when a weight is overwritten."""
    places = [(_address(tensor), tensor.dtype) for tensor in chain(model.parameters(), model.buffers())]
    return [*places, *((type(module), module.training, _adapters(module)) for module in model.modules())]


def contents(model: Any) -> list[Any]:
    """A cheap fingerprint of what the model computes, from its adapters' settings and a sample of each weight."""
    return [*_weights(model.parameters()), *map(_adapters, model.modules())]


def exact(model: Any) -> str:
    """A fingerprint of what the model computes, from the integer sum of each row and each column of its tensors.

    That reads them twice, and notices a changed value and a change of order.
    """
    digest = hashlib.sha256(repr(contents(model)).encode())
    for tensor in chain(model.parameters(), model.buffers()):
        for part in filter(torch.numel, _dense_parts(tensor)):
            data = part.contiguous().view(-1).view(torch.uint8).view(len(part) if part.dim() > 1 else 1, -1)
            words = data.view(torch.int64) if data.shape[1] % 8 == data.storage_offset() % 8 == 0 else data
            digest.update(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().tobytes())
    return digest.hexdigest()


def lasting(model: Any) -> str:
    """A SHA-256 of every byte of the model's tensors, and of its adapters' settings. It holds no address."""
    digest = hashlib.sha256(repr(list(map(_adapters, model.modules()))).encode())
    for tensor in chain(model.parameters(), model.buffers()):
        for part in _dense_parts(tensor):
            digest.update(repr((part.shape, part.dtype)).encode())
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def checksum(tensors: Iterable[Tensor]) -> str:
    """Hash each tensor's sum as integers, which is as quick as reading it, and a few values for their order."""
    digest = hashlib.sha256()
    for tensor in tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        words = data.view(torch.int64) if len(data) % 8 == data.storage_offset() % 8 == 0 else data
        sample = words[:: len(words) // _SAMPLES + 1].tolist()
        digest.update(repr((tensor.shape, tensor.dtype, words.sum().item(), sample)).encode())
    return digest.hexdigest()


def _dense_parts(tensor: Any) -> Iterator[Tensor]:
    """Yield the tensors that hold a shard's or a quantized weight's values. An offloaded weight has none here."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            part = getattr(tensor, name)
            if isinstance(part, Tensor):
                yield from _dense_parts(part)
    elif not tensor.is_meta:
        yield tensor.data.to_dense()


def of_layer(layer: nn.Module) -> list[Any]:
    """A cheap fingerprint of what one linear layer computes."""
    return _weights(chain(layer.parameters(), layer.buffers()))


def _weights(tensors: Iterable[Tensor]) -> list[tuple[Any, ...]]:
    """A write through `.data` does not count as a new version, so a few of the values are compared too."""
    weights = list(tensors)
    readable = {index: weight for index, weight in enumerate(weights) if _is_dense(weight) and not weight.is_meta}
    parts = download(*map(_sample, readable.values()))
    samples = {index: part.tolist() for index, part in zip(readable, parts, strict=True)}
    return [
        (_address(weight), weight.dtype, 0 if weight.is_inference() else weight._version, samples.get(index))
        for index, weight in enumerate(weights)
    ]


def _sample(weight: Tensor) -> Tensor:
    sample = weight.detach().flatten()[:: weight.numel() // 4 + 1]
    return sample if weight.is_contiguous() else sample.clone()  # or it would hold a copy of the whole weight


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
    values = (getattr(module, name, None) for name in names)
    return repr([value for value in values if not callable(value)])
