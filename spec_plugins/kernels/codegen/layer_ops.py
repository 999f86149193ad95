"""LLVM IR for what a decoder layer does between its products and its attention, in float32.

An operator's fields are the parameters of its method. One that names a tensor is its address.
"""

import math
from collections.abc import Callable

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value
from spec_plugins.kernels.native import Cpu

# erfc(z) is exp(-z**2) times a polynomial in 1 / (1 + p * z), to within 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def build(cpu: Cpu, name: str, lanes: int) -> str:
    """One operator. `lanes` divides every width that it is given."""
    ops = _LayerOps(cpu, lanes)
    return ops.operators(getattr(ops, name))


class _LayerOps(Emitter):
    def add(self, x: Value, other: Value, stride: Value, rows: Value, width: Value, factor: Value) -> None:
        """`x += factor * other`. With a `stride` of 0, that is one row for all."""
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            offset = self.index(row, width, k)
            addend = self.floats(other, self.index(row, stride, k))
            self.store(self.fma(addend, self.constant(factor), self.floats(x, offset)), x, offset)

    def scale(self, x: Value, factors: Value, stride: Value, rows: Value, width: Value) -> None:
        """Multiply each row by its factor. With a `stride` of 0, that is one factor for all."""
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            offset = self.index(row, width, k)
            factor = self.splat(self.load(F32, factors, self.index(row, stride)))
            self.store(self.b.fmul(self.floats(x, offset), factor), x, offset)

    def copy(self, x: Value, y: Value, rows: Value, heads: Value, x_stride: Value, y_stride: Value, W: Value) -> None:
        """`y[..., :W] = x[..., :W]`, where each is [rows, heads, its stride]."""
        with self.claimed(rows) as row, self.loop(0, heads, 1) as head, self.loop(0, W, self.lanes) as k:
            line = self.index(row, heads, head)
            self.store(self.floats(x, self.index(line, x_stride, k)), y, self.index(line, y_stride, k))

    def rms_norm(self, x: Value, weight: Value, y: Value, rows: Value, heads: Value, width: Value, eps: Value) -> None:
        """Normalize the last dimension of [rows, heads, width]."""
        self._norm(x, weight, y, rows, heads, width, eps, is_centered=False)

    def layer_norm(self, x: Value, weight: Value, y: Value, rows: Value, H: Value, width: Value, eps: Value) -> None:
        """The same, after subtracting the mean."""
        self._norm(x, weight, y, rows, H, width, eps, is_centered=True)

    def silu(self, x: Value, up: Value, y: Value, rows: Value, width: Value, stride: Value) -> None:
        """`y = silu(x) * up`, where the inputs' rows have a `stride`. An `up` of 0 stands for ones."""
        self._activate(x, up, y, rows, width, stride, function=self.swish)

    def gelu_tanh(self, x: Value, up: Value, y: Value, rows: Value, width: Value, stride: Value) -> None:
        self._activate(x, up, y, rows, width, stride, function=self._gelu_tanh)

    def gelu(self, x: Value, up: Value, y: Value, rows: Value, width: Value, stride: Value) -> None:
        self._activate(x, up, y, rows, width, stride, function=self._gelu)

    def logistic(self, x: Value, up: Value, y: Value, rows: Value, width: Value, stride: Value) -> None:
        self._activate(x, up, y, rows, width, stride, function=self.sigmoid)

    def clamped_swiglu(self, x: Value, y: Value, rows: Value, width: Value, alpha: Value, limit: Value) -> None:
        """gpt-oss's activation. `x` [rows, 2 * width] has each gate just before its `up`."""
        b = self.b
        lanes = self.lanes
        high = self.constant(limit)
        with self.claimed(rows) as row, self.loop(0, width, lanes) as k:
            offset = self.index(row, width, k)
            first, second = (self.floats(x, self.index(offset, 2, half)) for half in (0, lanes))
            gate, up = (self.fmin(high, self.pick(first, second, range(odd, 2 * lanes, 2))) for odd in (0, 1))
            up = b.fadd(self.fmax(b.fneg(high), up), self.vector(1.0))
            self.store(b.fmul(b.fmul(gate, self.sigmoid(b.fmul(gate, self.constant(alpha)))), up), y, offset)

    def rotate(self, x: Value, rotation: Value, tokens: Value, heads: Value, size: Value, half: Value) -> None:
        """Rotary embeddings, in place, on the first `2 * half` values of a head.

        `rotation` has each token's `half` cosines, and then its sines.
        """
        b = self.b
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head, self.loop(0, half, self.lanes) as k:
            offset = self.index(self.index(token, heads, head), size, k)
            first = self.floats(x, offset)
            second = self.floats(x, b.add(offset, half))
            cos, sin = (self.floats(rotation, self.index(self.index(token, 2, part), half, k)) for part in (0, 1))
            self.store(b.fsub(b.fmul(first, cos), b.fmul(second, sin)), x, offset)
            self.store(self.fma(second, cos, b.fmul(first, sin)), x, b.add(offset, half))

    def write_float32(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        """Write `x` [tokens, H, D] into the KV cache, at `y` plus each token's slot. `S` is a head's stride."""
        self._write("float32", x, y, slots, tokens, H, S, D)

    def write_float16(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        self._write("float16", x, y, slots, tokens, H, S, D)

    def write_bfloat16(self, x: Value, y: Value, slots: Value, tokens: Value, H: Value, S: Value, D: Value) -> None:
        self._write("bfloat16", x, y, slots, tokens, H, S, D)

    def _norm(self, x: Value, weight: Value, y: Value, *sizes: Value, is_centered: bool) -> None:
        b = self.b
        rows, heads, width, epsilon = sizes
        count = self.splat(b.sitofp(width, F32))
        with self.claimed(rows) as row, self.loop(0, heads, 1) as head:
            start = self.index(self.index(row, heads, head), width)
            mean = self.vector(None)
            if is_centered:
                total = self.variable(self.vector(None))
                with self.loop(0, width, self.lanes) as k:
                    b.store(b.fadd(self.floats(x, b.add(start, k)), b.load(total)), total)
                mean = b.fdiv(self.spread(self.reduce([b.load(total)])), count)
            squares = self.variable(self.vector(None))
            with self.loop(0, width, self.lanes) as k:
                value = b.fsub(self.floats(x, b.add(start, k)), mean)
                b.store(self.fma(value, value, b.load(squares)), squares)
            variance = b.fdiv(self.spread(self.reduce([b.load(squares)])), count)
            scale = self.rsqrt(b.fadd(variance, self.constant(epsilon)))
            with self.loop(0, width, self.lanes) as k:
                offset = b.add(start, k)
                value = b.fsub(self.floats(x, offset), mean)
                self.store(b.fmul(b.fmul(value, scale), self.floats(weight, k)), y, offset)

    def _activate(self, x: Value, up: Value, y: Value, *sizes: Value, function: Callable[[Value], Value]) -> None:
        b = self.b
        rows, width, stride = sizes
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            offset = self.index(row, stride, k)
            result = self.variable(function(self.floats(x, offset)))
            with b.if_then(b.icmp_signed("!=", up, I64(0))):
                b.store(b.fmul(b.load(result), self.floats(up, offset)), result)
            self.store(b.load(result), y, self.index(row, width, k))

    def _gelu_tanh(self, x: Value) -> Value:
        b = self.b
        linear = 2 * math.sqrt(2 / math.pi)
        inner = b.fmul(x, self.fma(b.fmul(x, x), self.vector(linear * 0.044715), self.vector(linear)))
        return b.fmul(x, self.sigmoid(inner))

    def _gelu(self, x: Value) -> Value:
        b = self.b
        vector = self.vector
        z = b.fmul(self.fmax(b.fneg(x), x), vector(math.sqrt(0.5)))
        t = b.fdiv(vector(1.0), self.fma(z, vector(_ERFC_P), vector(1.0)))
        erfc = b.fmul(self.polynomial(t, _ERFC_POLYNOMIAL), self.exp(b.fneg(b.fmul(z, z))))
        tail = b.fmul(erfc, vector(0.5))
        return b.fmul(x, b.select(b.fcmp_ordered("<", x, vector(None)), tail, b.fsub(vector(1.0), tail)))

    def _write(self, fmt: str, x: Value, cache: Value, slots: Value, tokens: Value, *sizes: Value) -> None:
        heads, head_stride, size = sizes
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head, self.loop(0, size, self.lanes) as k:
            slot = self.b.add(cache, self.load(I64, slots, token, 8))
            value = self.floats(x, self.index(self.index(token, heads, head), size, k))
            self.store_as(fmt, value, slot, self.index(head, head_stride, k))
