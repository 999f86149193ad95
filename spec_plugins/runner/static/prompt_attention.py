"""Pad a prefill's attention to a bucketed length. The rest of the pass runs as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.runner.static.buckets import prompt_length_for
from spec_plugins.utils.function_mode import FunctionMode


class BucketedAttention(FunctionMode):
    """Inside this mode, prompts of similar lengths give attention the same shapes and strides."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) in (3, 4) and args[0].shape[-2] <= args[1].shape[-2]:
            return _attend(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    query_len = query.shape[-2]
    key_len = key.shape[-2]
    queries = prompt_length_for(query_len)
    keys = prompt_length_for(key_len)
    mask = attn_mask
    if mask is None and not options.get("is_causal"):  # a causal query never reaches the padding
        mask = query.new_ones((1, 1), dtype=torch.bool)
    if mask is not None:
        shown, hidden = (True, False) if mask.dtype == torch.bool else (0.0, -torch.inf)
        padded = mask.new_full((*mask.shape[:-2], queries, keys), hidden)
        padded[..., :query_len, :key_len] = mask
        padded[..., query_len:, 0].fill_(shown)  # a query that sees nothing may give NaN
        mask = padded
    tensors = _padded(query, queries), _padded(key, keys), _padded(value, keys)
    return F.scaled_dot_product_attention(*tensors, attn_mask=mask, **options)[..., :query_len, :]


def _padded(tensor: Tensor, length: int) -> Tensor:
    """Return a contiguous copy of `tensor` [..., positions, head_size], with zeros up to `length` positions."""
    padded = tensor.new_zeros((*tensor.shape[:-2], length, tensor.shape[-1]))
    padded[..., : tensor.shape[-2], :] = tensor
    return padded
