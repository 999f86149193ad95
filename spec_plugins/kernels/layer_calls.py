"""Checked calls of the operators in `layer_ops`, whose docstrings say what each one computes."""

from functools import cache

import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.formats import GROUP
from spec_plugins.kernels.native import Call
from spec_plugins.kernels.operands import Operand, require

_FLOAT = torch.float32


class Slots:
    """Where each token of a pass lies in a KV cache of `rows` rows and `capacity` positions.

    The operators index the cache with these values, so only `assign` writes them.
    """

    def __init__(self, tokens: int, rows: int, capacity: int) -> None:
        self.tokens, self.rows, self.capacity = tokens, rows, capacity
        self._table = torch.zeros((tokens, 3), dtype=torch.long, device="cpu")
        self.operand = Operand(self._table)

    def assign(self, slot_mapping: Tensor) -> None:
        """`slot_mapping` [tokens, 3] holds each token's row, its index in the cache, and its first visible index."""
        require(slot_mapping.shape == self._table.shape and slot_mapping.dtype is torch.long, "a slot for each token")
        inside = (
            0 <= row < self.rows and 0 <= first <= last < self.capacity for row, last, first in slot_mapping.tolist()
        )
        require(all(inside), "slots inside the cache")
        self._table.copy_(slot_mapping)


class LayerCalls:
    """For attention heads of one size. Activations are [tokens, width], or [tokens, heads, head size]."""

    def __init__(self, head_size: int, epsilon: float) -> None:
        require(head_size > 0 and head_size % GROUP == 0, f"a head size that is a multiple of {GROUP}")
        self._size, self._module = head_size, _compiled(head_size, epsilon)  # which owns the machine code
        self._operators = self._module.operators

    def add(self, x: Operand, other: Operand) -> Call:
        """`other` has the shape of `x`, or is one row for all."""
        tokens, width = _vectors(x)
        if len(other.shape) == 1:
            return self._operators["add"], x, other.expect(_FLOAT, width), 0, tokens, width
        return self._operators["add"], x, other.expect(_FLOAT, tokens, width), width, tokens, width

    def norm(self, x: Operand, weight: Operand, y: Operand) -> Call:
        tokens, width = _vectors(x)
        return self._operators["norm"], x, weight.expect(_FLOAT, width), y.expect(_FLOAT, tokens, width), tokens, width

    def gate(self, x: Operand, up: Operand) -> Call:
        tokens, width = _vectors(x)
        return self._operators["gate"], x, up.expect(_FLOAT, tokens, width), tokens, width

    def rotate(self, x: Operand, cos: Operand, sin: Operand) -> Call:
        tokens, heads = self._heads(x)
        angles = (each.expect(_FLOAT, tokens, self._size) for each in (cos, sin))
        return self._operators["rotate"], x, *angles, tokens, heads

    def write_cache(self, x: Operand, cache: Operand, slots: Slots) -> Call:
        tokens, heads = self._heads(x)
        cache.expect(_FLOAT, slots.rows, heads, slots.capacity, self._size)
        slot_mapping = slots.operand.expect(torch.long, tokens, 3)
        return self._operators["write_cache"], x, cache, slot_mapping, tokens, heads, slots.capacity

    def attend(self, x: Operand, keys: Operand, values: Operand, slots: Slots) -> Call:
        (tokens, heads), key_heads = self._heads(x), keys.sizes(4)[1]
        require(heads % key_heads == 0, "whole groups of query heads")
        cache = (each.expect(_FLOAT, slots.rows, key_heads, slots.capacity, self._size) for each in (keys, values))
        slot_mapping = slots.operand.expect(torch.long, tokens, 3)
        return self._operators["attend"], x, *cache, slot_mapping, tokens, heads, key_heads, slots.capacity

    def _heads(self, x: Operand) -> tuple[int, int]:
        tokens, heads, _ = x.sizes(3)
        x.expect(_FLOAT, tokens, heads, self._size)
        return tokens, heads


def _vectors(x: Operand) -> tuple[int, int]:
    """Return the shape of a matrix whose rows fill whole vector registers."""
    tokens, width = x.sizes(2)
    require(width % GROUP == 0, "rows of whole vectors")
    return tokens, width


@cache
def _compiled(head_size: int, epsilon: float) -> native.Module:
    from spec_plugins.kernels.layer_ops import build

    cpu = native.cpu()
    assert cpu is not None
    return native.Module(build(cpu.lanes, head_size, epsilon))
