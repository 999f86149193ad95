"""Give each position of an LLM.int8 model's pass the very numbers that a single step would give it.

Rounding activations to 8 bits turns a last-place difference into a large one, so it is not enough to separate the
outliers. Attention and float layers, whose sums are ordered by the shape of a pass, run a position at a time.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.quantization.outliers import SeparateOutliers

Keys = slice | Tensor  # the positions of the keys that one query sees


def as_steps(positions: int, llm_int8: bool) -> AbstractContextManager[Any]:
    """A context for one pass. A lone position is a single step already, and intercepting its operators takes time."""
    return _Stepwise() if llm_int8 and positions > 1 else nullcontext()


class _Stepwise(SeparateOutliers):
    def __init__(self) -> None:
        super().__init__()
        self._visible: dict[Tensor, list[list[Keys]]] = {}  # by mask, which the layers share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[0].numel() > args[0].shape[-1]:
            x, *rest = args
            rows = [func(row, *rest) for row in x.reshape(-1, *[1] * (x.dim() - 1), x.shape[-1])]
            return torch.cat(rows).view(*x.shape[:-1], -1)
        if func is F.scaled_dot_product_attention and len(args) == 3:
            return self._attend(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **rest: Any) -> Tensor:
        batch, _, width, _ = query.shape
        if rest.get("is_causal"):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **rest)
        mask = None if attn_mask is None else attn_mask.expand(batch, -1, width, -1)
        if attn_mask not in self._visible and mask is not None:
            seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
            self._visible[attn_mask] = [list(map(_keys, row)) for row in seen.any(1).cpu()]

        def step(row: int, place: int) -> Tensor:
            keys = slice(None) if mask is None else self._visible[attn_mask][row][place]
            bias = None if mask is None or mask.dtype == torch.bool else mask[row, None, :, place, None][..., keys]
            if bias is not None:
                bias = bias.clone()  # CUDA's efficient attention refuses a misaligned slice
            qkv = query[row, None, :, place, None], key[row, None][:, :, keys], value[row, None][:, :, keys]
            return F.scaled_dot_product_attention(*qkv, bias, **rest)

        return torch.cat([torch.cat([step(row, place) for place in range(width)], dim=2) for row in range(batch)])


def _keys(mask: Tensor) -> Keys:
    """Return the visible keys, as a slice if possible, which copies nothing. Padding that sees none gets the first."""
    seen = mask.nonzero()[:, 0]
    if not len(seen):
        return slice(1)
    first = int(seen[0])
    last = int(seen[-1])
    return slice(first, last + 1) if last - first + 1 == len(seen) else seen
