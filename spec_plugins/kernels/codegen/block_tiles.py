"""LLVM IR that interleaves the rows of a GGUF tensor into the tiles that `formats/blocks.py` describes."""

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import Emitter, Value
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import TILE


def build(cpu: Cpu, fmt: str) -> str:
    emitter = _BlockTiles(cpu, fmt)
    return emitter.operators(emitter.interleave)


class _BlockTiles(Emitter):
    def __init__(self, cpu: Cpu, fmt: str) -> None:
        super().__init__(cpu)
        self.format = BLOCK_FORMATS[fmt]

    def interleave(self, rows: Value, tiles: Value, num_tiles: Value, num_blocks: Value, T: Value) -> None:
        fmt = self.format
        with self.claimed(num_tiles, T) as tile, self.loop(0, TILE, 1) as row, self.loop(0, num_blocks, 1) as block:
            source = self.index(self.index(self.index(tile, TILE, row), num_blocks, block), fmt.block_bytes, rows)
            target = self.index(self.index(tile, num_blocks, block), TILE * fmt.block_bytes, tiles)
            for field, size in fmt.fields.items():
                unit = min(4, size)
                for offset in range(fmt.offset(field), fmt.offset(field) + size, unit):
                    word = self.load(ir.IntType(8 * unit), source, offset, 1)
                    self.store(word, self.index(row, unit, target), TILE * offset, 1)
