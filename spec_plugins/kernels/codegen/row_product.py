"""What the products share whose weight lies row by row. Each output is summed in a vector's lanes, and then across.

With few rows of `x` the time goes into reading the weight. A band's rows then come from streams that lie far apart, and
that the next band goes on with. Most cores read a dozen streams fastest, and some two.
"""

from abc import abstractmethod

from spec_plugins.kernels.codegen.emitting import I32, I64, Number, Value
from spec_plugins.kernels.codegen.product import Product
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BAND, LINE

_AHEAD = 4096  # bytes by which prefetching leads, in each of two streams


class RowProduct(Product):
    band = BAND
    max_streamed = 4  # rows of `x`

    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu)
        self.fmt = fmt
        self.format = FORMATS[fmt]
        self.streams = 2 if cpu.prefers_two_streams else BAND

    @abstractmethod
    def add_band(self, first: Value, height: Value) -> None:
        """Add to each `sum_index`, for the band's weight rows, and `height` rows of `x` from `first` on."""

    def bind(self, x: Value, weight: Value, scales: Value, M: Value, N: Value, K: Value) -> None:
        b = self.b
        super().bind(x, weight, scales, M, N, K)
        self.is_streamed = b.icmp_signed("<=", M, I64(self.max_streamed))
        self._band_step = b.select(self.is_streamed, I64(BAND // self.streams), I64(BAND))
        self._stream_step = b.select(self.is_streamed, b.mul(self.ceil_div(N, BAND), self._band_step), I64(1))
        self._turn_step = b.select(self.is_streamed, I64(1), I64(self.streams))

    def multiply(self, y: Value, panel: Value, band: Value) -> None:
        b = self.b
        # A ragged last band overlaps the one before it.
        start = b.mul(band, self._band_step)
        self._first_row = b.select(self.is_streamed, start, self.min(start, b.sub(self.N, I64(BAND))))
        first, height = self.part(panel, self.panels(self.M), self.M)
        with self.loop(0, self.sum_index(height, 0), self.lanes) as offset:
            self.store(self.vector(None), self.scratch, offset)
        self.add_band(first, height)
        with self.loop(0, height, 1) as m:
            outputs = self.index(self.index(b.add(first, m), self.N), 4, y)
            for start in range(0, BAND, self.lanes):
                self._store_sums(m, range(start, min(BAND, start + self.lanes)), outputs)

    def _store_sums(self, m: Value, rows: range, outputs: Value) -> None:
        b = self.b
        sums = self.reduce([self.floats(self.scratch, self.sum_index(m, row)) for row in rows])

        def store(total: Value, row: int) -> None:
            if self.format.has_row_scales:
                total = b.fmul(total, self.load(total.type, self.scales, self.weight_row(row)))
            self.store(total, outputs, self.weight_row(row))

        with b.if_else(self.is_streamed) as (apart, together):
            with apart:
                for lane, row in enumerate(rows):
                    store(b.extract_element(sums, I32(lane)), row)
            with together:
                store(self.pick(sums, sums, range(len(rows))), rows.start)

    def sum_index(self, x_row: Number, band_row: Number) -> Value:
        """The sums lie in the scratch memory, as [panel, BAND, lanes]."""
        return self.index(self.index(x_row, BAND, band_row), self.lanes)

    def weight_row(self, band_row: Number) -> Value:
        """Past the end of the weight, its last row is repeated."""
        b = self.b
        turn, stream = (divide(self.index(band_row, 1), I64(self.streams)) for divide in (b.udiv, b.urem))
        row = self.index(stream, self._stream_step, self.index(turn, self._turn_step, self._first_row))
        return self.min(row, b.sub(self.N, I64(1)))

    def prefetch_stream(self, row: Value, k: Value, columns: int) -> None:
        """Fetch as many bytes as so many `columns` have, further down the stream of `row`."""
        for offset in range(0, columns * self.format.bits // 8, LINE):
            self.prefetch(self.b.add(self.weight_address(row, k), I64(_AHEAD + offset)), level=1)

    def next_column(self, stop: Value) -> Value:
        """Return where a band's row goes on after the column `stop`: there, or in the next band's row."""
        return self.b.select(self.b.icmp_signed("<", stop, self.K), stop, self.b.mul(self._band_step, self.K))

    def weight_address(self, row: Value, column: Number) -> Value:
        return self.index(
            row, self.weight_bytes(self.K), self.b.add(self.weight, self.weight_bytes(self.index(column, 1)))
        )

    def weight_bytes(self, count: Value) -> Value:
        bits = self.format.bits
        return self.b.mul(count, I64(bits // 8)) if bits >= 8 else self.b.udiv(count, I64(8 // bits))
