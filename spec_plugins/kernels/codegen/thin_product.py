"""LLVM IR for a product with a weight that has few outputs or few inputs, such as a router's or a LoRA's.

Each output is summed in the lanes of a vector, in order, and then across them.
"""

from spec_plugins.kernels.codegen.emitting import I64, Emitter, Value
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu

_ROWS = 8  # of `x`, that share one read of a job's weights


def build(cpu: Cpu, fmt: Format, lanes: int) -> str:
    """`lanes` divides both sizes of the weight."""
    emitter = _ThinProduct(cpu, fmt, lanes)
    return emitter.operators(emitter.product)


class _ThinProduct(Emitter):
    def __init__(self, cpu: Cpu, fmt: Format, lanes: int) -> None:
        super().__init__(cpu, lanes)
        self.fmt = fmt

    def product(self, x: Value, weight: Value, y: Value, M: Value, N: Value, K: Value, T: Value, factor: Value) -> None:
        """`y = x @ weight.T` on `T` threads. With a `factor` other than 0, `y += factor * x @ weight.T`."""
        b = self.b
        lanes = self.lanes
        tiles = b.udiv(N, I64(lanes))
        with self.claimed(b.mul(tiles, self.ceil_div(M, _ROWS)), T) as job:
            n = self.index(b.urem(job, tiles), lanes)
            first = self.index(b.udiv(job, tiles), _ROWS)
            with self.loop(first, self.min(M, b.add(first, I64(_ROWS))), 1) as m:
                sums = [self.variable(self.vector(None)) for _ in range(lanes)]
                with self.loop(0, K, lanes) as k:
                    inputs = self.floats(x, self.index(m, K, k))
                    for row, total in enumerate(sums):
                        weights = self.floats(weight, self.index(b.add(n, I64(row)), K, k), self.fmt)
                        b.store(self.fma(weights, inputs, b.load(total)), total)
                result = self.variable(self.reduce([b.load(total) for total in sums]))
                offset = self.index(m, N, n)
                with b.if_then(b.icmp_signed("!=", factor, I64(0))):
                    b.store(self.fma(b.load(result), self.constant(factor), self.floats(y, offset)), result)
                self.store(b.load(result), y, offset)
