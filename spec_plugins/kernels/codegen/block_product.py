"""LLVM IR for a product of a weight in one of ggml's types with inputs that are rounded to 8 bits.

Each lane has a weight row of its own, so no sum crosses lanes. A group of columns is unpacked once, into the scratch
memory, and every row of the panel then passes it: four bytes of that row go to all lanes for each dot product. The sums
are exact integers within a group, so the outputs have the same bits on every instruction set.

`pack` writes a panel as [groups, rows] records: the codes of `GROUP` columns, their scale, and a term for each of the
format's groups among them. That is the codes' sum, to multiply a low, or what cancels the `zero` of unsigned weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from llvmlite import ir

from spec_plugins.kernels.codegen import dots
from spec_plugins.kernels.codegen.block_reader import BlockReader
from spec_plugins.kernels.codegen.emitting import F32, I8, I16, I32, I64, ROUNDER, Number, Value
from spec_plugins.kernels.codegen.product import Product
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import GROUP, LINE, MAX_PANEL, TILE

_SCALE = GROUP // 4  # the word of a record that has the scale; the terms follow it
_STEPS = GROUP // 4  # of a dot product, each over four columns
_VECTORS = 2  # of weight rows, that share each broadcast of an input
_ROW_COUNTS = (4, 3, 2, 1)  # of `x`, that share each load of the weights
_AHEAD = 2048  # bytes by which prefetching leads the end of a block


def build(cpu: Cpu, fmt: str, for_experts: bool = False) -> str:
    return _BlockProduct(cpu, fmt).source(for_experts)


class _BlockProduct(Product):
    def __init__(self, cpu: Cpu, fmt: str) -> None:
        super().__init__(cpu)
        self.format = BLOCK_FORMATS[fmt]
        self.band = max(TILE, _VECTORS * self.lanes)
        self.record_bytes = 4 * (_SCALE + 1 + GROUP // self.format.group)
        # Without VNNI, an int16 holds the sums of so many steps. If not even one, the weights stay signed, as on Arm.
        self.narrow_steps = 0x7FFF // (2 * 127 * self.format.max_code)
        self.is_signed = cpu.is_arm or (cpu.dot == "maddubs" and not self.narrow_steps)
        largest_sum = self.format.zero * 127 * self.format.group // 2  # in an int16, with its term
        assert largest_sum <= 0x7FFF or not self.narrow_steps

    def weight_bytes(self, count: Value) -> Value:
        return self.index(self.b.udiv(count, I64(self.format.columns)), self.format.block_bytes)

    def pack_row(self, x: Value, packed: Value, m: Value, M: Value, K: Value, input_scales: Value) -> None:
        b = self.b
        floats = ir.VectorType(F32, GROUP)
        ints = ir.VectorType(I32, GROUP)
        first, height = self.part_with(m, self.panels(M), M)
        with self.loop(0, b.udiv(K, I64(GROUP)), 1) as group:
            values = self.load(floats, x, self.index(m, K, self.index(group, GROUP)))
            # Compared as integers, a NaN is the largest magnitude, so it reaches the scale and the output.
            magnitudes = b.and_(b.bitcast(values, ints), ints(0x7FFFFFFF))
            peak = self.fmax(F32(1e-20), b.bitcast(self._across("smax", magnitudes), F32))
            inverse = b.insert_element(floats(None), b.fdiv(F32(127.0), peak), I32(0))
            scaled = b.fmul(values, self.pick(inverse, inverse, [0] * GROUP))
            codes = b.trunc(b.bitcast(b.fadd(scaled, floats(ROUNDER)), ints), ir.VectorType(I8, GROUP))
            record = self.index(b.sub(m, first), self.record_bytes, self._records(packed, first, height, K, group))
            self.store(codes, record, 0)
            self.store(b.fmul(peak, F32(1 / 127)), record, _SCALE)
            for index in range(GROUP // self.format.group):
                self.store(self._term(b.sext(codes, ints), index), record, _SCALE + 1 + index)

    def _term(self, codes: Value, index: int) -> Value:
        """Where products are summed in int16s, each of a lane's two has a term of its own."""
        b = self.b
        fmt = self.format
        columns = range(index * fmt.group, (index + 1) * fmt.group)
        if not (fmt.zero and self.cpu.dot == "maddubs"):
            total = self._across("add", self.pick(codes, codes, columns))
            return b.mul(total, I32(-fmt.zero)) if fmt.zero else b.sitofp(total, F32)
        halves = ([column for column in columns if column // 2 % 2 == half] for half in (0, 1))
        low, high = (b.mul(self._across("add", self.pick(codes, codes, half)), I32(-fmt.zero)) for half in halves)
        return b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))

    def multiply(self, y: Value, panel: Value, band: Value) -> None:
        b = self.b
        fmt = self.format
        first, height = self.part(panel, self.panels(self.M), self.M)
        with self.loop(0, self.index(height, self.band), self.lanes) as offset:
            self.store(self.vector(None), self.scratch, offset)
        with self.loop(0, self.K, fmt.columns) as k, self.loop(0, self.band, _VECTORS * self.lanes) as band_row:
            blocks = [self._block(band, b.add(band_row, I64(vector * self.lanes)), k) for vector in range(_VECTORS)]
            with self.loop(0, fmt.columns, GROUP) as column:
                for block in blocks[:: TILE // self.lanes]:
                    self._prefetch(block, column)
                # Only the unpacking has code for each column, so that the whole loop fits the CPU's decoded cache.
                for start in self.cases(column, range(0, fmt.columns, GROUP)):
                    self._unpack(blocks, start)
                group = b.udiv(b.add(k, column), I64(GROUP))
                self._pass_rows(self._records(self.x, first, height, self.K, group), height, band_row)
        with self.loop(0, height, 1) as m, self.loop(0, self.band, TILE) as band_row:
            outputs = self.index(self.index(b.add(first, m), self.N), 4, y)
            self._store_tile(self._sums(m, band_row), outputs, self._first_row(band, band_row))

    def _prefetch(self, block: BlockReader, column: Value) -> None:
        """Fetch the share of a later block that `GROUP` columns are of this one. A block is not read in order."""
        block_bytes = TILE * self.format.block_bytes
        share = block_bytes * GROUP // self.format.columns
        start = self.index(self.b.udiv(column, I64(GROUP)), share, self.b.add(block.address, I64(block_bytes + _AHEAD)))
        for offset in range(0, share, LINE):
            self.prefetch(self.b.add(start, I64(offset)), level=1)

    def _unpack(self, blocks: Sequence[BlockReader], column: int) -> None:
        size = self.format.group
        for vector, block in enumerate(blocks):
            for step in range(_STEPS):
                self.store(block.codes(column + 4 * step, self.is_signed), *self._unpacked(step, vector))
            for index in range(GROUP // size):
                for slot, value in enumerate(self.format.scales(block, column // size + index), _STEPS + 2 * index):
                    if value is not None:
                        self.store(value, *self._unpacked(slot, vector))
        self.fence([])  # or LLVM would hold them in registers, and spill those

    def _pass_rows(self, records: Value, height: Value, band_row: Value) -> None:
        """Add one record of each row of the panel to its sums."""
        for m, count in self.runs(height, _ROW_COUNTS):
            own = [self.index(self.b.add(m, I64(row)), self.record_bytes, records) for row in range(count)]
            for index in range(GROUP // self.format.group):
                self._add_group(self._dot_products(own, index), own, index, self._sums(m, band_row))

    def _dot_products(self, records: Sequence[Value], index: int) -> list[list[Value]]:
        """Return int32 vectors [rows, vectors], for the format's group with this `index` in the `records`."""
        b = self.b
        steps = range(index * self.format.group // 4, (index + 1) * self.format.group // 4)
        has_term = self.format.zero and not self.is_signed
        terms = [self._broadcast(I32, record, _SCALE + 1 + index) if has_term else self.ints(0) for record in records]
        if self.cpu.dot != "maddubs":
            totals = [[term] * _VECTORS for term in terms]
            self._accumulate(totals, records, steps, partial(dots.add_quads, self))
            return totals
        totals = [[self.ints(0)] * _VECTORS for _ in records]
        # A term centres the weights, and their whole sum then fits an int16, even if a partial one wraps around.
        run = len(steps) if has_term else max(1, self.narrow_steps)
        for start in range(0, len(steps), run):
            pairs = [[b.bitcast(term, ir.VectorType(I16, 2 * self.lanes))] * _VECTORS for term in terms]
            self._accumulate(pairs, records, steps[start : start + run], self._add_pairs)
            for row, vector in product(range(len(records)), range(_VECTORS)):
                totals[row][vector] = b.add(totals[row][vector], dots.add_pairs(self, pairs[row][vector]))
        return totals

    def _accumulate(
        self, totals: list[list[Value]], records: Sequence[Value], steps: range, add: Callable[..., Value]
    ) -> None:
        as_bytes = ir.VectorType(I8, 4 * self.lanes)
        for step in steps:
            codes = [self.load(as_bytes, *self._unpacked(step, vector)) for vector in range(_VECTORS)]
            for row, record in enumerate(records):
                x = self.b.bitcast(self._broadcast(I32, record, step), as_bytes)
                totals[row] = [add(total, w, x) for total, w in zip(totals[row], codes, strict=True)]
                self.fence(totals[row])

    def _add_pairs(self, total: Value, w: Value, x: Value) -> Value:
        multiply = dots.multiply_signed_pairs if self.is_signed else dots.multiply_pairs
        return self.b.add(total, multiply(self, w, x))

    def _add_group(self, integers: list[list[Value]], records: Sequence[Value], index: int, sums: Value) -> None:
        b = self.b
        scales = [self.floats(*self._unpacked(_STEPS + 2 * index, vector)) for vector in range(_VECTORS)]
        lows = [self.floats(*self._unpacked(_STEPS + 2 * index + 1, vector)) for vector in range(_VECTORS)]
        for row, record in enumerate(records):
            for vector, dot in enumerate(integers[row]):
                term = b.fmul(b.sitofp(dot, self.vector), scales[vector])
                if not self.format.zero:
                    term = self.fma(lows[vector], self._broadcast(F32, record, _SCALE + 1 + index), term)
                offset = row * self.band + vector * self.lanes
                total = self.fma(term, self._broadcast(F32, record, _SCALE), self.floats(sums, offset))
                self.store(total, sums, offset)

    def _unpacked(self, slot: int, vector: int) -> tuple[Value, int]:
        """Return where a vector lies, after the sums: the codes of each step, then each group's scale and low."""
        return self.scratch, MAX_PANEL * self.band + (slot * _VECTORS + vector) * self.lanes

    def _store_tile(self, sums: Value, outputs: Value, first_row: Value) -> None:
        """The last tile may have rows past the end of the weight."""
        b = self.b
        num_left = b.sub(self.N, first_row)
        with b.if_else(b.icmp_signed(">=", num_left, I64(TILE))) as (whole, ragged):
            with whole:
                self.store(self.load(ir.VectorType(F32, TILE), sums, 0), outputs, first_row)
            with ragged, self.loop(0, num_left, 1) as row:
                self.store(self.load(F32, sums, row), outputs, b.add(first_row, row))

    def _first_row(self, band: Value, band_row: Value) -> Value:
        """Return that of the tile with this row of the band. Past the end of the weight, its last tile is repeated.

        A band's tiles lie far apart, so that each is followed in memory by the next band's.
        """
        b = self.b
        tile = self.index(b.udiv(band_row, I64(TILE)), self.ceil_div(self.N, self.band), band)
        return self.index(self.min(tile, b.udiv(b.sub(self.N, I64(1)), I64(TILE))), TILE)

    def _block(self, band: Value, band_row: Value, k: Value) -> BlockReader:
        tile = self.index(self._first_row(band, band_row), self.weight_bytes(self.K), self.weight)
        address = self.index(self.weight_bytes(k), TILE, tile)
        return BlockReader(self, self.format, address, self.b.urem(band_row, I64(TILE)))

    def _records(self, packed: Value, first: Value, height: Value, K: Value, group: Value) -> Value:
        """Return the address of a group's records, in the panel of `height` rows from `first` on."""
        earlier = self.index(first, self.b.udiv(K, I64(GROUP)), self.b.mul(group, height))
        return self.index(earlier, self.record_bytes, packed)

    def _sums(self, m: Value, band_row: Number) -> Value:
        """The sums lie in the scratch memory, as [panel, band]."""
        return self.index(self.index(m, self.band, band_row), 4, self.scratch)

    def _broadcast(self, kind: ir.Type, record: Value, word: int) -> Value:
        return self.splat(self.load(kind, record, word))

    def _across(self, operation: str, ints: Value) -> Value:
        return self.call(f"llvm.vector.reduce.{operation}.v{ints.type.count}i32", I32, ints)
