"""LLVM IR for what a Llama-style layer does between its products, in float32. Only drafts run on it.

A field that names a tensor is its address. `slot_mapping` is int64 [tokens, 3]: each token's row of the batch,
its index in the cache, and its first visible index. Keys and values are [batch, key heads, capacity, size].
"""

import math

from llvmlite import ir

from spec_plugins.kernels.emitting import F32, I32, I64, Emitter


def build(lanes: int, size: int, epsilon: float) -> str:
    """For heads of this `size`, a multiple of 32. The operators' fields are the parameters of the methods below."""
    return str(_Layer(lanes, size, epsilon).module)


class _Layer(Emitter):
    def __init__(self, lanes: int, size: int, epsilon: float) -> None:
        super().__init__(lanes)
        self.size, self.epsilon = size, epsilon
        self.sqrt = self.declare(f"llvm.sqrt.v{lanes}f32", self.vector, self.vector)
        self.floor = self.declare(f"llvm.floor.v{lanes}f32", self.vector, self.vector)
        for emit in (self.add, self.norm, self.gate, self.rotate, self.write_cache, self.attend):
            with self.operator(emit.__name__, emit.__code__.co_argcount - 1) as fields:
                emit(*fields)

    def add(self, x: ir.Value, other: ir.Value, stride: ir.Value, rows: ir.Value, width: ir.Value) -> None:
        """`x += other`. With a `stride` of 0, that is one row for all."""
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            offset = self.index(row, width, k)
            self.store(self.b.fadd(self._at(x, offset), self._at(other, self.index(row, stride, k))), x, offset)

    def norm(self, x: ir.Value, weight: ir.Value, y: ir.Value, rows: ir.Value, width: ir.Value) -> None:
        """RMS normalisation."""
        b = self.b
        with self.claimed(rows) as row:
            squares = self.variable(self.vector(None))
            with self.loop(0, width, self.lanes) as k:
                value = self._at(x, self.index(row, width, k))
                b.store(self.fma(value, value, b.load(squares)), squares)
            mean = b.fdiv(self._spread(self.reduce([b.load(squares)])), self.splat(b.sitofp(width, F32)))
            scale = b.fdiv(self.vector(1.0), b.call(self.sqrt, [b.fadd(mean, self.vector(self.epsilon))]))
            with self.loop(0, width, self.lanes) as k:
                offset = self.index(row, width, k)
                self.store(b.fmul(b.fmul(self._at(x, offset), scale), self._at(weight, k)), y, offset)

    def gate(self, x: ir.Value, up: ir.Value, rows: ir.Value, width: ir.Value) -> None:
        """`x = silu(x) * up`."""
        b = self.b
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            value = self._at(x, offset := self.index(row, width, k))
            silu = b.fdiv(value, b.fadd(self.vector(1.0), self._exp(b.fneg(value))))
            self.store(b.fmul(silu, self._at(up, offset)), x, offset)

    def rotate(self, x: ir.Value, cos: ir.Value, sin: ir.Value, tokens: ir.Value, heads: ir.Value) -> None:
        """Rotary embeddings, in place. `cos` and `sin` are [tokens, size]."""
        b, half = self.b, self.size // 2
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head:
            for k in range(0, half, self.lanes):
                offsets = [self.index(self.index(token, heads, head), self.size, k + shift) for shift in (0, half)]
                first, second = (self._at(x, offset) for offset in offsets)
                c, s = (self._at(table, self.index(token, self.size, k)) for table in (cos, sin))
                self.store(b.fsub(b.fmul(first, c), b.fmul(second, s)), x, offsets[0])
                self.store(self.fma(second, c, b.fmul(first, s)), x, offsets[1])

    def write_cache(
        self,
        x: ir.Value,
        cache: ir.Value,
        slot_mapping: ir.Value,
        tokens: ir.Value,
        heads: ir.Value,
        capacity: ir.Value,
    ) -> None:
        """Write new keys, or values, into the cache."""
        with self.claimed(tokens) as token, self.loop(0, heads, 1) as head:
            row, position, _ = self._slot(slot_mapping, token)
            slot = self.index(self.index(row, heads, head), capacity, position)
            for k in range(0, self.size, self.lanes):
                value = self._at(x, self.index(self.index(token, heads, head), self.size, k))
                self.store(value, cache, self.index(slot, self.size, k))

    def attend(
        self,
        x: ir.Value,
        keys: ir.Value,
        values: ir.Value,
        slot_mapping: ir.Value,
        tokens: ir.Value,
        heads: ir.Value,
        key_heads: ir.Value,
        capacity: ir.Value,
    ) -> None:
        """Each query in `x` gives way to its result. The softmax runs along, a vector of keys at a time."""
        b, lanes, parts = self.b, self.lanes, range(0, self.size, self.lanes)
        with self.claimed(b.mul(tokens, heads)) as job:
            head, token = b.udiv(job, tokens), b.urem(job, tokens)  # those that share keys run one after another
            row, last, first = self._slot(slot_mapping, token)
            start = self.index(self.index(row, key_heads, b.udiv(b.mul(head, key_heads), heads)), capacity)
            own = self.index(self.index(token, heads, head), self.size)
            query = [b.fmul(self._at(x, b.add(own, I64(k))), self.vector(self.size**-0.5)) for k in parts]
            peak, total = self.variable(self.vector(-1e30)), self.variable(self.vector(None))
            result = [self.variable(self.vector(None)) for _ in parts]
            with self.loop(first, b.add(last, I64(1)), lanes) as position:
                slots = [b.add(start, self.min(b.add(position, I64(lane)), last)) for lane in range(lanes)]
                scores = self.reduce([self._dot(query, keys, slot) for slot in slots])
                seen = b.icmp_signed(
                    "<=", self.ints(list(range(lanes))), self.splat(b.trunc(b.sub(last, position), I32))
                )
                highest = self._max(b.load(peak), self._spread(self.reduce([scores], self._max)))
                fade = self._exp(b.fsub(b.load(peak), highest))
                weights = b.select(seen, self._exp(b.fsub(scores, highest)), self.vector(None))
                b.store(highest, peak)
                b.store(self.fma(b.load(total), fade, weights), total)
                sums = [b.fmul(b.load(part), fade) for part in result]
                for lane, slot in enumerate(slots):
                    weight = self.pick(weights, weights, [lane] * lanes)
                    found = (self._at(values, self.index(slot, self.size, k)) for k in parts)
                    sums = [self.fma(weight, value, so_far) for value, so_far in zip(found, sums, strict=True)]
                for part, value in zip(result, sums, strict=True):
                    b.store(value, part)
            divisor = self._spread(self.reduce([b.load(total)]))
            for k, part in zip(parts, result, strict=True):
                self.store(b.fdiv(b.load(part), divisor), x, b.add(own, I64(k)))

    def _dot(self, query: list[ir.Value], keys: ir.Value, slot: ir.Value) -> ir.Value:
        """Still to be summed over its lanes."""
        total = self.vector(None)
        for index, part in enumerate(query):
            total = self.fma(part, self._at(keys, self.index(slot, self.size, index * self.lanes)), total)
        return total

    def _exp(self, x: ir.Value) -> ir.Value:
        """`2**n * exp(r)` for a whole `n` and a small `r`, by Taylor's series."""
        b, vector = self.b, self.vector
        x = b.fneg(self._max(b.fneg(self._max(x, vector(-60.0))), vector(-60.0)))
        n = b.call(self.floor, [self.fma(x, vector(1 / math.log(2)), vector(0.5))])
        r, series = self.fma(n, vector(-math.log(2)), x), vector(1 / 720)
        for power in reversed(range(6)):
            series = self.fma(series, r, vector(1 / math.factorial(power)))
        return b.fmul(series, b.bitcast(b.shl(b.add(b.fptosi(n, self.ints), self.ints(127)), self.ints(23)), vector))

    def _max(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.b.select(self.b.fcmp_ordered(">", left, right), left, right)

    def _spread(self, vector: ir.Value) -> ir.Value:
        return self.pick(vector, vector, [0] * self.lanes)

    def _at(self, base: ir.Value, index: ir.Value) -> ir.Value:
        return self.load(self.vector, base, index)

    def _slot(self, slot_mapping: ir.Value, token: ir.Value) -> list[ir.Value]:
        return [self.load(I64, slot_mapping, self.index(token, 3, field), 8) for field in range(3)]
