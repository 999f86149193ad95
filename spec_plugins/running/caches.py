"""Which of transformers' caches can be rolled back, and by which of the two kinds that a runner works on."""

import copy
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache

from spec_plugins import compat, traits
from spec_plugins.running.columns import ColumnCache
from spec_plugins.running.recording import RecordingCache

WorkingCache = ColumnCache | RecordingCache

_ATTENTION = {"DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"}
_RECURRENT = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def obstacle(model: Any, given: Any = None, static: bool = False) -> str | None:
    """Why the cache that `model` would use cannot be rolled back, if it cannot."""
    name = type(model).__name__
    if not traits.keeps_its_state_in_the_cache(model):
        return f"{name}, whose state transformers {compat.VERSION} cannot roll back"
    cache = _default(model) if given is None else own_part(given)
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return f"a cache of type {type(cache).__name__}, or an offloaded one"
    if others := _kinds(cache) - _ATTENTION - _RECURRENT:
        return f"{name}, which has cache layers of type {min(others)}"
    if _kinds(cache) & _RECURRENT and (static or type(cache) is StaticCache):
        return f"a static cache on {name}, which has recurrent or convolution layers"
    if "local" in getattr(model.config, "attention_layers", ()) and (static or type(cache) is StaticCache):
        return f"a static cache on {name}, whose local window then depends on the cache's size"
    return None


def windows(model: Any, given: Any = None) -> dict[int, int | None]:
    """Return each layer's sliding window in the `given` cache, or in the one that `model` would make.

    A static layer that is shorter than its window has forgotten the window, and reports its own length.
    """
    layers = (_default(model) if given is None else own_part(given)).layers
    return {index: layer.get_max_length() if compat.is_sliding(layer) else None for index, layer in enumerate(layers)}


def shortest_window(model: Any, given: Any = None) -> int | None:
    return min(filter(None, windows(model, given).values()), default=None)


def overflow(model: Any, given: Any, length: int) -> str | None:
    """Why the `given` cache cannot serve `length` positions: it would drop some that a block would still attend to."""
    needed = {index: min(length, size or length) for index, size in windows(model).items()}
    held = [size for index, size in windows(model, given).items() if size and size < needed.get(index, length)]
    kind = "static" if type(own_part(given)) is StaticCache else "sliding"
    return f"a {kind} cache of {min(held)} positions in a call that may need more" if held else None


def is_recurrent(model: Any) -> bool:
    return bool(_kinds(_default(model)) & _RECURRENT)


def empty(model: Any, rows: int) -> tuple[WorkingCache, Any]:
    """A cache for a draft model, and the whole of which it is part."""
    working = RecordingCache(_default(model), [0] * rows) if is_recurrent(model) else ColumnCache.empty(rows)
    if model.config.is_encoder_decoder:
        return working, EncoderDecoderCache(working.cache, DynamicCache())
    return working, working.cache


def borrow(model: Any, whole: Any, rows: int, length: int, returned: bool) -> WorkingCache | None:
    """The target's cache, ready for rounds. None if it does not hold one position for each of `length` tokens."""
    cache = own_part(whole)
    if cache is None or {int(layer.get_seq_length()) for layer in cache.layers if compat.holds_keys(layer)} - {length}:
        return None
    if _kinds(cache) & _RECURRENT:
        return RecordingCache(cache, [length] * rows, guarded=returned)
    if not any(map(compat.holds_keys, cache.layers)):
        return None
    return ColumnCache.borrow(cache, rows, length, windows(model))


def within(whole: Any, working: WorkingCache) -> Any:
    """What the model is given: `whole`, with `working` in the place of the part that grows."""
    if not isinstance(whole, EncoderDecoderCache):
        return working.cache
    pair = copy.copy(whole)
    pair.self_attention_cache = working.cache
    return pair


def with_cross_attention_in(whole: Any, dtype: torch.dtype) -> Any:
    """Return `whole`, with an encoder's keys and values in `dtype`. Those that have it are shared."""
    if not isinstance(whole, EncoderDecoderCache):
        return whole
    pair, cross = copy.copy(whole), copy.copy(whole.cross_attention_cache)
    pair.cross_attention_cache, cross.layers = cross, list(map(copy.copy, cross.layers))
    for layer in filter(compat.holds_keys, cross.layers):
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    return pair


def new(model: Any) -> Any:
    """Return the empty cache that `generate` would make by default."""
    return EncoderDecoderCache(_default(model), DynamicCache()) if model.config.is_encoder_decoder else _default(model)


def own_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def _default(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def _kinds(cache: Any) -> set[str]:
    """By name, since not every version has every class."""
    return {type(layer).__name__ for layer in cache.layers}
