"""Key-value caches that grow in place, roll back, and fork without a copy. Only the runner uses them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from spec_plugins import compat

_HEADROOM = 256


class AppendLayer(DynamicLayer):
    """A `DynamicLayer` that writes into spare room, where the original copies all it holds at every step."""

    keys: Tensor
    values: Tensor
    _rooms: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # a graph cannot hold the comparison of addresses below
            return super().update(keys, values, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[-2]
        if not self._rooms or self._rooms[0].shape[-2] < end or self._rooms[0].data_ptr() != self.keys.data_ptr():
            self._rooms = (_with_room(self.keys, keys, end), _with_room(self.values, values, end))
        key_room, value_room = self._rooms
        key_room[..., start:end, :], value_room[..., start:end, :] = keys, values
        self.keys, self.values = key_room[..., :end, :], value_room[..., :end, :]
        return self.keys, self.values


def _with_room(held: Tensor, new: Tensor, length: int) -> Tensor:
    room = new.new_empty((*new.shape[:-2], length + max(_HEADROOM, length // 16), new.shape[-1]))
    if held.numel():
        room[..., : held.shape[-2], :] = held
    return room


def obstacle(model: Any, cache: Any = None) -> str | None:
    """Why the cache that `model` would use cannot be rolled back, if it cannot."""
    if not compat.has_standard_cache(model):
        return f"{type(model).__name__}, whose state cannot be rolled back"
    if cache is None:
        cache = _default(model)
    if type(cache) is not DynamicCache or cache.offloading:
        return f"a cache of type {type(cache).__name__}, or an offloaded one"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"{type(model).__name__}, which has cache layers of type {type(layer).__name__}"
    return None


def window(model: Any) -> int | None:
    """The shortest sliding window among the layers of the cache that `model` would use."""
    return min((layer.sliding_window for layer in _default(model).layers if layer.is_sliding), default=None)


def _default(model: Any) -> Cache:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def empty() -> Cache:
    """A cache for a draft model. It keeps every position, so it rolls back any distance; masks do the windowing."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = AppendLayer
    return cache


@contextmanager
def borrowed(cache: Cache) -> Iterator[None]:
    """Make the target's cache ready for rounds, and hand it back with the layers that it came with."""
    originals = list(cache.layers)
    try:
        for index, layer in enumerate(originals):
            if layer.is_sliding:
                compat.set_past_recording(layer, True)
            elif layer.get_seq_length():
                cache.layers[index] = grown = AppendLayer()
                grown.update(layer.keys, layer.values)
                layer.keys, layer.values = grown.keys, grown.values  # frees the old tensors, a layer at a time
        yield
    finally:
        for index, layer in enumerate(originals):
            if layer.is_sliding:
                compat.set_past_recording(layer, False)
            layer.keys, layer.values = cache.layers[index].keys, cache.layers[index].values
            cache.layers[index] = layer


def cut(cache: Cache, length: int) -> None:
    """Forget what lies past `length`, and trim sliding windows. An interrupted pass leaves the layers uneven."""
    for layer in cache.layers:
        if held := layer.get_seq_length():
            layer.crop(min(0, length - held))


def fork(cache: Cache) -> Cache:
    """A cache that reads what `cache` holds now, and writes only past it. It is void once `cache` grows."""
    forked = copy.copy(cache)
    forked.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in forked.layers:
        if layer.is_sliding:
            compat.set_past_recording(layer, False)
    return forked
