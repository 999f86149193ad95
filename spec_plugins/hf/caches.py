"""Inspect and rearrange transformers' own cache objects."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache

from spec_plugins.hf import compat

# Layer classes by name, since not every version has every class.
_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"}
_COMPRESSED = {"DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer"}
_RECURRENT = {
    *_COMPRESSED,
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def default(model: Any) -> Any:
    """Return the empty self-attention cache that `generate` would make."""
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def with_empty_cross_attention(cache: Any, has_encoder: bool) -> Any:
    """Return the self-attention `cache` in the form that a model takes."""
    return EncoderDecoderCache(cache, DynamicCache()) if has_encoder else cache


def self_attention(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def replace_self_attention(cache: Any, replacement: Any) -> Any:
    if not isinstance(cache, EncoderDecoderCache):
        return replacement
    pair = copy.copy(cache)
    pair.self_attention_cache = replacement
    return pair


def map_cross_attention(cache: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a shallow copy of `cache` with `function` applied to the encoder's keys and values."""
    if not isinstance(cache, EncoderDecoderCache):
        return cache
    pair = copy.copy(cache)
    cross = copy.copy(cache.cross_attention_cache)
    pair.cross_attention_cache = cross
    cross.layers = list(map(copy.copy, cross.layers))
    for layer in filter(compat.holds_keys, cross.layers):
        layer.keys = function(layer.keys)
        layer.values = function(layer.values)
    return pair


def shallow_copy(cache: Any) -> Any:
    """Return a self-attention cache with layer objects of its own, which share the original's tensors."""
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


def contents(layer: Any, length: int) -> tuple[Tensor, Tensor, int]:
    """Return the keys and values of a layer that has read `length` tokens, and the first position that it holds."""
    keys = layer.keys[..., :length, :]
    values = layer.values[..., :length, :]
    return keys, values, length - keys.shape[-2]


def num_held(cache: Any, index: int) -> int:
    """Return how many tokens a layer has read."""
    return int(cache.layers[index].get_seq_length()) if index < len(cache.layers) else 0


def extend(cache: Any, index: int, start: int, keys: Tensor, values: Tensor) -> None:
    """Append the positions from `start` on to a layer. Its sliding window has passed any that it lacks before them."""
    cache.layers += [DynamicLayer() for _ in range(index + 1 - len(cache.layers))]
    num_skipped = start - num_held(cache, index)
    cache.layers[index].update(keys, values)
    compat.count_dropped_positions(cache.layers[index], num_skipped)


def is_recurrent_layer(layer: Any) -> bool:
    """Return whether a layer has recurrent or convolution states, and no keys."""
    return type(layer).__name__ == "LinearAttentionLayer"


def is_hybrid(cache: Any) -> bool:
    """Return whether the layers are attention layers and recurrent ones, with no layer that is both."""
    types = _layer_types(self_attention(cache))
    return types - _ATTENTION == {"LinearAttentionLayer"} and bool(types & _ATTENTION - {"DummyLayer"})


def is_recurrent(cache: Any) -> bool:
    """Return whether a layer folds several tokens into one state: a recurrence, a convolution, or compressed keys."""
    return bool(_layer_types(self_attention(cache)) & _RECURRENT)


def is_compressed(cache: Any) -> bool:
    return bool(_layer_types(self_attention(cache)) & _COMPRESSED)


def holds_exactly(cache: Any, length: int) -> bool:
    """Return whether each attention layer holds one position for each of `length` tokens."""
    if (cache := self_attention(cache)) is None:
        return False
    lengths = {int(layer.get_seq_length()) for layer in cache.layers if compat.holds_keys(layer)}
    return lengths == {length} or (not lengths and is_recurrent(cache))


def windows(cache: Any) -> dict[int, int | None]:
    """Return each layer's sliding window. A static layer that is shorter than its window reports its own length."""
    layers = enumerate(self_attention(cache).layers)
    return {index: layer.get_max_length() if compat.is_sliding(layer) else None for index, layer in layers}


def shortest_window(cache: Any) -> int | None:
    return min(filter(None, windows(cache).values()), default=None)


def unsupported_reason(model: Any, cache: Any, static: bool) -> str | None:
    """Return why `cache` cannot be rolled back. `static` says that `generate` will make a static one like it."""
    name = type(model).__name__
    cache = self_attention(cache)
    static = static or type(cache) is StaticCache
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return f"a cache of type {type(cache).__name__}, or an offloaded one"
    if others := _layer_types(cache) - _ATTENTION - _RECURRENT:
        return f"{name}, which has cache layers of type {min(others)}"
    if static and is_recurrent(cache):
        return f"a static cache on {name}, which has recurrent, convolution or compressed layers"
    if static and "local" in getattr(model.config, "attention_layers", ()):
        return f"a static cache on {name}, whose local window then depends on the cache's size"
    return None


def overflow_reason(given: Any, default: Any, length: int) -> str | None:
    """Return why the `given` cache cannot serve `length` positions: it drops some that the `default` one retains."""
    needed = {index: min(length, size or length) for index, size in windows(default).items()}
    held = [size for index, size in windows(given).items() if size and size < needed.get(index, length)]
    kind = "static" if type(self_attention(given)) is StaticCache else "sliding"
    return f"a {kind} cache of {min(held)} positions in a call that may need more" if held else None


def _layer_types(cache: Any) -> set[str]:
    return {type(layer).__name__ for layer in cache.layers}
