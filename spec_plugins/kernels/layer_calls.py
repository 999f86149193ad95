"""Checked calls of the operators in `codegen/layer_ops.py`, whose docstrings say what each one computes."""

import numpy as np
import torch

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import Operand, float_field, require
from spec_plugins.kernels.program import Call, Count

_FLOAT = torch.float32


class Slots:
    """Where each token of a pass lies in a KV buffer. The operators index with these, so only `assign` writes them."""

    def __init__(self, tokens: int, rows: int, capacity: int) -> None:
        self.rows, self.capacity, self._table = rows, capacity, np.zeros((tokens, 2), dtype=np.int64)
        self.operand = Operand(torch.from_numpy(self._table))

    def assign(self, slot_mapping: np.ndarray) -> None:
        """`slot_mapping` [tokens, 2] holds each token's row, and its index in the buffer."""
        inside = (slot_mapping >= 0) & (slot_mapping < (self.rows, self.capacity))
        require(inside.all() and len(inside) <= len(self._table), "slots inside the cache")
        self._table[: len(inside)] = slot_mapping


class LayerCalls:
    """Activations are float32 [tokens, width] or [tokens, heads, size], with as many tokens as the count's limit."""

    def __init__(self, lanes: int, tokens: Count) -> None:
        self._lanes, self._tokens, self._operators = lanes, tokens, native.compiled("layer_ops", lanes)

    def add(self, x: Operand, other: Operand) -> Call:
        """`other` has the shape of `x`, or is one row for all."""
        (width,), is_row = self._sizes(x, 2), len(other.shape) == 1
        other.expect(_FLOAT, *x.shape[is_row:])
        return self._operators["add"], x, other, 0 if is_row else width, self._tokens, width

    def elementwise(self, name: str, x: Operand, other: Operand) -> Call:
        """`name` is "copy", or an activation."""
        return self._operators[name], x, other.expect(_FLOAT, *x.shape), self._tokens, *self._sizes(x, 2)

    def norm(self, x: Operand, weight: Operand, epsilon: float, y: Operand) -> Call:
        heads, width = self._sizes(x, 3) if len(x.shape) == 3 else (1, *self._sizes(x, 2))
        operands = x, weight.expect(_FLOAT, width), y.expect(_FLOAT, *x.shape)
        return self._operators["norm"], *operands, self._tokens, heads, width, float_field(epsilon)

    def rotate(self, x: Operand, cos: Operand, sin: Operand) -> Call:
        (heads, size), (width,) = self._sizes(x, 3), self._sizes(cos, 2)
        require(width <= size and width % (2 * self._lanes) == 0, "rotary embeddings of whole vectors, within a head")
        return self._operators["rotate"], x, cos, sin.expect(_FLOAT, *cos.shape), self._tokens, heads, size, width // 2

    def write_cache(self, x: Operand, cache: Operand, slots: Slots) -> Call:
        heads, size = self._sizes(x, 3)
        require(cache.dtype in FLOAT_FORMATS, "a cache of floats")
        cache.expect(cache.dtype, slots.rows, heads, slots.capacity, size)
        operands = x, cache, slots.operand.expect(torch.long, self._tokens.limit, 2)
        operator = self._operators[f"write_{FLOAT_FORMATS[cache.dtype]}"]
        return operator, *operands, self._tokens, heads, slots.capacity, size

    def _sizes(self, x: Operand, dimensions: int) -> tuple[int, ...]:
        """Return the sizes of one token's part of `x`."""
        tokens, *sizes = x.sizes(dimensions)
        require(tokens == self._tokens.limit and sizes[-1] % self._lanes == 0, "rows of whole vectors")
        return tuple(sizes)
