"""The frame of `y = x @ w.T`, for float32 `x` [M, K] and `y` [M, N], and a weight too large for the CPU's caches.

A thread takes a band of weight rows and a panel of the rows of `x`, which stays in cache while the weight streams past.
Each output is summed in the lanes of a vector, in one fixed order, and then across them. The number of rows of `x`
decides only which outputs are worked on together. So a row's result depends neither on the others nor on the threads.

With few rows of `x` the time goes into reading the weight. A band's rows then lie far apart, and each is followed in
memory by the next band's: a core reads a dozen long streams faster than one.
"""

from abc import ABC, abstractmethod

from spec_plugins.kernels.codegen.emitting import I32, I64, Emitter, Number, Value
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BAND, MAX_PANEL

LINE = 64  # bytes of a cache line


class Product(Emitter, ABC):
    max_streamed = 4  # rows of `x`, up to which a band's rows lie apart

    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu)
        self.fmt = fmt
        self.format = FORMATS[fmt]

    def source(self, for_experts: bool) -> str:
        """Return the module's text. Each kind has the two operators `pack` and `product`, or `expert_` ones."""
        methods = (self.expert_pack, self.expert_product) if for_experts else (self.pack, self.product)
        return self.operators(*methods)

    @abstractmethod
    def pack_row(self, x: Value, packed: Value, m: Value, M: Value, K: Value, input_scales: Value) -> None:
        """Lay row `m` of `x` out as `add_band` reads it. All `M` rows take at most as many bytes as they did.

        Only integers have `input_scales` [K].
        """

    @abstractmethod
    def add_band(self, first: Value, height: Value) -> None:
        """Add to each `sum_index`, for the band's weight rows, and `height` rows of `x` from `first` on."""

    def columns(self, K: Value) -> Value:
        """Return how many columns the kernel sees in a weight with `K` inputs."""
        return K

    def pack(self, x: Value, packed: Value, M: Value, K: Value, input_scales: Value, T: Value) -> None:
        """Threads take runs of rows, since neighbouring rows share cache lines once they are packed."""
        with self.claimed(M, T) as m:
            self.pack_row(x, packed, m, M, self.columns(K), input_scales)

    def product(self, x: Value, weight: Value, scales: Value, y: Value, M: Value, N: Value, K: Value, T: Value) -> None:
        """`x` is packed, `scales` are as in `formats`, and `T` is the number of threads."""
        b = self.b
        bands = self.ceil_div(N, BAND)
        self._bind(x, weight, scales, M, N, K)
        with self.claimed(b.mul(self.panels(M), bands), T) as job:
            self._multiply(y, b.udiv(job, bands), b.urem(job, bands))

    def expert_pack(
        self, x: Value, packed: Value, M: Value, K: Value, input_scales: Value, T: Value, runs: Value, row_runs: Value
    ) -> None:
        """Pack each run of rows by itself, in its own place."""
        b = self.b
        with self.claimed(M, T) as row:
            _, first, height = self.run_of(runs, self.integer(row_runs, row))
            run_x, run_packed = (self.index(b.mul(first, K), 4, base) for base in (x, packed))
            self.pack_row(run_x, run_packed, b.sub(row, first), height, self.columns(K), input_scales)

    def expert_product(
        self, x: Value, weights: Value, scales: Value, y: Value, runs: Value, N: Value, K: Value, T: Value, S: Value
    ) -> None:
        """Multiply each run by its expert's weight [N, K], whose scales take `S` bytes."""
        b = self.b
        bands = self.ceil_div(N, BAND)
        with self.claimed(b.mul(self.integer(runs, 0), bands), T) as job:
            expert, first, height = self.run_of(runs, b.udiv(job, bands))
            weight = self.index(b.mul(expert, N), self.weight_bytes(self.columns(K)), weights)
            self._bind(self.index(b.mul(first, K), 4, x), weight, self.index(expert, S, scales), height, N, K)
            self._multiply(self.index(b.mul(first, N), 4, y), I64(0), b.urem(job, bands))

    def _bind(self, x: Value, weight: Value, scales: Value, M: Value, N: Value, K: Value) -> None:
        b = self.b
        self.x = x
        self.weight = weight
        self.scales = scales
        self.M = M
        self.N = N
        self.K = self.columns(K)
        self._is_streamed = b.icmp_signed("<=", M, I64(self.max_streamed))
        self._row_step = b.select(self._is_streamed, self.ceil_div(N, BAND), I64(1))
        self._band_step = b.select(self._is_streamed, I64(1), I64(BAND))

    def _multiply(self, y: Value, panel: Value, band: Value) -> None:
        b = self.b
        # A ragged last band overlaps the one before it.
        self._first_row = self.min(b.mul(band, self._band_step), b.sub(self.N, I64(BAND)))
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

        with b.if_else(self._is_streamed) as (apart, together):
            with apart:
                for lane, row in enumerate(rows):
                    store(b.extract_element(sums, I32(lane)), row)
            with together:
                store(self.pick(sums, sums, range(len(rows))), rows.start)

    def panels(self, M: Value) -> Value:
        return self.ceil_div(M, MAX_PANEL)

    def sum_index(self, x_row: Number, band_row: Number) -> Value:
        """The sums lie in the scratch memory, as [panel, BAND, lanes]."""
        return self.index(self.index(x_row, BAND, band_row), self.lanes)

    def weight_row(self, band_row: Number) -> Value:
        """Past the end of the weight, its last row is repeated."""
        return self.min(self.index(band_row, self._row_step, self._first_row), self.b.sub(self.N, I64(1)))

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
