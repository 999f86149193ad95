"""LLVM IR for a product in float32, whatever the weight's format.

The kernel multiplies a tile of weight rows with a block of rows of `x`, and keeps their sums in registers. A band of
tiles goes through a stretch of columns at a time, while the next stretch is prefetched. For a few
blocks the weights are widened in registers. For many they are staged: widened once, into the scratch memory.

`pack` lays a panel out as [stretch, block, vector of columns, row]. For bfloat16 it also parts even columns from odd
ones, since one shift or one mask then widens half of a load of weights.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import I8, I32, I64, Value
from spec_plugins.kernels.codegen.row_product import RowProduct
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BAND, GROUP, LINE, MAX_PANEL, MAX_STRETCH

MAX_DIRECT = 28  # rows of `x`, past which weights are staged
NEAR = 192  # bytes by which weights are fetched ahead into the first-level cache
_WHOLE_ROW = 1 << 40


class _Tiling(NamedTuple):
    tile: int  # weight rows
    blocks: range  # the numbers of rows of `x` that a block may have
    stretch: int  # columns
    is_staged: bool = False


class _Block(NamedTuple):
    """One block of rows of `x`, in one stretch."""

    address: Value
    first: Value  # in its panel
    rows: int
    start: Value
    stop: Value
    prefetch_from: Value  # the byte of each weight row at which its share of the next stretch starts
    prefetch_pace: Value  # in bytes for each turn of the inner loop


def build(cpu: Cpu, fmt: Format, for_experts: bool = False) -> str:
    emitter = FloatProduct(cpu, fmt)
    return emitter.source(for_experts)


class FloatProduct(RowProduct):
    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu, fmt)
        most = self.format.max_direct_rows(cpu.registers)
        self.direct = _Tiling(3, range(1, most + 1), MAX_STRETCH)
        self.streamed = _Tiling(2, range(1, self.max_streamed + 1), _WHOLE_ROW)  # for two streams only
        self.staged = _Tiling(3 * cpu.registers // 16, range(3, 5), MAX_STRETCH // (1 + (cpu.lanes < 16)), True)
        self.step = self.format.step(cpu.lanes)
        self.packing_step = 2 * cpu.lanes
        self.max_direct = MAX_DIRECT

    def pack_row(self, x: Value, packed: Value, m: Value, M: Value, K: Value, input_scales: Value) -> None:
        b = self.b
        lanes = self.lanes
        panel, height = self.part_with(m, self.panels(M), M)
        for tiling in self._tilings(height):
            first, rows = self.part_with(b.sub(m, panel), self.ceil_div(height, tiling.blocks[-1]), height)
            row = b.sub(m, b.add(panel, first))
            with self.loop(0, K, tiling.stretch) as start:
                length = self.min(I64(tiling.stretch), b.sub(K, start))
                block = self.index(panel, K, self.index(start, height, b.mul(first, length)))
                with self.loop(0, length, self.packing_step) as k:
                    for part, vector in enumerate(self._inputs(x, self.index(m, K, b.add(start, k)))):
                        within = self.index(self.index(part, lanes, k), rows, self.index(row, lanes))
                        self.store(vector, packed, b.add(block, within))

    def _inputs(self, x: Value, source: Value) -> list[Value]:
        """Return the vectors of `packing_step` columns."""
        pair = [self.floats(x, self.index(half, self.lanes, source)) for half in range(2)]
        if self.fmt == "bfloat16":
            return [self.pick(pair[0], pair[1], range(odd, 2 * self.lanes, 2)) for odd in range(2)]
        return pair

    def add_band(self, first: Value, height: Value) -> None:
        b = self.b
        K = self.K
        for tiling in self._tilings(height):
            blocks = self.ceil_div(height, tiling.blocks[-1])
            with self.loop(0, K, tiling.stretch) as start:
                stop = self.min(b.add(start, I64(tiling.stretch)), K)
                if tiling.is_staged:
                    self._stage(start, stop)
                # The blocks share the prefetch evenly, so that memory is busy all the while.
                length = b.sub(stop, start)
                following = self.weight_bytes(self.next_column(stop))
                share = b.udiv(self.weight_bytes(length), blocks)
                pace = self.ceil_div(self.weight_bytes(I64(self.step)), blocks)
                with self.loop(0, blocks, 1) as i:
                    m, count = self.part(i, blocks, height)
                    address = self.index(self.index(first, K, self.index(start, height, b.mul(m, length))), 4, self.x)
                    if tiling.is_staged:
                        self._prefetch_band(following, tiling.stretch, i, blocks)
                    for rows in tiling.blocks:
                        block = _Block(address, m, rows, start, stop, self.index(i, share, following), pace)
                        with b.if_then(b.icmp_signed("==", count, I64(rows))), self.loop(0, BAND, tiling.tile) as tile:
                            self._add_tile(tiling, tile, block)

    def _tilings(self, height: Value) -> Iterator[_Tiling]:
        """Yield each tiling, while the builder is inside the branch that selects it by the panel's `height`."""
        b = self.b
        limits = [(self.streamed, self.max_streamed)] if self.streams == self.streamed.tile else []
        lowest = 0
        for tiling, highest in (*limits, (self.direct, self.max_direct), (self.staged, MAX_PANEL)):
            if highest > lowest:
                with b.if_then(
                    b.and_(b.icmp_signed(">", height, I64(lowest)), b.icmp_signed("<=", height, I64(highest)))
                ):
                    yield tiling
            lowest = highest

    def _stage(self, start: Value, stop: Value) -> None:
        with self.loop(0, BAND, 1) as row, self.loop(start, stop, self.step) as k:
            for part in range(0, self.step, self.lanes):
                weights = self.format.widen(self, self.weight_row(row), k, part)
                self.store(weights, self.scratch, self._staged_index(row, self.b.sub(k, start), part))

    def _prefetch_band(self, first_byte: Value, columns: int, part: Value, parts: Value) -> None:
        """Prefetch one part of so many `columns` of the band."""
        b = self.b
        lines = I64(columns * self.format.bits // 8 // LINE)
        first, count = self.part(part, parts, self.index(lines, BAND))
        with self.loop(first, b.add(first, count), 1) as line:
            row = self.weight_address(self.weight_row(b.udiv(line, lines)), 0)
            self.prefetch(self.index(b.urem(line, lines), LINE, b.add(row, first_byte)), level=2)

    def _staged_index(self, band_row: Value, column: Value, part: int) -> Value:
        """Staged weights lie after the sums, as [vector of columns, BAND]."""
        after_sums = self.index(band_row, self.lanes, MAX_PANEL * BAND * self.lanes)
        return self.index(self.b.add(column, I64(part)), BAND, after_sums)

    def _add_tile(self, tiling: _Tiling, first_row: Value, block: _Block) -> None:
        """Add the block's columns to its sums with one tile of the band."""
        b = self.b
        lanes = self.lanes
        tile = tiling.tile
        band_rows = [b.add(first_row, I64(row)) for row in range(tile)]
        weight_rows = list(map(self.weight_row, band_rows))
        stored = self.index(self.sum_index(block.first, first_row), 4, self.scratch)
        offsets = [self.sum_index(m, row) for m in range(block.rows) for row in range(tile)]
        sums = [self.variable(self.floats(stored, offset)) for offset in offsets]
        with self.loop(0, b.sub(block.stop, block.start), self.step) as column:
            k = b.add(block.start, column)
            inputs = self.index(column, 4 * block.rows, block.address)
            if tiling.is_staged:
                self._prefetch_next_block(block, column, first_row, tile)
            elif tiling is self.streamed:
                for row in weight_rows:
                    self.prefetch_stream(row, k, self.step)
            else:
                ahead = self.index(b.udiv(column, I64(self.step)), block.prefetch_pace, block.prefetch_from)
                for row in weight_rows:
                    self.prefetch(b.add(self.weight_address(row, 0), ahead), level=2)
                    self.prefetch(b.add(self.weight_address(row, k), I64(NEAR)), level=1)
            for part in range(0, self.step, lanes):
                if tiling.is_staged:
                    weights = [self.floats(self.scratch, self._staged_index(row, column, part)) for row in band_rows]
                else:
                    weights = [self.format.widen(self, row, k, part) for row in weight_rows]
                for m in range(block.rows):
                    x = self.floats(inputs, part * block.rows + m * lanes)
                    row_sums = sums[m * tile :][:tile]
                    for w, total in zip(weights, row_sums, strict=True):
                        b.store(self.fma(w, x, b.load(total)), total)
                    self.fence([b.load(total) for total in row_sums])
        for total, offset in zip(sums, offsets, strict=True):
            self.store(b.load(total), stored, offset)

    def _prefetch_next_block(self, block: _Block, column: Value, first_row: Value, tile: int) -> None:
        """Each of the band's tiles prefetches its share, at the pace at which it goes through this block."""
        b = self.b
        share = 4 * block.rows * tile // BAND  # bytes for each column
        earlier_tiles = b.udiv(b.add(first_row, I64(BAND)), I64(tile))  # with those that span this block
        start = self.index(self.index(earlier_tiles, b.sub(block.stop, block.start), column), share, block.address)
        for offset in range(0, share * self.step, LINE):
            self.prefetch(b.add(start, I64(offset)), level=1)

    def load_bytes(self, address: Value, offset: int) -> Value:
        """Load a byte for each lane."""
        return self.load(ir.VectorType(I8, self.lanes), address, offset, 1)

    def group_word(self, row: Value, k: Value) -> Value:
        """Load into every lane the 32 bits that the scales have for the group of columns with `k`."""
        return self.splat(self.load(I32, self.scales, self.b.udiv(self.index(row, self.K, k), I64(GROUP))))
