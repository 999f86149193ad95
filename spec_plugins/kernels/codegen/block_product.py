"""LLVM IR for a product of a weight in one of ggml's types with inputs that are rounded to 8 bits.

Each lane has a weight row of its own, so no sum crosses lanes. A group of columns is unpacked once, into registers, and
every row of the panel then passes it: four bytes of that row go to all lanes for each dot product. The sums are exact
integers within a group, so the outputs have the same bits on every instruction set.

`pack` writes a panel as [groups, rows] records: the codes of `GROUP` columns, their scale, and a term for each of the
format's groups among them. That is the codes' sum, to multiply a low, or what cancels the `zero` of unsigned weights.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from spec_plugins.kernels.codegen import dots
from spec_plugins.kernels.codegen.block_reader import BlockReader
from spec_plugins.kernels.codegen.emitting import F32, I8, I32, I64, ROUNDER, Number, Value
from spec_plugins.kernels.codegen.product import Product
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import GROUP, LINE, TILE

_SCALE = GROUP // 4  # the word of a record that has the scale; the terms follow it
_AHEAD = 8192  # bytes by which prefetching leads, in all of a band's tiles together


class _Group(NamedTuple):
    """The unpacked weights of one of the format's groups, for one vector of rows."""

    codes: list[Value]  # for each four columns
    scale: Value
    low: Value | None


def build(cpu: Cpu, fmt: str, for_experts: bool = False) -> str:
    return _BlockProduct(cpu, fmt).source(for_experts)


class _BlockProduct(Product):
    def __init__(self, cpu: Cpu, fmt: str) -> None:
        super().__init__(cpu)
        self.format = BLOCK_FORMATS[fmt]
        self.band = TILE * (2 if cpu.prefers_two_streams else 4)
        self.record_bytes = 4 * (_SCALE + 1 + GROUP // self.format.group)
        # The products whose sums of pairs an int16 holds. With none, x86 multiplies signed weights as Arm does.
        self.narrow_steps = 0x7FFF // (2 * 127 * self.format.max_code)
        self.is_signed = cpu.is_arm or (cpu.dot == "maddubs" and not self.narrow_steps)
        self.vectors = cpu.registers // 16  # of weight rows, that are in registers together
        self.row_counts = (1,) if cpu.dot == "maddubs" else (3, 1)  # of `x`, that pass them together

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
            wide = b.sext(codes, ints)
            for index, start in enumerate(range(0, GROUP, self.format.group)):
                total = self._across("add", self.pick(wide, wide, range(start, start + self.format.group)))
                term = b.mul(total, I32(-self.format.zero)) if self.format.zero else b.sitofp(total, F32)
                self.store(term, record, _SCALE + 1 + index)

    def multiply(self, y: Value, panel: Value, band: Value) -> None:
        b = self.b
        fmt = self.format
        first, height = self.part(panel, self.panels(self.M), self.M)
        with self.loop(0, self.index(height, self.band), self.lanes) as offset:
            self.store(self.vector(None), self.scratch, offset)
        with self.loop(0, self.K, fmt.columns) as k, self.loop(0, self.band, self.vectors * self.lanes) as band_row:
            band_rows = [b.add(band_row, I64(vector * self.lanes)) for vector in range(self.vectors)]
            blocks = [self._block(band, row, k) for row in band_rows]
            for column in range(0, fmt.columns, GROUP):
                self._prefetch(blocks, column)
                weights = [self._unpack(block, column) for block in blocks]
                group = b.udiv(b.add(k, I64(column)), I64(GROUP))
                self._pass_rows(weights, self._records(self.x, first, height, self.K, group), height, band_row)
        with self.loop(0, height, 1) as m, self.loop(0, self.band, TILE) as band_row:
            outputs = self.index(self.index(b.add(first, m), self.N), 4, y)
            self._store_tile(self._sums(m, band_row), outputs, self._first_row(band, band_row))

    def _pass_rows(self, weights: Sequence[list[_Group]], records: Value, height: Value, band_row: Value) -> None:
        """Add one record of each row of the panel to its sums."""
        b = self.b
        row = self.variable(I64(0))
        for count in self.row_counts:
            last = b.sub(height, I64(count))
            with self.repeat(lambda: b.icmp_signed("<=", b.load(row), last)):  # noqa: B023
                m = b.load(row)
                self._add_rows(weights, self.index(m, self.record_bytes, records), self._sums(m, band_row), count)
                b.store(b.add(m, I64(count)), row)

    def _add_rows(self, weights: Sequence[list[_Group]], first_record: Value, sums: Value, count: int) -> None:
        b = self.b
        records = [b.add(first_record, I64(row * self.record_bytes)) for row in range(count)]
        places = [(row, vector) for row in range(count) for vector in range(self.vectors)]
        products: dict[tuple[int, int], Value] = {}
        for index, groups in enumerate(zip(*weights, strict=True)):
            integers = self._dot_products(groups, records, index)
            for row, vector in places:
                _, scale, low = groups[vector]
                dot = b.sitofp(integers[row][vector], self.vector)
                product = self.fma(dot, scale, products[row, vector]) if index else b.fmul(dot, scale)
                if low is not None:
                    product = self.fma(low, self._broadcast(F32, records[row], _SCALE + 1 + index), product)
                products[row, vector] = product
        for row, vector in places:
            offset = row * self.band + vector * self.lanes
            scale = self._broadcast(F32, records[row], _SCALE)
            self.store(self.fma(products[row, vector], scale, self.floats(sums, offset)), sums, offset)

    def _dot_products(self, groups: Sequence[_Group], records: Sequence[Value], index: int) -> list[list[Value]]:
        """Return int32 vectors [rows, vectors], for the group with this `index` in the `records`."""
        b = self.b
        steps = self.format.group // 4
        has_term = self.format.zero and not self.is_signed
        terms = [
            self._broadcast(I32, record, _SCALE + 1 + index) if has_term else self.ints(None) for record in records
        ]
        totals = [[term] * self.vectors for term in terms]
        is_narrow = self.cpu.dot == "maddubs"
        run = min(steps, max(1, self.narrow_steps)) if is_narrow else 1
        for start in range(0, steps, run):
            span = slice(start, start + run)
            for record, own in zip(records, totals, strict=True):
                inputs = [self._broadcast(I32, record, index * steps + step) for step in range(steps)[span]]
                for vector, group in enumerate(groups):
                    pairs = [(w, b.bitcast(x, w.type)) for w, x in zip(group.codes[span], inputs, strict=True)]
                    if is_narrow:
                        multiply = dots.multiply_signed_pairs if self.is_signed else dots.multiply_pairs
                        narrow = reduce(b.add, [multiply(self, w, x) for w, x in pairs])
                        own[vector] = b.add(own[vector], dots.add_pairs(self, narrow))
                    else:
                        own[vector] = dots.add_quads(self, own[vector], *pairs[0])
                self.fence(own)
        return totals

    def _unpack(self, block: BlockReader, column: int) -> list[_Group]:
        size = self.format.group
        groups = []
        for start in range(column, column + GROUP, size):
            codes = [block.codes(k, self.is_signed) for k in range(start, start + size, 4)]
            groups.append(_Group(codes, *self.format.scales(block, start // size)))
        return groups

    def _prefetch(self, blocks: Sequence[BlockReader], column: int) -> None:
        """Fetch the share of a later block that `GROUP` columns are of this one."""
        share = TILE * self.format.block_bytes * GROUP // self.format.columns
        start = _AHEAD * TILE // self.band + column // GROUP * share
        for block in blocks[:: TILE // self.lanes]:
            for offset in range(start, start + share, LINE):
                self.prefetch(self.b.add(block.address, I64(offset)), level=1)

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
