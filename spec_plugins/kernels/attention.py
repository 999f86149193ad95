"""Checked calls of the attention kernel, for the native runner and in place of PyTorch's own attention."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.kv_views import LayerCache
from spec_plugins.kernels.operands import Operand, Strided, float_field, require
from spec_plugins.kernels.program import Call, Count, Replay
from spec_plugins.kernels.sizes import BLOCK_SIZE, KEY_TILE, LINE

_QUERIES = 48  # that share a tile of keys
_BALANCED = 3  # jobs for each thread, from which splitting them gains nothing
_MAX_PARTS = 64
_MIN_PART_KEYS = 128
_SHARED_JOBS = 4  # of the largest size, whose scores fit the memory that the threads share
_MAX_MASK_BYTES = 1 << 24  # an eager pass takes so many queries at a time that their mask fits
_RECENT_SHAPES = 3  # for full layers, sliding ones, and attention to an encoder


class Softmax(NamedTuple):
    scale: float  # of the scores
    soft_cap: float = 0.0  # 0 for none
    sinks: Operand | None = None  # [heads]: the score of a further key, whose value is zero


def lanes_for(*widths: int) -> int:
    """Return the most lanes that divide all `widths`, for an operator that needs at least 4."""
    lanes = native.lanes(*widths)
    require(lanes >= 4, "heads whose size is a multiple of 4")
    return lanes


class RowKeys(NamedTuple):
    """Which keys the tokens of one row of the batch may see."""

    starts: np.ndarray | int  # for each token
    stops: np.ndarray
    first_masked: int  # from this key on, the mask has a say too


class Spans:
    """Runs of a pass's tokens, each in one row of the batch. The kernel indexes with them, so only `assign` writes."""

    def __init__(self, tokens: int, rows: int, key_heads: int, group: int, max_keys: int) -> None:
        """`group` query heads share a key head."""
        self.tokens = tokens
        self.rows = rows
        self.key_heads = key_heads
        self.group = group
        self.max_keys = max_keys
        self._count = Count(tokens)
        self._parts = Count(_MAX_PARTS)
        self._max_len = min(tokens, max(1, _QUERIES // group))
        self._table = np.zeros((tokens, 4), dtype=np.int64)
        self._bounds = np.zeros((tokens, 2), dtype=np.int64)
        shared = torch.empty(_SHARED_JOBS * self._score_bytes(self._max_len, max_keys), dtype=torch.uint8, device="cpu")
        self._job_bytes = Count(len(shared))
        table, bounds = (Operand(torch.from_numpy(array)) for array in (self._table, self._bounds))
        self.fields: Call = table, self._count, bounds, self._parts, Operand(shared), self._job_bytes

    def assign(self, rows: Sequence[RowKeys]) -> None:
        spans = []
        first = 0
        for row, (starts, stops, first_masked) in enumerate(rows):
            end = first + len(stops)
            require(row < self.rows and first < end <= self.tokens, "tokens and rows that exist")
            self._bounds[first:end, 0] = starts
            self._bounds[first:end, 1] = stops
            tokens = range(first, end, self._max_len)
            spans += [(token, min(self._max_len, end - token), row, first_masked) for token in tokens]
            first = end
        bounds = self._bounds[:first].tolist()
        require(all(0 <= start < stop <= self.max_keys for start, stop in bounds), "keys that exist")
        self._count.set(len(spans))
        self._table[: len(spans)] = spans
        self._split(len(spans) * self.key_heads, max(span[1] for span in spans), max(stop for _, stop in bounds))

    def scratch_bytes(self, size: int) -> int:
        query_bytes = 4 * (size + KEY_TILE) + 3 * LINE
        own_scores = self._score_bytes(self._max_len, self.max_keys)
        return 4 * size * (1 + KEY_TILE) + self._max_len * self.group * query_bytes + own_scores

    def _split(self, num_jobs: int, longest: int, num_keys: int) -> None:
        """Split the jobs into as many parts as give every thread the same number, if their scores fit."""
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(num_jobs, threads), _MAX_PARTS, num_keys // _MIN_PART_KEYS)
        job_bytes = self._score_bytes(longest, num_keys, parts)
        if parts > 1 and num_jobs < _BALANCED * threads and num_jobs * job_bytes <= self._job_bytes.limit:
            self._parts.set(parts)
            self._job_bytes.set(job_bytes)
        else:
            self._parts.set(1)

    def _score_bytes(self, tokens: int, num_keys: int, parts: int = 1) -> int:
        """Return those of one job: each part's peaks, and each tile's record."""
        num_queries = tokens * self.group
        return parts * num_queries * LINE + (num_keys // KEY_TILE + 1) * (LINE + 4 * KEY_TILE * num_queries)


def attend_paged(
    x: Operand, cache: LayerCache, block_tables: Operand, mask: Strided, spans: Spans, softmax: Softmax
) -> list[Call]:
    """Replace each query in `x` [tokens, heads, size] by its result. `block_tables` has a row for each of `spans`."""
    table_width = spans.max_keys // BLOCK_SIZE
    require(x.sizes(3)[2] == cache.head_size and spans.max_keys % BLOCK_SIZE == 0, "whole heads and blocks")
    tables = block_tables.expect(torch.long, spans.rows, table_width), table_width
    strides = 0, cache.head_stride, cache.head_size
    storage = cache.key_base, *strides, cache.value_base, *strides, *tables
    return _attend(x, cache.dtype, cache.heads, True, storage, mask, spans, softmax)


def attend_rows(x: Operand, keys: Strided, values: Strided, mask: Strided, spans: Spans, scale: float) -> list[Call]:
    """The same for `keys` and `values` [rows, key heads, positions, size] with any strides."""
    require(len(keys.shape) == 4, "keys of four dimensions")
    key_heads = keys.shape[1]
    for operand in (keys, values):
        operand.expect(keys.dtype, spans.rows, key_heads, spans.max_keys, x.sizes(3)[2])
    storage: Call = keys, *keys.strides, values, *values.strides, 0, 0
    return _attend(x, keys.dtype, key_heads, False, storage, mask, spans, Softmax(scale))


def _attend(
    x: Operand,
    dtype: torch.dtype,
    key_heads: int,
    is_paged: bool,
    storage: Call,
    mask: Strided,
    spans: Spans,
    softmax: Softmax,
) -> list[Call]:
    """`mask` is [tokens, heads, positions], with a tile to spare, since the kernel loads whole vectors."""
    tokens, heads, size = x.sizes(3)
    require(dtype in FLOAT_FORMATS, "float keys")
    require(
        (spans.tokens, spans.key_heads, spans.group * key_heads) == (tokens, key_heads, heads),
        "whole groups of query heads",
    )
    mask.expect(torch.float32, tokens, heads, spans.max_keys + KEY_TILE)
    operator = native.compiled("attention", FLOAT_FORMATS[dtype], size, lanes_for(size), is_paged)["attend"]
    scales = float_field(softmax.scale), float_field(softmax.soft_cap)
    sinks = softmax.sinks.expect(torch.float32, heads) if softmax.sinks else 0
    fields = heads, key_heads, *storage, mask, *mask.strides, *scales, sinks
    return [(operator, x, *spans.fields, is_second_call, *fields) for is_second_call in (0, 1)]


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
        mask_heads = 0 if mask is None else mask.shape[-3] if mask.dim() >= 3 else 1
        step = max(1, _MAX_MASK_BYTES // (4 * rows * (mask_heads or 1) * key.shape[2]))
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
        """With `causal_from`, the first query sees the keys up to that one. With no `mask_heads`, it has no mask."""
        rows, heads, count, size = query.shape
        length = key.shape[2]
        queries = query.new_empty((rows, count, heads, size), dtype=torch.float32)
        added = np.empty((rows, count, mask_heads or 1, length + KEY_TILE), dtype=np.float32)
        first_stop = length if causal_from is None else causal_from + 1
        stops = np.minimum(first_stop + np.arange(count), length)
        self._queries = queries.transpose(1, 2)
        self._mask = torch.from_numpy(added[..., :length].transpose(0, 2, 1, 3))
        self._cache = Strided(key), Strided(value)
        spans = Spans(rows * count, rows, key.shape[1], heads // key.shape[1], length)
        spans.assign([RowKeys(0, stops, 0 if mask_heads else length)] * rows)
        mask = Strided(torch.from_numpy(added.reshape(rows * count, *added.shape[2:])).expand(-1, heads, -1))
        x = Operand(queries).view(rows * count, heads, size)
        calls = attend_rows(x, *self._cache, mask, spans, size**-0.5 if scale is None else scale)
        self._replay = Replay(calls, spans.scratch_bytes(size))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        self._replay.rebind(self._cache[0], key)
        self._replay.rebind(self._cache[1], value)
        self._queries.copy_(query)
        if mask is not None:
            self._mask.copy_(torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask)
        self._replay()
        return self._queries.to(query.dtype, copy=True)
