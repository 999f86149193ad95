"""LLVM IR that rounds a float weight as `formats.quantize` does, bit for bit, in one pass over it."""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import F32, I8, I64, ROUNDER, Emitter, Value
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import GROUP


def build(cpu: Cpu, fmt: Format) -> str:
    emitter = _Rounding(cpu, fmt)
    return emitter.operators(emitter.int8, emitter.int4)


class _Rounding(Emitter):
    """A vector holds a group. Each weight is first divided by its column's entry in `divisors`."""

    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu, GROUP)
        self.fmt = fmt

    def int8(self, weight: Value, divisors: Value, codes: Value, scales: Value, N: Value, K: Value, T: Value) -> None:
        b = self.b
        with self.claimed(N, T) as n:
            peaks = self.variable(self.vector(1e-20))
            with self.loop(0, K, GROUP) as k:
                w = self._group(weight, divisors, self.index(n, K, k), k)
                self.store(w, self.scratch, k)
                b.store(self.fmax(self.fmax(w, b.fneg(w)), b.load(peaks)), peaks)
            scale = b.fdiv(self._extreme("fmax", b.load(peaks)), F32(127.0))
            self.store(scale, scales, n)
            with self.loop(0, K, GROUP) as k:
                scaled = b.fdiv(self.floats(self.scratch, k), self.splat(scale))
                self.store(self._round(scaled), codes, self.index(n, K, k), 1)

    def int4(self, weight: Value, divisors: Value, codes: Value, scales: Value, N: Value, K: Value, T: Value) -> None:
        b = self.b
        vector = self.vector
        half = GROUP // 2
        with self.claimed(N, T) as n, self.loop(0, K, GROUP) as k:
            offset = self.index(n, K, k)
            w = self._group(weight, divisors, offset, k)
            low = self.to_bfloat16(self._extreme("fmin", w))
            wide_low = self.from_bfloat16(low)
            scale = b.fdiv(b.fsub(self._extreme("fmax", w), wide_low), F32(15.0))
            scale = self.to_bfloat16(self.fmax(scale, F32(1e-20)))
            scaled = b.fdiv(b.fsub(w, self.splat(wide_low)), self.splat(self.from_bfloat16(scale)))
            rounded = self._round(b.fneg(self.fmax(b.fneg(self.fmax(scaled, vector(None))), vector(-15.0))))
            first, second = (self.pick(rounded, rounded, range(start, start + half)) for start in (0, half))
            self.store(b.or_(first, b.shl(second, second.type(4))), codes, b.udiv(offset, I64(2)), 1)
            for index, bits in enumerate((scale, low)):
                self.store(bits, scales, self.index(b.udiv(offset, I64(GROUP)), 2, index), 2)

    def from_bfloat16(self, bits: Value) -> Value:
        wide = self.ints.element
        return self.b.bitcast(self.b.shl(self.b.zext(bits, wide), wide(16)), F32)

    def _group(self, weight: Value, divisors: Value, offset: Value, k: Value) -> Value:
        return self.b.fdiv(self.floats(weight, offset, self.fmt), self.floats(divisors, k))

    def _extreme(self, name: str, vector: Value) -> Value:
        extreme = self.call(f"llvm.vector.reduce.{name}.v{GROUP}f32", F32, vector)
        extreme.fastmath.add("nnan")
        return extreme

    def _round(self, vector: Value) -> Value:
        whole = self.b.bitcast(self.b.fadd(vector, self.vector(ROUNDER)), self.ints)
        return self.b.trunc(whole, ir.VectorType(I8, GROUP))
