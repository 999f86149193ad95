"""LLVM IR for `y = x @ w`, where `w` lies as [K, N], as in GPT-2's `Conv1D`.

A vector holds neighbouring outputs, and each is summed over K in order. A thread takes a strip of columns and a panel
of the rows of `x`, and goes down the strip a few weight rows at a time, while it prefetches the next few.
"""

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import GROUP, STRIP_PANEL


def build(cpu: Cpu, fmt: Format, for_experts: bool = False) -> str:
    emitter = _TransposedProduct(cpu, fmt)
    return emitter.operators(emitter.expert_product if for_experts else emitter.product)


class _TransposedProduct(Emitter):
    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu)
        self.fmt = fmt
        self.depth = cpu.registers // 4
        self.parts = range(0, 2 * cpu.lanes, cpu.lanes)

    def product(self, x: Value, weight: Value, y: Value, M: Value, N: Value, K: Value, strip: Value) -> None:
        """`N` is at least `strip`, a multiple of `GROUP`. A panel's sums must fit the scratch memory."""
        b = self.b
        strips = self.ceil_div(N, strip)
        with self.claimed(b.mul(strips, self.ceil_div(M, STRIP_PANEL))) as job:
            first = self.index(b.udiv(job, strips), STRIP_PANEL)
            self._multiply(x, weight, y, first, M, N, K, strip, b.urem(job, strips))

    def expert_product(self, x: Value, weights: Value, y: Value, runs: Value, N: Value, K: Value, strip: Value) -> None:
        """Multiply each run of rows by its expert's weight [K, N]."""
        b = self.b
        strips = self.ceil_div(N, strip)
        with self.claimed(b.mul(strips, self.integer(runs, 0))) as job:
            expert, start, height = self.run_of(runs, b.udiv(job, strips))
            weight = self.index(b.mul(expert, b.mul(N, K)), FORMATS[self.fmt].bits // 8, weights)
            stop = b.add(start, height)
            with self.loop(start, stop, STRIP_PANEL) as first:
                self._multiply(x, weight, y, first, stop, N, K, strip, b.urem(job, strips))

    def _multiply(self, x: Value, weight: Value, y: Value, first_row: Value, stop: Value, *sizes: Value) -> None:
        """Multiply a panel of the rows before `stop` by one strip."""
        assert GROUP % self.depth == GROUP % self.parts.stop == 0
        b = self.b
        N, K, strip, strip_index = sizes
        size = FORMATS[self.fmt].bits // 8
        first_column = self.min(b.mul(strip_index, strip), b.sub(N, strip))  # the last strip may overlap
        height = self.min(b.sub(stop, first_row), I64(STRIP_PANEL))
        x = self.index(b.mul(first_row, K), 4, x)
        y = self.index(b.mul(first_row, N), 4, y)
        with self.loop(0, b.mul(height, strip), self.lanes) as offset:
            self.store(self.vector(None), self.scratch, offset)
        with self.loop(0, K, self.depth) as k, self.loop(0, strip, self.parts.stop) as n:
            tile = []
            for row in range(self.depth):
                start = self.index(b.add(k, I64(row)), N, b.add(first_column, n))
                tile.append([self.floats(weight, b.add(start, I64(part)), self.fmt) for part in self.parts])
                for line in range(0, self.parts.stop * size, 64):
                    ahead = self.index(self.index(N, self.depth, start), size, b.add(weight, I64(line)))
                    self.prefetch(ahead, level=2)
            with self.loop(0, height, 1) as m:
                inputs = self.index(m, K, k)
                offsets = self.index(m, strip, n)
                sums = [self.floats(self.scratch, b.add(offsets, I64(part))) for part in self.parts]
                for row, weights in enumerate(tile):
                    value = self.splat(self.load(F32, x, b.add(inputs, I64(row))))
                    sums = [self.fma(value, w, total) for w, total in zip(weights, sums, strict=True)]
                for part, total in zip(self.parts, sums, strict=True):
                    self.store(total, self.scratch, b.add(offsets, I64(part)))
        with self.loop(0, height, 1) as m, self.loop(0, strip, self.lanes) as n:
            total = self.floats(self.scratch, self.index(m, strip, n))
            self.store(total, y, self.index(m, N, b.add(first_column, n)))
