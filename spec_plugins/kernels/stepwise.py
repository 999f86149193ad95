"""Give each position of an LLM.int8 model's pass the very numbers that a single step would give it.

Rounding activations to 8 bits turns a last-place difference into a large one, so it is not enough to separate the
outliers. Attention and float layers, whose sums are ordered by the shape of a pass, run a position at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.kernels.outliers import SeparateOutliers

Keys = slice | Tensor  # those that one query sees


class Stepwise(SeparateOutliers):
    """For one pass."""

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

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **rest: Any
    ) -> Tensor:
        if attn_mask is None or attn_mask.dtype != torch.bool or attn_mask.dim() != 4 or attn_mask.shape[1] != 1:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **rest)
        batch, _, width, _ = query.shape
        if attn_mask not in self._visible:
            self._visible[attn_mask] = [list(map(_keys, row)) for row in attn_mask[:, 0].expand(batch, width, -1).cpu()]
        rows = []
        for q, k, v, visible in zip(
            query.split(1), key.split(1), value.split(1), self._visible[attn_mask], strict=True
        ):
            steps = zip(q.split(1, dim=2), visible, strict=True)
            outputs = [F.scaled_dot_product_attention(x, k[:, :, keys], v[:, :, keys], **rest) for x, keys in steps]
            rows.append(torch.cat(outputs, dim=2))
        return torch.cat(rows)


def _keys(mask: Tensor) -> Keys:
    """A slice where that will do, since it copies nothing. Padding that sees no key gets the first."""
    seen = mask.nonzero()[:, 0]
    if not len(seen):
        return slice(1)
    first, last = int(seen[0]), int(seen[-1])
    return slice(first, last + 1) if last - first + 1 == len(seen) else seen
