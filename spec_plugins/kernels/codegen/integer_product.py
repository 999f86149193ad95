"""LLVM IR for a product of 8-bit or 4-bit weights with inputs that are rounded to 8 bits, by integer dot products.

Each instruction multiplies four bytes in every lane and adds them to the lane's sum. Eight of them cover a group of 32
columns in each lane, and so a block of `32 * lanes` columns. Only then is the sum converted and scaled. Each group of
each row of `x` has its own scale, so an outlier costs few columns their precision, and no row affects another.

A 4-bit weight's groups are its own, and are transposed into the lanes in registers. An 8-bit weight has one scale for
a row, so a lane's group is whichever columns that lane loads. A ragged last block overlaps the one before it, and `x`
is zero in the overlap.

`pack` multiplies `x` by the layer's input scales, and writes [blocks, M] records of ten vectors: eight of codes, the
scales, and a term with the sums of the codes.
"""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from spec_plugins.kernels.codegen import dots
from spec_plugins.kernels.codegen.emitting import F32, I8, I16, I32, I64, ROUNDER, Value
from spec_plugins.kernels.codegen.row_product import RowProduct
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BAND, GROUP, LINE

STEPS = GROUP // 4
RECORD = STEPS + 2
ROWS = 16  # rows of `x` whose records and sums stay in the first-level cache while a band's tiles pass


def build(cpu: Cpu, fmt: Format, for_experts: bool = False) -> str:
    emitter = _IntegerProduct(cpu, fmt)
    return emitter.source(for_experts)


class _IntegerProduct(RowProduct):
    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu, fmt)
        self.block = GROUP * cpu.lanes
        self.bytes = ir.VectorType(I8, 4 * cpu.lanes)
        self.tile = 1 if cpu.registers == 16 else 3 if fmt == "int8" and cpu.dot != "maddubs" else 2  # weight rows
        if cpu.name.startswith("znver") and cpu.lanes == 8:  # on Zen 3, bands that lie together are a fifth faster
            self.max_streamed = 0

    def pack_row(self, x: Value, packed: Value, m: Value, M: Value, K: Value, input_scales: Value) -> None:
        b = self.b
        lanes = self.lanes
        floats = ir.VectorType(F32, 4 * lanes)
        ints = ir.VectorType(I32, 4 * lanes)
        lane_stride, step_stride = (GROUP, 4) if self.fmt == "int4" else (4, 4 * lanes)
        columns = ints([lane * lane_stride + byte for lane in range(lanes) for byte in range(4)])
        with self.loop(0, self.ceil_div(K, self.block), 1) as block:
            start = self._block_start(block, K)
            peaks = self.variable(ints(None))
            sums = self.variable(ints(None))
            overlap = b.sub(self.index(block, self.block), start)
            with self.loop(0, STEPS, 1) as step:
                offsets = [self.index(lane, lane_stride, self.index(step, step_stride, start)) for lane in range(lanes)]
                values, factors = (
                    self._concat([self.load(ir.VectorType(F32, 4), base, offset) for offset in offsets])
                    for base in (self.index(b.mul(m, K), 4, x), input_scales)
                )
                values = b.bitcast(b.fmul(values, factors), ints)
                first = self._fourfold(self.splat(b.trunc(self.index(step, -step_stride, overlap), I32)))
                values = b.select(b.icmp_signed(">=", columns, first), values, ints(None))
                self.store(values, self.scratch, self.index(step, 4 * lanes))
                # Compared as integers, a NaN is the largest magnitude, so it reaches the scale and the output.
                b.store(self.max(b.load(peaks), b.and_(values, ints(0x7FFFFFFF))), peaks)
            peak = self.fmax(self.vector(1e-20), b.bitcast(reduce(self.max, self._quads(b.load(peaks))), self.vector))
            scale = b.fdiv(peak, self.vector(127.0))
            inverse = self._fourfold(b.fdiv(self.vector(127.0), peak))
            record = self.index(self.index(block, M, m), RECORD * 4 * lanes, packed)
            with self.loop(0, STEPS, 1) as step:
                scaled = b.fmul(self.load(floats, self.scratch, self.index(step, 4 * lanes)), inverse)
                codes = b.trunc(b.bitcast(b.fadd(scaled, floats(ROUNDER)), ints), self.bytes)
                self.store(codes, record, self.index(step, lanes))
                b.store(b.add(b.load(sums), b.sext(codes, ints)), sums)
            total = reduce(b.add, self._quads(b.load(sums)))
            # `term` multiplies a 4-bit group's `low`, or cancels the 128 that makes an 8-bit weight unsigned for VNNI.
            term = b.fmul(b.sitofp(total, self.vector), scale) if self.fmt == "int4" else b.mul(total, self.ints(-128))
            self.store(scale, record, STEPS * lanes)
            self.store(term, record, (STEPS + 1) * lanes)

    def add_band(self, first: Value, height: Value) -> None:
        if self.streams == BAND:
            self._add_blocks(first, height)
            return
        with self.b.if_else(self.is_streamed) as (streamed, together):
            with streamed:
                self._add_streams(first, height)
            with together:
                self._add_blocks(first, height)

    def _add_streams(self, first: Value, height: Value) -> None:
        """Go through whole rows, one of each stream at a time."""
        with self.loop(0, BAND, self.streams) as tile, self.loop(0, self.ceil_div(self.K, self.block), 1) as block:
            band_rows = [self.b.add(tile, I64(row)) for row in range(self.streams)]
            for row in band_rows:
                self.prefetch_stream(self.weight_row(row), self._block_start(block, self.K), self.block)
            self._add_tile(band_rows, block, first, I64(0), height)

    def _add_blocks(self, first: Value, height: Value) -> None:
        """Go through the whole band, a block at a time."""
        b = self.b
        with self.loop(0, self.ceil_div(self.K, self.block), 1) as block, self.loop(0, height, ROWS) as rows:
            following = self.next_column(b.add(self._block_start(block, self.K), I64(self.block)))
            with self.loop(0, BAND, self.tile) as tile:
                band_rows = [b.add(tile, I64(row)) for row in range(self.tile)]
                with b.if_then(b.icmp_signed("==", rows, I64(0))):
                    for row in band_rows:
                        self._prefetch(self.weight_row(row), following)
                self._add_tile(band_rows, block, first, rows, self.min(b.add(rows, I64(ROWS)), height))

    def _add_tile(self, band_rows: Sequence[Value], block: Value, first: Value, start: Value, stop: Value) -> None:
        """Add one block of the rows from `start` to `stop`, in the panel that begins with the row `first` of `x`."""
        weights = [self._weights(self.weight_row(row), self._block_start(block, self.K)) for row in band_rows]
        with self.loop(start, stop, 1) as m:
            record = self.index(self.index(block, self.M, self.b.add(first, m)), RECORD * 4 * self.lanes, self.x)
            self._add_row(record, weights, [self.sum_index(m, row) for row in band_rows])

    def _prefetch(self, row: Value, k: Value) -> None:
        for offset in range(0, self.block * self.format.bits // 8, LINE):
            self.prefetch(self.b.add(self.weight_address(row, k), I64(offset)), level=1)
        if self.fmt == "int4":
            self.prefetch(self._scales_address(row, k), level=1)

    def _add_row(self, record: Value, weights: Sequence[list[Value]], offsets: Sequence[Value]) -> None:
        """Add one block of one row of `x`, times each of a tile's `weights`, to the sums at `offsets`."""
        b = self.b
        lanes = self.lanes
        dot = self.cpu.dot
        is_int8 = self.fmt == "int8"
        is_narrow = dot == "maddubs" and not is_int8  # a group's sums then fit in 16 bits
        initial = ir.VectorType(I16, 2 * lanes)(None) if is_narrow else self.ints(None)
        totals = [self.load(self.ints, record, (STEPS + 1) * lanes) if dot == "vnni" and is_int8 else initial]
        totals *= len(weights)
        for step in range(STEPS):
            x = self.load(self.bytes, record, step * lanes)
            totals = [self._dot(total, w[step], x) for total, w in zip(totals, weights, strict=True)]
            self.fence(totals)
        scale = self.floats(record, STEPS * lanes)
        for total, w, offset in zip(totals, weights, offsets, strict=True):
            total = b.sitofp(dots.add_pairs(self, total) if is_narrow else total, self.vector)
            sums = self.floats(self.scratch, offset)
            if is_int8:
                sums = self.fma(total, scale, sums)
            else:
                lows = self.fma(self.floats(record, (STEPS + 1) * lanes), w[STEPS + 1], sums)
                sums = self.fma(b.fmul(total, scale), w[STEPS], lows)
            self.store(sums, self.scratch, offset)

    def _weights(self, row: Value, k: Value) -> list[Value]:
        """Return the codes of one block of a weight row for each step. For 4 bits, add the groups' scales and lows."""
        b = self.b
        lanes = self.lanes
        address = self.weight_address(row, k)
        if self.fmt == "int8":
            codes = [self.load(self.bytes, address, step * lanes) for step in range(STEPS)]
            return [b.xor(code, self.bytes(-128)) for code in codes] if self.cpu.dot == "vnni" else codes
        words = self._group_words(address)
        nibbles = (b.and_(b.lshr(word, self.ints(shift)), self.ints(0x0F0F0F0F)) for shift in (0, 4) for word in words)
        pairs = self.load(self.ints, self._scales_address(row, k), 0)
        codes = [b.bitcast(nibble, self.bytes) for nibble in nibbles]
        return [*codes, self.bfloat16(pairs, high=False), self.bfloat16(pairs, high=True)]

    def _group_words(self, address: Value) -> list[Value]:
        """Return four vectors for a block of 4-bit codes: each group's first word, its second, and so on."""
        if self.lanes != 8:
            return self._quads(self.load(ir.VectorType(I32, 4 * self.lanes), address, 0))
        # AVX2 shuffles slowly across a register's halves. So load a group into each, and transpose within the halves.
        groups = [self.load(ir.VectorType(I32, 4), address, 4 * group) for group in range(8)]
        rows = [self._concat([groups[group], groups[group + 4]]) for group in range(4)]
        low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
        pairs = [[self.pick(rows[row], rows[row + 1], half) for row in (0, 2)] for half in (low, high)]
        self.fence([*pairs[0], *pairs[1]])
        return [
            self.pick(pair[0], pair[1], half)
            for pair in pairs
            for half in ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15))
        ]

    def _dot(self, total: Value, w: Value, x: Value) -> Value:
        b = self.b
        if self.cpu.dot != "maddubs":
            return dots.add_quads(self, total, w, x)
        if self.fmt == "int4":
            return b.add(total, dots.multiply_pairs(self, w, x))
        return b.add(total, dots.add_pairs(self, dots.multiply_signed_pairs(self, x, w)))

    def _block_start(self, block: Value, K: Value) -> Value:
        return self.min(self.index(block, self.block), self.b.sub(K, I64(self.block)))

    def _scales_address(self, row: Value, k: Value) -> Value:
        return self.index(self.b.udiv(self.index(row, self.K, k), I64(GROUP)), 4, self.scales)

    def _quads(self, wide: Value) -> list[Value]:
        """Return four vectors: the first of every four values, the second, and so on."""
        return [self.pick(wide, wide, range(start, 4 * self.lanes, 4)) for start in range(4)]

    def _fourfold(self, vector: Value) -> Value:
        return self.pick(vector, vector, [index // 4 for index in range(4 * self.lanes)])

    def _concat(self, vectors: list[Value]) -> Value:
        while len(vectors) > 1:
            lanes = range(2 * vectors[0].type.count)
            vectors = [self.pick(*pair, lanes) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]
