"""Checked calls of the attention kernel, for the native runner and in place of PyTorch's own attention."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import Operand, Strided, float_field, require
from spec_plugins.kernels.program import Call, Count, Program

MASK_SLACK = 16  # columns that a mask has past the last key, since the kernel loads whole vectors
_QUERIES = 16  # that share a tile of keys
_MAX_MASK_BYTES = 1 << 24  # an eager pass takes so many queries at a time that their mask fits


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


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Return what PyTorch's function of this name does, with grouped heads, or raise a `LayoutError`."""
    require(query.dim() == key.dim() == 4 and query.numel() and key.numel(), "four dimensions")
    (rows, heads, query_len, size), length = query.shape, key.shape[2]
    require(heads % key.shape[1] == 0 and not (is_causal and mask is not None), "groups of heads, and one mask")
    cache, results = (Strided(key), Strided(value)), []
    mask_heads = mask.shape[-3] if mask is not None and mask.dim() >= 3 else 1
    mask = None if mask is None else mask.expand(rows, mask_heads, query_len, length).transpose(1, 2)
    step = max(1, _MAX_MASK_BYTES // (4 * rows * mask_heads * length))
    for start in range(0, query_len, step):
        x = query[:, :, start : start + step].transpose(1, 2)
        x = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        padded = np.zeros((rows, x.shape[1], mask_heads, length + MASK_SLACK), dtype=np.float32)
        if is_causal:
            np.copyto(padded[..., :length], -np.inf, where=~np.tri(x.shape[1], length, start, dtype=bool)[:, None])
        elif mask is not None and mask.dtype is torch.bool:
            np.copyto(padded[..., :length], -np.inf, where=~mask[:, start : start + step].numpy())
        elif mask is not None:
            padded[..., :length] = mask[:, start : start + step].float().numpy(force=True)
        added = torch.from_numpy(padded.reshape(-1, *padded.shape[2:])).expand(-1, heads, -1)
        spans = Spans(len(added), rows, heads // key.shape[1])
        spans.assign((row, x.shape[1]) for row in range(rows))
        scales = size**-0.5 if scale is None else scale, 0.0
        call = attend(Operand(x.flatten(0, 1)), cache, Strided(added), spans, Count(length), *scales)
        Program([call], spans.scratch_bytes(length, size)).run()
        results.append(x)
    return (results[0] if len(results) == 1 else torch.cat(results, dim=1)).to(query.dtype).transpose(1, 2)
