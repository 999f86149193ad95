"""The frame of `y = x @ w.T`, for float32 `x` [M, K] and `y` [M, N], and a weight too large for the CPU's caches.

A thread takes a band of weight rows and a panel of the rows of `x`, which is small enough to stay in cache while the
weight streams past. Each output is summed in the lanes of a vector, in one fixed order, and then across them. So a
row's result depends neither on the other rows nor on the number of threads.
"""

from abc import ABC, abstractmethod

from spec_plugins.kernels.codegen.emitting import I64, Emitter, Number, Value
from spec_plugins.kernels.formats import BAND, MAX_PANEL, WEIGHT_BITS, Format
from spec_plugins.kernels.native import Cpu

_PANEL_BYTES = 1 << 19


class Product(Emitter, ABC):
    input_bytes: int  # that a packed value of `x` takes, about

    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu)
        self.fmt = fmt

    @abstractmethod
    def pack(self, x: Value, packed: Value, M: Value, K: Value, input_scales: Value) -> None:
        """Lay `x` out as `add_band` reads it, in at most as many bytes. Only integers have `input_scales` [K]."""

    @abstractmethod
    def add_band(self, n: Value, first: Value, height: Value) -> None:
        """Add to each `sum_index`, for the weight rows from `n` on, and `height` rows of `x` from `first` on."""

    def product(self, x: Value, weight: Value, scales: Value, y: Value, M: Value, N: Value, K: Value, T: Value) -> None:
        """`x` is packed, `scales` are as in `formats`, and `T` is the number of threads."""
        self.x, self.weight, self.scales, self.M, self.K = x, weight, scales, M, K
        b, lanes, bands, panels = self.b, self.lanes, self.ceil_div(N, BAND), self.panels(M, K)
        with self.claimed(b.mul(panels, bands), T) as job:
            n = self.min(self.index(b.urem(job, bands), BAND), b.sub(N, I64(BAND)))  # a ragged last band overlaps
            first, height = self.part(b.udiv(job, bands), panels, M)
            with self.loop(0, self.sum_index(height, 0), lanes) as offset:
                self.store(self.vector(None), self.scratch, offset)
            self.add_band(n, first, height)
            with self.loop(0, height, 1) as m:
                for start in range(0, BAND, lanes):
                    rows, column = range(start, min(BAND, start + lanes)), b.add(n, I64(start))
                    sums = self.reduce([self.floats(self.scratch, self.sum_index(m, row)) for row in rows])
                    sums = self.pick(sums, sums, range(len(rows)))
                    if self.fmt == "int8":
                        sums = b.fmul(sums, self.load(sums.type, scales, column))
                    self.store(sums, y, self.index(b.add(first, m), N, column))

    def panels(self, M: Value, K: Value) -> Value:
        fitting = self.index(self.b.udiv(I64(_PANEL_BYTES // (8 * self.input_bytes)), K), 8)
        return self.ceil_div(M, self.min(I64(MAX_PANEL), self.max(I64(32), fitting)))

    def part(self, index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
        """Return the start and the length of one of so many even `parts` of `total`."""
        b = self.b
        start, stop = (b.udiv(b.mul(each, total), parts) for each in (index, b.add(index, I64(1))))
        return start, b.sub(stop, start)

    def sum_index(self, x_row: Number, weight_row: Number) -> Value:
        """The sums lie in the scratch memory, as [panel, BAND, lanes]."""
        return self.index(self.index(x_row, BAND, weight_row), self.lanes)

    def weight_address(self, row: Value, column: Number) -> Value:
        return self.b.add(self.weight, self.weight_bytes(self.index(row, self.K, column)))

    def weight_bytes(self, count: Value) -> Value:
        bits = WEIGHT_BITS[self.fmt]
        return self.b.mul(count, I64(bits // 8)) if bits >= 8 else self.b.udiv(count, I64(8 // bits))
