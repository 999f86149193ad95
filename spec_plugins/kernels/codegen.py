"""LLVM IR for `y = x @ w.T`, where `x` [M, K] is a few float32 rows and `w` [N, K] is too large for the CPU's caches.

The time goes into reading `w`, so the kernel reads it once: it takes a tile of weight rows, widens them to float32 in
registers, and multiplies them with a block of rows of `x`. A band of tiles goes through a stretch of columns at a
time, so that the block stays in the first-level cache, while the next stretch is prefetched. Each output is summed in
one fixed order, so a row's result depends neither on the other rows nor on the number of threads.

`pack` first lays `x` out as `product` reads it: in blocks of rows, each interleaved a vector at a time. For bfloat16
it also parts even columns from odd ones, since one shift or one mask then widens half of a load of weights.
"""

from dataclasses import dataclass

from llvmlite import ir

from spec_plugins.kernels.emitting import F32, I8, I32, I64, Emitter
from spec_plugins.kernels.formats import BAND, GROUP, MAX_ROWS, WEIGHT_BITS, Format

TILE = 3  # weight rows
NEAR = 192  # bytes by which weights are fetched ahead into the first-level cache
STRETCH = 4096  # floats of `x`, over all rows of a block


def build(fmt: Format, lanes: int) -> str:
    """A module with the operators `pack(x, packed, M, K)` and `product`, whose fields are those of `_Job`."""
    return str(_Product(fmt, lanes).module)


@dataclass
class _Job:
    x: ir.Value  # address of float32 [M, K], packed
    weight: ir.Value  # address of [N, K], in the kernel's format
    scales: ir.Value  # address; see `formats`
    y: ir.Value  # address of float32 [M, N]
    M: ir.Value
    N: ir.Value
    K: ir.Value
    chunk: ir.Value  # weight rows that a thread claims at a time; a multiple of BAND


class _Product(Emitter):
    def __init__(self, fmt: Format, lanes: int) -> None:
        super().__init__(lanes)
        self.fmt = fmt
        self.block = 5 * lanes // 16 if fmt == "int4" else lanes // 2  # rows whose sums fill the registers
        self.step = {"int4": GROUP, "float32": lanes}.get(fmt, 2 * lanes)  # columns per turn of the inner loop
        self.prefetch = self.declare("llvm.prefetch.p0", ir.VoidType(), I8.as_pointer(), I32, I32, I32)
        with self.operator("pack", 4) as fields:
            self._pack(*fields)
        with self.operator("product", 8) as fields:
            self.job = job = _Job(*fields)
            self.row_bytes = self._bytes(job.K)
            self.sums = self.b.ptrtoint(self.b.alloca(self.vector, MAX_ROWS * BAND), I64)  # [M, BAND, lanes]
            with self.claimed(job.N, job.chunk) as first, self.loop(0, job.chunk, BAND) as offset:
                n = self.b.add(first, offset)
                with self.b.if_then(self.b.icmp_signed("<", n, job.N)):
                    self._band(self.min(n, self.b.sub(job.N, I64(BAND))))  # a ragged last band overlaps

    def _pack(self, x: ir.Value, packed: ir.Value, M: ir.Value, K: ir.Value) -> None:
        b, lanes = self.b, self.lanes
        with self.claimed(self._blocks(M)) as i:
            m, height = self._rows_of(i, M)
            with self.loop(0, height, 1) as row, self.loop(0, K, 2 * lanes) as k:
                source = self.index(b.add(m, row), K, k)
                pair = [self.load(self.vector, x, self.index(half, lanes, source)) for half in range(2)]
                if self.fmt == "bfloat16":
                    pair = [self.pick(pair[0], pair[1], range(odd, 2 * lanes, 2)) for odd in range(2)]
                for half, vector in enumerate(pair):
                    within = self.index(self.index(half, lanes, k), height, self.index(row, lanes))
                    self.store(vector, packed, self.index(m, K, within))

    def _blocks(self, M: ir.Value) -> ir.Value:
        return self.b.udiv(self.b.add(M, I64(self.block - 1)), I64(self.block))

    def _rows_of(self, i: ir.Value, M: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The first row of block `i`, and how many it has."""
        b = self.b
        first, stop = (b.udiv(b.mul(each, M), self._blocks(M)) for each in (i, b.add(i, I64(1))))
        return first, b.sub(stop, first)

    def _band(self, n: ir.Value) -> None:
        """`y[:, n : n + BAND]`."""
        b, job, lanes = self.b, self.job, self.lanes
        with self.loop(0, self.index(job.M, BAND * lanes), lanes) as offset:
            self.store(self.vector(None), self.sums, offset)
        blocks, groups = self._blocks(job.M), b.udiv(job.K, I64(GROUP))
        stretches = b.udiv(self.index(job.K, self.min(job.M, I64(self.block)), STRETCH * 3 // 4), I64(STRETCH))
        stretches = b.select(b.icmp_signed(">", stretches, I64(0)), stretches, I64(1))
        with self.loop(0, stretches, 1) as s:
            start, stop = (self.index(b.udiv(b.mul(each, groups), stretches), GROUP) for each in (s, b.add(s, I64(1))))
            is_last = b.icmp_signed("==", stop, job.K)
            following = b.select(is_last, self.index(self.row_bytes, BAND), self._bytes(stop))
            # The blocks share the prefetch evenly, so that memory is busy all the while.
            share = b.udiv(self._bytes(b.sub(stop, start)), blocks)
            pace = b.udiv(b.add(I64(self._step_bytes - 1), blocks), blocks)
            with self.loop(0, blocks, 1) as i, self.loop(0, I64(BAND), TILE) as tile:
                m, height = self._rows_of(i, job.M)
                for count in range(1, self.block + 1):
                    with b.if_then(b.icmp_signed("==", height, I64(count))):
                        self._block(n, tile, m, count, (start, stop), self.index(i, share, following), pace)
        with self.loop(0, job.M, 1) as m:
            for first in range(0, BAND, lanes):
                M = range(first, min(BAND, first + lanes))
                sums = self.reduce([self.load(self.vector, self.sums, self._sum(m, I64(row))) for row in M])
                sums, column = self.pick(sums, sums, range(len(M))), b.add(n, I64(first))
                if self.fmt == "int8":
                    sums = b.fmul(sums, self.load(sums.type, job.scales, column))
                self.store(sums, job.y, self.index(m, job.N, column))

    def _block(
        self,
        n: ir.Value,
        tile: ir.Value,
        m: ir.Value,
        count: int,
        columns: tuple[ir.Value, ir.Value],
        ahead: ir.Value,
        pace: ir.Value,
    ) -> None:
        """Add these `columns` to the sums of `count` rows from `m` on, and one tile. Each sum has a register."""
        b, job, lanes = self.b, self.job, self.lanes
        weight_rows = [b.add(n, b.add(tile, I64(row))) for row in range(TILE)]
        offsets = [self._sum(b.add(m, I64(i // TILE)), b.add(tile, I64(i % TILE))) for i in range(count * TILE)]
        sums = [self.variable(self.load(self.vector, self.sums, offset)) for offset in offsets]
        cursor = self.variable(ahead)
        with self.loop(*columns, self.step) as k:
            for row in weight_rows:
                self._prefetch(b.add(self._address(row, I64(0)), b.load(cursor)), 0, level=2)
                self._prefetch(self._address(row, k), NEAR, level=1)
            b.store(b.add(b.load(cursor), pace), cursor)
            start = self.index(m, job.K, self.index(k, count))
            for part in range(0, self.step, lanes):
                weights = [self._weights(row, k, part) for row in weight_rows]
                for x_row in range(count):
                    x = self.load(self.vector, job.x, b.add(start, I64(part * count + x_row * lanes)))
                    own = sums[x_row * TILE : (x_row + 1) * TILE]
                    for w, total in zip(weights, own, strict=True):
                        b.store(self.fma(w, x, b.load(total)), total)
                    self._fence([b.load(total) for total in own])
        for total, offset in zip(sums, offsets, strict=True):
            self.store(b.load(total), self.sums, offset)

    def _fence(self, vectors: list[ir.Value]) -> None:
        """These are worked out before any later load. Left alone, LLVM loads early and runs out of registers."""
        kind = ir.FunctionType(ir.VoidType(), [self.vector] * len(vectors))
        self.b.asm(kind, "", "v," * len(vectors) + "~{memory}", vectors, side_effect=True)

    def _sum(self, x_row: ir.Value, weight_row: ir.Value) -> ir.Value:
        return self.index(self.index(x_row, BAND, weight_row), self.lanes)

    def _prefetch(self, base: ir.Value, offset: int, level: int) -> None:
        address = self.b.inttoptr(self.b.add(base, I64(offset)), I8.as_pointer())
        self.b.call(self.prefetch, [address, I32(0), I32(4 - level), I32(1)])  # for reading, the cache's level, data

    def _weights(self, row: ir.Value, k: ir.Value, part: int) -> ir.Value:
        """As float32, the weights of `row` that go with the packed columns from `k + part` on."""
        b, job, ints = self.b, self.job, self.ints

        def load(element: ir.Type, offset: int) -> ir.Value:
            return self.load(ir.VectorType(element, self.lanes), self._address(row, k), offset, 1)

        match self.fmt:
            case "float32":
                return load(F32, 4 * part)
            case "float16":
                return b.fpext(load(ir.HalfType(), 2 * part), self.vector)
            case "bfloat16":
                return self._bfloat16(load(I32, 0), high=part > 0)
            case "int8":
                return b.sitofp(b.sext(load(I8, part), ints), self.vector)
        high, offset = divmod(part, GROUP // 2)
        packed = b.zext(load(I8, offset), ints)
        codes = b.lshr(packed, ints(4)) if high else b.and_(packed, ints(15))
        pair = self.splat(self.load(I32, job.scales, b.udiv(self.index(row, job.K, k), I64(GROUP))))
        return self.fma(b.sitofp(codes, self.vector), self._bfloat16(pair, high=False), self._bfloat16(pair, high=True))

    def _bfloat16(self, pairs: ir.Value, high: bool) -> ir.Value:
        b, ints = self.b, self.ints
        return b.bitcast(b.and_(pairs, ints(-(1 << 16))) if high else b.shl(pairs, ints(16)), self.vector)

    def _address(self, row: ir.Value, k: ir.Value) -> ir.Value:
        return self.b.add(self.job.weight, self.index(row, self.row_bytes, self._bytes(k)))

    @property
    def _step_bytes(self) -> int:
        return self.step * WEIGHT_BITS[self.fmt] // 8

    def _bytes(self, columns: ir.Value) -> ir.Value:
        bits = WEIGHT_BITS[self.fmt]
        return self.b.mul(columns, I64(bits // 8)) if bits >= 8 else self.b.udiv(columns, I64(8 // bits))
