"""LLVM IR that reads rows of a weight in one of ggml's types as floats, as an embedding does."""

from llvmlite import ir

from spec_plugins.kernels.codegen.block_reader import BlockReader
from spec_plugins.kernels.codegen.emitting import F32, I8, I64, Emitter, Value
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import TILE


def build(cpu: Cpu, fmt: str) -> str:
    emitter = _BlockRows(cpu, fmt)
    return emitter.operators(emitter.rows)


class _BlockRows(Emitter):
    def __init__(self, cpu: Cpu, fmt: str) -> None:
        super().__init__(cpu)
        self.format = BLOCK_FORMATS[fmt]

    def rows(self, tiles: Value, indices: Value, y: Value, M: Value, num_blocks: Value, T: Value) -> None:
        """`indices` is int64 [M], and `y` is float32 [M, K]."""
        b = self.b
        fmt = self.format
        with self.claimed(M, T) as m, self.loop(0, num_blocks, 1) as index:
            row = self.integer(indices, m)
            address = self.index(self.index(b.udiv(row, I64(TILE)), num_blocks, index), TILE * fmt.block_bytes, tiles)
            lane = b.urem(row, I64(self.lanes))
            block = BlockReader(self, fmt, address, b.sub(b.urem(row, I64(TILE)), lane))
            outputs = self.index(self.index(m, num_blocks, index), 4 * fmt.columns, y)
            for start in range(0, fmt.columns, fmt.group):
                scale, low = fmt.scales(block, start // fmt.group)
                scale = self._spread_lane(scale, lane)
                low = None if low is None else self._spread_lane(low, lane)
                for column in range(start, start + fmt.group, 4):
                    codes = self._lane(block.codes(column, is_signed=True), lane, ir.VectorType(I8, 4))
                    values = b.fmul(b.sitofp(codes, scale.type), scale)
                    self.store(values if low is None else b.fadd(values, low), outputs, column)

    def _lane(self, vector: Value, lane: Value, kind: ir.Type) -> Value:
        """`extract_element` with a variable lane would take new memory on the stack for each vector."""
        self.store(vector, self.scratch, 0)
        return self.load(kind, self.scratch, lane)

    def _spread_lane(self, vector: Value, lane: Value) -> Value:
        spread = self.splat(self._lane(vector, lane, F32))
        return self.pick(spread, spread, range(4))
