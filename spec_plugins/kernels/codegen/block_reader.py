"""LLVM IR that reads the fields of one block of a tile. Each lane gets the value of its own weight row."""

from functools import reduce

from llvmlite import ir

from spec_plugins.kernels.codegen import dots
from spec_plugins.kernels.codegen.emitting import I8, I64, Emitter, Value
from spec_plugins.kernels.formats.blocks import BlockFormat, Plane
from spec_plugins.kernels.sizes import TILE

_EACH_BYTE = 0x01010101
_BIT_TO_EACH_BYTE = 0x00204081  # multiplying by it moves the bits 0 to 3 to the bits 0, 8, 16 and 24


class BlockReader:
    def __init__(self, emitter: Emitter, fmt: BlockFormat, address: Value, first_row: Value) -> None:
        """The lanes are the tile's rows from `first_row` on."""
        self.b = emitter.b
        self.address = address
        self._emitter = emitter
        self._ints = emitter.ints
        self._format = fmt
        self._first_row = first_row

    def codes(self, column: int, is_signed: bool) -> Value:
        """Return four columns' bytes for each row: the values if `is_signed`, and else the values plus `zero`."""
        b = self.b
        fmt = self._format
        as_bytes = ir.VectorType(I8, 4 * self._emitter.lanes)
        codes = b.bitcast(self.number(fmt.planes, column, count=4), as_bytes)
        if fmt.table:
            return dots.look_up(self._emitter, [value + fmt.zero * (not is_signed) for value in fmt.table], codes)
        if fmt.code_bits == 8:
            return codes if is_signed else b.xor(codes, as_bytes(-128))
        return b.sub(codes, as_bytes(fmt.zero)) if is_signed else codes

    def number(self, planes: list[Plane], index: int, count: int = 1) -> Value:
        """Return the number with this index in its planes. With a `count` of 4, each next one is in the next byte."""
        parts = []
        to_bit = 0
        for plane in planes:
            byte, bit = plane.place(index)
            if count > plane.run:  # the four are neighbouring bits
                nibble = self.bits(plane.field, byte, bit, count)
                spread = self.b.mul(nibble, self._ints(_BIT_TO_EACH_BYTE << to_bit))
                parts.append(self.b.and_(spread, self._ints(_EACH_BYTE << to_bit)))
            else:
                parts.append(self.bits(plane.field, byte, bit, plane.bits, to_bit, count))
            to_bit += plane.bits
        return reduce(self.b.or_, parts)

    def bits(self, field: str, byte: int, bit: int, width: int, to_bit: int = 0, count: int = 1) -> Value:
        """Return `width` bits of `count` bytes of a field, moved from `bit` to `to_bit`."""
        word = self._word(field, byte // 4)
        distance = 8 * (byte % 4) + bit - to_bit
        moved = self.b.lshr(word, self._ints(distance)) if distance > 0 else self.b.shl(word, self._ints(-distance))
        mask = ((1 << width) - 1 << to_bit) * (_EACH_BYTE >> 8 * (4 - count))
        return self.b.and_(moved, self._ints(mask))

    def signed_byte(self, field: str, byte: int) -> Value:
        at_top = self.b.shl(self._word(field, byte // 4), self._ints(24 - 8 * (byte % 4)))
        return self.b.ashr(at_top, self._ints(24))

    def half(self, field: str) -> Value:
        return self._emitter.floats(self._field_address(field), self._first_row, "float16")

    def power_of_two(self, field: str, bias: int) -> Value:
        """Return `2 ** (byte - bias)`, and zero below float32's normal numbers."""
        exponent = self.b.sub(self._word(field, 0), self._ints(bias - 127))
        bits = self.b.shl(self._emitter.max(exponent, self._ints(None)), self._ints(23))
        return self.b.bitcast(bits, self._emitter.vector)

    def scale(self, code: Value, zero: int = 0, field: str = "d") -> Value:
        """Return a group's scale, from its code and the block's own scale."""
        return self.b.fmul(self.b.sitofp(self.b.sub(code, self._ints(zero)), self._emitter.vector), self.half(field))

    def scale_and_low(self, scale_code: Value, minimum_code: Value) -> tuple[Value, Value]:
        return self.scale(scale_code), self.b.fneg(self.scale(minimum_code, field="dmin"))

    def _word(self, field: str, index: int) -> Value:
        size = min(4, self._format.fields[field])
        kind = ir.VectorType(ir.IntType(8 * size), self._emitter.lanes)
        word = self._emitter.load(
            kind, self._field_address(field), self.b.add(self._first_row, I64(TILE * index)), size
        )
        return word if size == 4 else self.b.zext(word, self._ints)

    def _field_address(self, field: str) -> Value:
        return self.b.add(self.address, I64(TILE * self._format.offset(field)))
