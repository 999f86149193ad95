"""The frame of `y = x @ w.T`, for float32 `x` [M, K] and `y` [M, N], and a weight too large for the CPU's caches.

A thread takes a band of weight rows and a panel of the rows of `x`, which stays in cache while the weight streams past.
Each output is summed in one fixed order. The number of rows of `x` decides only which outputs are worked on together.
So a row's result depends neither on the others nor on the threads.
"""

from abc import ABC, abstractmethod

from spec_plugins.kernels.codegen.emitting import I64, Emitter, Value
from spec_plugins.kernels.sizes import MAX_PANEL


class Product(Emitter, ABC):
    band: int  # weight rows

    def source(self, for_experts: bool) -> str:
        """Return the module's text. Each kind has the two operators `pack` and `product`, or `expert_` ones."""
        methods = (self.expert_pack, self.expert_product) if for_experts else (self.pack, self.product)
        return self.operators(*methods)

    @abstractmethod
    def pack_row(self, x: Value, packed: Value, m: Value, M: Value, K: Value, input_scales: Value) -> None:
        """Lay row `m` of `x` out as `multiply` reads it. All `M` rows take at most as many bytes as they did.

        Only integers have `input_scales` [K].
        """

    @abstractmethod
    def multiply(self, y: Value, panel: Value, band: Value) -> None:
        """Write the outputs of one band for one panel, from the operands that `bind` was given."""

    @abstractmethod
    def weight_bytes(self, count: Value) -> Value:
        """Return the bytes that the codes of so many weights take."""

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
        bands = self.ceil_div(N, self.band)
        self.bind(x, weight, scales, M, N, K)
        with self.claimed(b.mul(self.panels(M), bands), T) as job:
            self.multiply(y, b.udiv(job, bands), b.urem(job, bands))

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
        bands = self.ceil_div(N, self.band)
        with self.claimed(b.mul(self.integer(runs, 0), bands), T) as job:
            expert, first, height = self.run_of(runs, b.udiv(job, bands))
            weight = self.index(b.mul(expert, N), self.weight_bytes(self.columns(K)), weights)
            self.bind(self.index(b.mul(first, K), 4, x), weight, self.index(expert, S, scales), height, N, K)
            self.multiply(self.index(b.mul(first, N), 4, y), I64(0), b.urem(job, bands))

    def bind(self, x: Value, weight: Value, scales: Value, M: Value, N: Value, K: Value) -> None:
        self.x = x
        self.weight = weight
        self.scales = scales
        self.M = M
        self.N = N
        self.K = self.columns(K)

    def panels(self, M: Value) -> Value:
        return self.ceil_div(M, MAX_PANEL)
