"""LLVM IR for a product in float32, whatever the weight's format.

The kernel takes a tile of weight rows, widens them in registers, and multiplies them with a block of rows of `x`. A
band of tiles goes through a stretch of columns at a time, so that the block stays in the first-level cache, while the
next stretch is prefetched.

`pack` lays `x` out in those blocks, each interleaved a vector at a time. For bfloat16 it also parts even columns from
odd ones, since one shift or one mask then widens half of a load of weights.
"""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import I8, I32, I64, Value
from spec_plugins.kernels.codegen.product import Product
from spec_plugins.kernels.formats import BAND, GROUP, WEIGHT_BITS, Format
from spec_plugins.kernels.native import Cpu

TILE = 3  # weight rows
NEAR = 192  # bytes by which weights are fetched ahead into the first-level cache
STRETCH = 4096  # floats of `x`, over all rows of a block


def build(cpu: Cpu, fmt: Format) -> str:
    emitter = _FloatProduct(cpu, fmt)
    return emitter.operators(emitter.pack, emitter.product)


class _FloatProduct(Product):
    input_bytes = 4

    def __init__(self, cpu: Cpu, fmt: Format) -> None:
        super().__init__(cpu, fmt)
        self.block = (
            5 * cpu.registers // 32 if fmt == "int4" else cpu.registers // 4
        )  # rows of `x` with sums in registers
        # The columns of one turn of the inner loop.
        self.step = {"int4": GROUP, "float32": max(8, cpu.lanes)}.get(fmt, max(16, 2 * cpu.lanes))

    def pack(self, x: Value, packed: Value, M: Value, K: Value, input_scales: Value) -> None:
        b, lanes = self.b, self.lanes
        with self.claimed(M) as m:
            panel, panel_height = self._part_with(m, self.panels(M, K), M)
            first, height = self._part_with(b.sub(m, panel), self.ceil_div(panel_height, self.block), panel_height)
            first = b.add(panel, first)
            with self.loop(0, K, 2 * lanes) as k:
                pair = [self.floats(x, self.index(m, K, self.index(half, lanes, k))) for half in range(2)]
                if self.fmt == "bfloat16":
                    pair = [self.pick(pair[0], pair[1], range(odd, 2 * lanes, 2)) for odd in range(2)]
                for half, vector in enumerate(pair):
                    within = self.index(self.index(half, lanes, k), height, self.index(b.sub(m, first), lanes))
                    self.store(vector, packed, self.index(first, K, within))

    def add_band(self, n: Value, first: Value, height: Value) -> None:
        b, K = self.b, self.K
        blocks, groups = self.ceil_div(height, self.block), b.udiv(K, I64(GROUP))
        stretches = b.udiv(self.index(K, self.min(height, I64(self.block)), STRETCH * 3 // 4), I64(STRETCH))
        stretches = self.max(stretches, I64(1))
        with self.loop(0, stretches, 1) as s:
            start, length = (self.index(each, GROUP) for each in self.part(s, stretches, groups))
            stop = b.add(start, length)
            following = self.weight_bytes(b.select(b.icmp_signed("==", stop, K), self.index(K, BAND), stop))
            # The blocks share the prefetch evenly, so that memory is busy all the while.
            share = b.udiv(self.weight_bytes(length), blocks)
            pace = self.ceil_div(I64(self.step * WEIGHT_BITS[self.fmt] // 8), blocks)
            with self.loop(0, blocks, 1) as i:
                (m, rows), ahead = self.part(i, blocks, height), (self.index(i, share, following), pace)
                for count in range(1, self.block + 1):
                    with b.if_then(b.icmp_signed("==", rows, I64(count))), self.loop(0, BAND, TILE) as tile:
                        self._add_tile((n, tile), (first, m), count, (start, stop), ahead)

    def _part_with(self, item: Value, parts: Value, total: Value) -> tuple[Value, Value]:
        """Return the start and the length of the `part` that holds `item`."""
        return self.part(self.b.udiv(self.index(item, parts, self.b.sub(parts, I64(1))), total), parts, total)

    def _add_tile(
        self, tile: tuple[Value, ...], block: tuple[Value, ...], count: int, columns: tuple[Value, ...], ahead: tuple
    ) -> None:
        """Add these `columns` to the sums of one tile and `count` rows of `x`. Each sum has a register.

        `tile` and `block` are the first row of the band and of the panel, each with an offset from it. `ahead` is where
        to prefetch in each weight row, and how far to move on in each turn.
        """
        b, lanes = self.b, self.lanes
        weight_rows = [b.add(b.add(*tile), I64(row)) for row in range(TILE)]
        starts = [self.weight_address(row, 0) for row in weight_rows]
        offsets = [
            self.sum_index(b.add(block[1], I64(m)), b.add(tile[1], I64(row)))
            for m in range(count)
            for row in range(TILE)
        ]
        sums = [self.variable(self.floats(self.scratch, offset)) for offset in offsets]
        cursor = self.variable(ahead[0])
        with self.loop(columns[0], columns[1], self.step) as k:
            addresses = [b.add(start, self.weight_bytes(k)) for start in starts]
            for start, address in zip(starts, addresses, strict=True):
                self.prefetch(b.add(start, b.load(cursor)), level=2)
                self.prefetch(b.add(address, I64(NEAR)), level=1)
            b.store(b.add(b.load(cursor), ahead[1]), cursor)
            inputs = self.index(b.add(*block), self.K, self.index(k, count))
            for part in range(0, self.step, lanes):
                weights = [self._weights(*each, k, part) for each in zip(weight_rows, addresses, strict=True)]
                for m in range(count):
                    x, own = self.floats(self.x, b.add(inputs, I64(part * count + m * lanes))), sums[m * TILE :][:TILE]
                    for w, total in zip(weights, own, strict=True):
                        b.store(self.fma(w, x, b.load(total)), total)
                    self.fence([b.load(total) for total in own])
        for total, offset in zip(sums, offsets, strict=True):
            self.store(b.load(total), self.scratch, offset)

    def _weights(self, row: Value, address: Value, k: Value, part: int) -> Value:
        """As float32, the weights of `row` that go with the packed columns from `k + part` on. `address` is at `k`."""
        b, ints, lanes, codes = self.b, self.ints, self.lanes, ir.VectorType(I8, self.lanes)
        if self.fmt in ("float32", "float16"):
            return self.floats(address, part, self.fmt)
        if self.fmt == "bfloat16":
            return self.bfloat16(self.load(ints, address, part // (2 * lanes) * lanes), high=bool(part // lanes % 2))
        if self.fmt == "int8":
            return b.sitofp(b.sext(self.load(codes, address, part, 1), ints), self.vector)
        high, offset = divmod(part, GROUP // 2)
        packed = b.zext(self.load(codes, address, offset, 1), ints)
        nibbles = b.lshr(packed, ints(4)) if high else b.and_(packed, ints(15))
        pair = self.splat(self.load(I32, self.scales, b.udiv(self.index(row, self.K, k), I64(GROUP))))
        return self.fma(b.sitofp(nibbles, self.vector), self.bfloat16(pair, high=False), self.bfloat16(pair, high=True))
