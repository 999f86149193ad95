"""LLVM IR for what a decoder layer does between its products and its attention, in float32.

An operator's fields are the parameters of its method. One that names a tensor is its address.
"""

import math

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value
from spec_plugins.kernels.native import Cpu


def build(cpu: Cpu, lanes: int) -> str:
    """`lanes` divides every width that the operators are given."""
    ops = _LayerOps(cpu, lanes)
    writers = ops.write_float32, ops.write_float16, ops.write_bfloat16
    return ops.operators(ops.add, ops.copy, ops.norm, ops.silu, ops.gelu_tanh, ops.rotate, *writers)


class _LayerOps(Emitter):
    def add(self, x: Value, other: Value, stride: Value, rows: Value, width: Value) -> None:
        """`x += other`. With a `stride` of 0, that is one row for all."""
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            offset = self.index(row, width, k)
            self.store(self.b.fadd(self.floats(x, offset), self.floats(other, self.index(row, stride, k))), x, offset)

    def copy(self, x: Value, y: Value, rows: Value, width: Value) -> None:
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            self.store(self.floats(x, offset := self.index(row, width, k)), y, offset)

    def norm(self, x: Value, weight: Value, y: Value, rows: Value, heads: Value, width: Value, epsilon: Value) -> None:
        """RMS normalization of [rows, heads, width]."""
        b = self.b
        vector = self.vector
        with self.claimed(rows) as row, self.loop(0, heads, 1) as head:
            squares = self.variable(vector(None))
            start = self.index(self.index(row, heads, head), width)
            with self.loop(0, width, self.lanes) as k:
                value = self.floats(x, b.add(start, k))
                b.store(self.fma(value, value, b.load(squares)), squares)
            mean = b.fdiv(self.spread(self.reduce([b.load(squares)])), self.splat(b.sitofp(width, F32)))
            root = self.call(f"llvm.sqrt.v{self.lanes}f32", vector, b.fadd(mean, self.constant(epsilon)))
            scale = b.fdiv(vector(1.0), root)
            with self.loop(0, width, self.lanes) as k:
                offset = b.add(start, k)
                self.store(b.fmul(b.fmul(self.floats(x, offset), scale), self.floats(weight, k)), y, offset)

    def silu(self, x: Value, up: Value, rows: Value, width: Value) -> None:
        """`x = silu(x) * up`."""
        self._gate(x, up, rows, width, 1.0, 0.0)

    def gelu_tanh(self, x: Value, up: Value, rows: Value, width: Value) -> None:
        """`x = gelu(x, approximate="tanh") * up`."""
        self._gate(x, up, rows, width, 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)

    def rotate(self, x: Value, cos: Value, sin: Value, tokens: Value, heads: Value, size: Value, half: Value) -> None:
        """Rotary embeddings, in place, on the first `2 * half` values of a head. `cos` is [tokens, 2 * half]."""
        b = self.b
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head, self.loop(0, half, self.lanes) as k:
            offset = self.index(self.index(token, heads, head), size, k)
            first = self.floats(x, offset)
            second = self.floats(x, b.add(offset, half))
            c, s = (self.floats(table, self.index(token, b.add(half, half), k)) for table in (cos, sin))
            self.store(b.fsub(b.fmul(first, c), b.fmul(second, s)), x, offset)
            self.store(self.fma(second, c, b.fmul(first, s)), x, b.add(offset, half))

    def write_float32(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        """Write `x` [tokens, H, D] into the KV cache, at `y` plus each token's slot. `S` is a head's stride."""
        self._write("float32", x, y, slots, tokens, H, S, D)

    def write_float16(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        self._write("float16", x, y, slots, tokens, H, S, D)

    def write_bfloat16(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        self._write("bfloat16", x, y, slots, tokens, H, S, D)

    def _gate(self, x: Value, up: Value, rows: Value, width: Value, linear: float, cubic: float) -> None:
        """`x *= sigmoid(linear * x + cubic * x**3) * up`."""
        b = self.b
        vector = self.vector
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            value = self.floats(x, offset := self.index(row, width, k))
            inner = b.fmul(value, self.fma(b.fmul(value, value), vector(cubic), vector(linear))) if cubic else value
            self.store(b.fmul(b.fmul(value, self.sigmoid(inner)), self.floats(up, offset)), x, offset)

    def _write(self, fmt: str, x: Value, cache: Value, slots: Value, tokens: Value, *sizes: Value) -> None:
        b = self.b
        heads, head_stride, size = sizes
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head, self.loop(0, size, self.lanes) as k:
            slot = b.add(cache, self.load(I64, slots, token, 8))
            value = self.floats(x, self.index(self.index(token, heads, head), size, k))
            if fmt == "float16":
                value = b.fptrunc(value, ir.VectorType(ir.HalfType(), self.lanes))
            elif fmt == "bfloat16":
                value = self.to_bfloat16(value)
            self.store(value, slot, self.index(head, head_stride, k), 4 if fmt == "float32" else 2)
