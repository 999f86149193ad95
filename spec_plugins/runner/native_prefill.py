"""Put the native program in the place of the model's `forward`, for transformers' own pass over the prompt."""

import copy
from collections import OrderedDict
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from spec_plugins.hf import caches, compat
from spec_plugins.hf.traits import ModelTraits
from spec_plugins.kernels.blocks import Block
from spec_plugins.kernels.decoder import Decoder
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.runner.native import layer_caches


def with_native_forward(traits: ModelTraits, decoder: Decoder, mask: Tensor | None, skip_padding: bool) -> Any:
    """Return a shallow copy of the model. `mask` is the call's attention mask [batch, positions].

    With `skip_padding`, the cache and the hidden states have zeros at a row's left padding.
    """

    @wraps(traits.model.forward)  # transformers reads its signature
    def forward(**inputs: Any) -> Any:
        embeddings, hf_cache = inputs.get("inputs_embeds"), inputs.get(compat.CACHE_KEY)
        embeddings = decoder.embed(inputs["input_ids"]) if embeddings is None else embeddings
        hf_cache = caches.default(traits.model) if hf_cache is None else hf_cache
        (rows, count), held = embeddings.shape[:2], int(hf_cache.get_seq_length())
        blocks = [_block(row, held, held + count, mask, skip_padding) for row in range(rows)]
        indices, given = torch.arange(held, held + count, device="cpu"), inputs.get("position_ids")
        is_read = indices >= indices.new_tensor([block.start for block in blocks])[:, None]
        position_ids = indices if given is None else given
        lasts = [end - 1 for end in accumulate(block.stop - block.start for block in blocks)]
        taps = range(len(decoder.kv_shapes) + 1) if inputs.get("output_hidden_states") else ()

        cache = RaggedKVCache.from_hf_cache(hf_cache, range(rows), held, traits.cache_windows)
        try:
            buffers = layer_caches(cache, decoder, count)
            for block in blocks:
                for keys, values, start in buffers if block.start > held else ():
                    for each in (keys, values):
                        each[block.row, :, held - start : block.start - start] = 0
            positions = position_ids.expand(rows, count)[is_read]
            logits, states = decoder(embeddings[is_read], positions, blocks, buffers, lasts, taps)
            cache.advance([count] * rows)
        finally:
            buffers = []
            decoder.release()
            cache.write_back(cache.max_length)
        padded = tuple(torch.zeros_like(embeddings).index_put_((is_read,), each) for each in states)
        fields = {"logits": logits[:, None], compat.CACHE_KEY: hf_cache, "hidden_states": padded or None}
        return CausalLMOutputWithPast(**fields)

    model = copy.copy(traits.model)
    vars(model).update(forward=forward, _compiled_call_impl=None, _forward_hooks=OrderedDict())
    return model


def cache_mismatch(decoder: Decoder, hf_cache: Any, rows: int) -> str | None:
    """Return a reason unless `hf_cache` is empty, or has what the model would have put in it."""
    layers = list(filter(compat.holds_keys, getattr(hf_cache, "layers", ())))
    found = [(len(each), *each.shape[1::2], each.dtype) for layer in layers for each in (layer.keys, layer.values)]
    wanted = [(rows, *shape) for shape in decoder.kv_shapes for _ in range(2)]
    if not layers or (found == wanted and caches.holds_exactly(hf_cache, int(hf_cache.get_seq_length()))):
        return None
    return "the given cache has other layers, rows or dtypes than the model's own"


def _block(row: int, start: int, stop: int, mask: Tensor | None, skip_padding: bool) -> Block:
    if mask is None or (attended := (mask[row] != 0).numpy()).all():
        return Block(row, start, stop)
    padding = int(attended.argmax()) if skip_padding else 0
    return Block(row, min(max(start, padding), stop - 1), stop, attended)
