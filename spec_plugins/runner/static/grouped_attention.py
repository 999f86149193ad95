"""Let a group of query heads read its key head in place. Given a mask, transformers would copy it for each of them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spec_plugins.hf import compat
from spec_plugins.utils.function_mode import FunctionMode


class GroupedAttention(FunctionMode):
    """This mode costs the host some time at every operator, so it is only for a pass that is being captured."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.reshape and compat.is_repeating_kv():
            return args[0][:, :, 0]
        if func is F.scaled_dot_product_attention and compat.has_grouped_keys(args):
            func = _attend
        return func(*args, **(kwargs or {}))


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """A group's heads count as further queries. With `enable_gqa` and a mask, CUDA may take its slowest kernel."""
    if attn_mask is None or attn_mask.dim() != 4:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, enable_gqa=True, **options)
    _, heads, query_len, _ = query.shape
    group = heads // key.shape[1]
    mask = attn_mask.expand(-1, -1, query_len, -1)
    mask = mask.repeat(1, 1, group, 1) if mask.shape[1] == 1 else _by_key_head(mask, group)
    outputs = F.scaled_dot_product_attention(_by_key_head(query, group), key, value, mask, **options)
    return outputs.unflatten(2, (group, query_len)).flatten(1, 2)


def _by_key_head(tensor: Tensor, group: int) -> Tensor:
    """Return `tensor` [rows, heads, queries, n] as [rows, key heads, group * queries, n]."""
    return tensor.unflatten(1, (-1, group)).flatten(2, 3).contiguous()
