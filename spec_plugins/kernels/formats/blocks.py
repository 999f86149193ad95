"""ggml's quantized types, as GGUF files hold them. A row is a run of blocks, with `w = value * scale + low`.

In memory, `TILE` rows are interleaved: a block's fields follow each other as in the file, and each four bytes of a
field (or the whole of a shorter one) lie beside those of the tile's other rows. So a load gives every lane its own row.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from spec_plugins.kernels.sizes import GROUP

if TYPE_CHECKING:
    from spec_plugins.kernels.codegen.block_reader import BlockReader
    from spec_plugins.kernels.codegen.emitting import Value

    Scales = tuple[Value, Value | None]  # a group's scale, and its low if the format has any


class Plane(NamedTuple):
    """Some bits of each number in a list. Each `run` bytes hold `run` numbers, and above those bits the next ones."""

    field: str
    bits: int
    run: int

    def place(self, index: int) -> tuple[int, int]:
        """Return the byte and the bit at which the number with this index starts."""
        run, within = divmod(index, self.run * 8 // self.bits)
        level, byte = divmod(within, self.run)
        return run * self.run + byte, level * self.bits


@dataclass(frozen=True)
class BlockFormat:
    columns: int  # of a block
    fields: dict[str, int]  # the bytes of each, in the file's order
    planes: list[Plane]  # of the codes, from the lowest bits up
    scales: Callable[[BlockReader, int], Scales]  # for the index of a group in its block
    group: int = GROUP  # columns that share a scale
    zero: int = 0  # a code less this is its value; a format with none has lows
    table: tuple[int, ...] = ()  # or else each code's value, which `zero` then makes positive

    @property
    def block_bytes(self) -> int:
        return sum(self.fields.values())

    @property
    def code_bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def max_code(self) -> int:
        """The highest value plus `zero`."""
        return max(self.table) + self.zero if self.table else (1 << self.code_bits) - 1

    def offset(self, field: str) -> int:
        return sum(list(self.fields.values())[: list(self.fields).index(field)])


def _scale(block: BlockReader, group: int) -> Scales:
    return block.half("d"), None


def _scale_and_low(block: BlockReader, group: int) -> Scales:
    return block.half("d"), block.half("m")


def _power_of_two(block: BlockReader, group: int) -> Scales:
    return block.power_of_two("e", bias=128), None  # 127, and 1 for the doubled values of the table


def _q2_k(block: BlockReader, group: int) -> Scales:
    return block.scale_and_low(block.bits("scales", group, 0, 4), block.bits("scales", group, 4, 4))


def _q3_k(block: BlockReader, group: int) -> Scales:
    return block.scale(block.number([Plane("scales", 4, 8), Plane("scales_h", 2, 4)], group), zero=32), None


def _q4_k(block: BlockReader, group: int) -> Scales:
    """Eight bytes hold the six bits of four scales and four minima. Their top bits complete the others' nibbles."""

    def six_bits(first_byte: int, nibble: int) -> Value:
        if group < 4:
            return block.bits("scales", first_byte + group, 0, 6)
        low = block.bits("scales", 4 + group, 4 * nibble, 4)
        return block.b.or_(low, block.bits("scales", first_byte + group - 4, 6, 2, to_bit=4))

    return block.scale_and_low(six_bits(0, 0), six_bits(4, 1))


def _q6_k(block: BlockReader, group: int) -> Scales:
    return block.scale(block.signed_byte("scales", group)), None


def _iq4_xs(block: BlockReader, group: int) -> Scales:
    return block.scale(block.number([Plane("scales", 4, 1), Plane("scales_h", 2, 1)], group), zero=32), None


_NIBBLES = [Plane("qs", 4, 16)]
_FIVE_BITS = [*_NIBBLES, Plane("qh", 1, 1)]
_K_HEAD = {"d": 2, "dmin": 2, "scales": 12}
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = tuple(sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12))

BLOCK_FORMATS = {
    "Q4_0": BlockFormat(32, {"d": 2, "qs": 16}, _NIBBLES, _scale, zero=8),
    "Q4_1": BlockFormat(32, {"d": 2, "m": 2, "qs": 16}, _NIBBLES, _scale_and_low),
    "Q5_0": BlockFormat(32, {"d": 2, "qh": 4, "qs": 16}, _FIVE_BITS, _scale, zero=16),
    "Q5_1": BlockFormat(32, {"d": 2, "m": 2, "qh": 4, "qs": 16}, _FIVE_BITS, _scale_and_low),
    "Q8_0": BlockFormat(32, {"d": 2, "qs": 32}, [Plane("qs", 8, 32)], _scale, zero=128),  # its codes are signed
    "Q2_K": BlockFormat(256, {"scales": 16, "qs": 64, "d": 2, "dmin": 2}, [Plane("qs", 2, 32)], _q2_k, group=16),
    "Q3_K": BlockFormat(
        256,
        {"qh": 32, "qs": 64, "scales": 8, "scales_h": 4, "d": 2},
        [Plane("qs", 2, 32), Plane("qh", 1, 32)],
        _q3_k,
        group=16,
        zero=4,
    ),
    "Q4_K": BlockFormat(256, _K_HEAD | {"qs": 128}, [Plane("qs", 4, 32)], _q4_k),
    "Q5_K": BlockFormat(256, _K_HEAD | {"qh": 32, "qs": 128}, [Plane("qs", 4, 32), Plane("qh", 1, 32)], _q4_k),
    "Q6_K": BlockFormat(
        256,
        {"qs": 128, "qh": 64, "scales": 16, "d": 2},
        [Plane("qs", 4, 64), Plane("qh", 2, 32)],
        _q6_k,
        group=16,
        zero=32,
    ),
    "IQ4_NL": BlockFormat(32, {"d": 2, "qs": 16}, _NIBBLES, _scale, zero=128, table=_NONLINEAR),
    "IQ4_XS": BlockFormat(
        256, {"d": 2, "scales_h": 2, "scales": 4, "qs": 128}, _NIBBLES, _iq4_xs, zero=128, table=_NONLINEAR
    ),
    "MXFP4": BlockFormat(32, {"e": 1, "qs": 16}, _NIBBLES, _power_of_two, zero=12, table=_E2M1),
}
