"""Checked calls of the attention kernel, for the native runner and in place of PyTorch's own attention."""

import math
from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import Operand, Strided, float_field, require
from spec_plugins.kernels.program import Call, Count, Replay

MASK_SLACK = 16  # columns that a mask has past the last key, since the kernel loads whole vectors
_QUERIES = 16  # that share a tile of keys
_MAX_MASK_BYTES = 1 << 24  # an eager pass takes so many queries at a time that their mask fits
_RECENT_SHAPES = 3  # for full layers, sliding ones, and attention to an encoder


def lanes_for(*widths: int) -> int:
    """Return the most lanes that divide all `widths`."""
    cpu = native.cpu()
    assert cpu is not None
    require((lanes := math.gcd(cpu.lanes, *widths)) >= 4, "heads whose size is a multiple of 4")
    return lanes


class Spans:
    """Runs of a pass's tokens, each in one row of the batch. The kernel indexes with them, so only `assign` writes."""

    def __init__(self, tokens: int, rows: int, group: int) -> None:
        """`group` query heads share a key head."""
        self.tokens, self.rows, self.group, self.max_len = tokens, rows, group, max(1, _QUERIES // group)
        self._table = np.zeros((tokens, 3), dtype=np.int64)
        self.operand, self.count = Operand(torch.from_numpy(self._table)), Count(tokens)

    def assign(self, runs: Iterable[tuple[int, int]]) -> None:
        """Each run is a row and its number of tokens, in the order of the pass."""
        spans, first = [], 0
        for row, count in runs:
            require(0 <= row < self.rows and 0 < count <= self.tokens - first, "tokens and rows that exist")
            spans += [(first + at, min(self.max_len, count - at), row) for at in range(0, count, self.max_len)]
            first += count
        self.count.set(len(spans))
        self._table[: len(spans)] = spans

    def scratch_bytes(self, length: int, size: int) -> int:
        return 4 * (MASK_SLACK * (size + 1) + self.max_len * self.group * (3 * MASK_SLACK + size + length))


def attend(x: Operand, cache: tuple[Strided, ...], mask: Strided, spans: Spans, length: Count, *scales: float) -> Call:
    """Replace each query in `x` [tokens, heads, size] by its result. `scales` are the scores' factor and soft cap.

    `cache` is the keys and the values, [rows, key heads, positions, size]. `mask` is [tokens, heads, positions].
    """
    (tokens, heads, size), (keys, values) = x.sizes(3), cache
    require(len(keys.shape) == 4 and keys.dtype in FLOAT_FORMATS, "float keys of four dimensions")
    key_heads, positions = keys.shape[1:3]
    for each in cache:
        each.expect(keys.dtype, spans.rows, key_heads, positions, size)
    mask.expect(torch.float32, tokens, heads, mask.shape[-1])
    require(length.limit <= min(positions, mask.shape[-1] - MASK_SLACK), "keys and a mask for each position")
    require((spans.tokens, spans.group * key_heads) == (tokens, heads), "whole groups of query heads")
    operator = native.compiled("attention", FLOAT_FORMATS[keys.dtype], size, lanes_for(size))["attend"]
    sizes = spans.operand, spans.count, heads, key_heads
    stored: Call = keys, *keys.strides, values, *values.strides, length, mask, *mask.strides
    return operator, x, *sizes, *stored, *map(float_field, scales)


class EagerAttention:
    """Stands in for PyTorch's attention during one pass, whose layers have a few shapes between them."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, _Prepared] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
    ) -> Tensor:
        """Return what `scaled_dot_product_attention` does, with grouped heads, or raise a `LayoutError`."""
        shapes = query.shape, key.shape, key.stride(), value.stride(), None if mask is None else mask.shape
        if prepared := self._recent.get(subject := (shapes, is_causal, scale)):
            return prepared(query, key, value, mask)
        require(query.dim() == key.dim() == 4 and query.numel() and key.numel(), "four dimensions")
        require(query.shape[1] % key.shape[1] == 0 and not (is_causal and mask is not None), "whole groups, one mask")
        rows, _, query_len, _ = query.shape
        mask_heads = mask.shape[-3] if mask is not None and mask.dim() >= 3 else 1
        step = max(1, _MAX_MASK_BYTES // (4 * rows * mask_heads * key.shape[2]))
        if step >= query_len:
            if len(self._recent) == _RECENT_SHAPES:
                self._recent.clear()
            self._recent[subject] = prepared = _Prepared(query, key, value, mask_heads, 0 if is_causal else None, scale)
            return prepared(query, key, value, mask)
        results = []
        for start in range(0, query_len, step):
            queries = query[:, :, start : start + step]
            part = None if mask is None else mask.expand(rows, mask_heads, query_len, -1)[:, :, start : start + step]
            prepared = _Prepared(queries, key, value, mask_heads, start if is_causal else None, scale)
            results.append(prepared(queries, key, value, part).transpose(1, 2))
        return torch.cat(results, dim=1).transpose(1, 2)


class _Prepared:
    """The kernel's call for tensors of one layout, with buffers for the queries and the additive mask."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, mask_heads: int, causal_from: int | None, scale: float | None
    ) -> None:
        """With `causal_from`, the first query sees the keys up to that one."""
        rows, heads, count, size = query.shape
        length = key.shape[2]
        queries = query.new_empty((rows, count, heads, size), dtype=torch.float32)
        added = np.zeros((rows, count, mask_heads, length + MASK_SLACK), dtype=np.float32)
        if causal_from is not None:
            np.copyto(added[..., :length], -np.inf, where=~np.tri(count, length, causal_from, dtype=bool)[:, None])
        self._queries = queries.transpose(1, 2)
        self._mask = torch.from_numpy(added[..., :length].transpose(0, 2, 1, 3))
        self._cache = Strided(key), Strided(value)
        spans = Spans(rows * count, rows, heads // key.shape[1])
        spans.assign((row, count) for row in range(rows))
        mask = Strided(torch.from_numpy(added.reshape(rows * count, mask_heads, -1)).expand(-1, heads, -1))
        scales = size**-0.5 if scale is None else scale, 0.0
        call = attend(
            Operand(queries).view(rows * count, heads, size), self._cache, mask, spans, Count(length), *scales
        )
        self._replay = Replay([call], spans.scratch_bytes(length, size))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        self._replay.rebind(self._cache[0], key)
        self._replay.rebind(self._cache[1], value)
        self._queries.copy_(query)
        if mask is not None:
            self._mask.copy_(torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask)
        self._replay()
        return self._queries.to(query.dtype, copy=True)
