"""Round a float weight to one of the ggml types that a Q4_K_M file mixes."""

from collections.abc import Callable

import torch
from torch import Tensor

from spec_plugins.kernels import native, tiles
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS, BlockFormat
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Program

_SLICE = 1 << 19  # weights that are rounded at a time, in the CPU's cache

# The fields of some blocks, as bytes [blocks, size], and the scales and lows [blocks, groups] that they hold.
Encoded = tuple[dict[str, Tensor], Tensor, Tensor]


def _halves(scales: Tensor, lows: Tensor) -> Encoded:
    d = scales.half()
    return {"d": d.view(torch.uint8)}, d.float(), lows


def _q4_k(scales: Tensor, lows: Tensor) -> Encoded:
    d, scale_codes = _coded(scales.clamp_min(0), 63)
    dmin, low_codes = _coded(-lows, 63)
    first, second = (torch.cat([scale_codes[:, half], low_codes[:, half]], 1) for half in (slice(4), slice(4, 8)))
    nibbles = second & 15
    packed = torch.cat([first | second >> 4 << 6, nibbles[:, :4] | nibbles[:, 4:] << 4], 1).to(torch.uint8)
    fields = {"d": d.view(torch.uint8), "dmin": dmin.view(torch.uint8), "scales": packed}
    return fields, d.float() * scale_codes, -dmin.float() * low_codes


def _q6_k(scales: Tensor, lows: Tensor) -> Encoded:
    d, codes = _coded(scales, 127)
    return {"d": d.view(torch.uint8), "scales": codes.to(torch.uint8)}, d.float() * codes, lows


ENCODERS: dict[str, Callable[[Tensor, Tensor], Encoded]] = {
    "Q4_K": _q4_k,
    "Q5_0": _halves,
    "Q6_K": _q6_k,
    "Q8_0": _halves,
}


def round_to_tiles(fmt: str, weight: Tensor, importance: Tensor | None = None) -> Tensor:
    """Return the tiles for `weight` [N, K]. A column's squared error counts by its `importance` [K]."""
    N, K = weight.shape
    block = BLOCK_FORMATS[fmt]
    require(K % block.columns == 0 and weight.dtype in FLOAT_FORMATS, "whole blocks of floats")
    importance = weight.new_ones(K, dtype=torch.float32) if importance is None else importance
    parts = (_round_rows(fmt, rows.contiguous(), importance) for rows in weight.detach().split(max(1, _SLICE // K)))
    return tiles.interleave(fmt, torch.cat(list(parts)).view(N, -1).numpy())


def _round_rows(fmt: str, weight: Tensor, importance: Tensor) -> Tensor:
    """Return the blocks as a file has them, uint8 [blocks, bytes]."""
    N, K = weight.shape
    block = BLOCK_FORMATS[fmt]
    groups = weight.view(-1, block.columns // block.group, block.group)
    fitted = weight.new_empty((2, *groups.shape[:2]), dtype=torch.float32)
    operands = Operand(weight), Operand(importance).expect(torch.float32, K), *map(Operand, fitted)
    operator = native.compiled("block_fit", FLOAT_FORMATS[weight.dtype], fmt)["fit"]
    Program([(operator, *operands, N, K, torch.get_num_threads())]).run()
    fields, scales, lows = ENCODERS[fmt](*fitted)
    values = (groups - lows[..., None]).mul_(_inverse(scales)[..., None]).round_()
    codes = values.clamp_(-block.zero, block.max_code - block.zero).to(torch.int8).view(torch.uint8).flatten(1)
    fields |= _planes(block, codes if block.code_bits == 8 else codes + block.zero)
    return torch.cat([fields[name] for name in block.fields], dim=1)


def _planes(block: BlockFormat, codes: Tensor) -> dict[str, Tensor]:
    fields = {}
    for field, bits, run in block.planes:
        levels = (codes & (1 << bits) - 1).view(len(codes), -1, 8 // bits, run).unbind(2)
        packed = levels[0]
        for index, level in enumerate(levels[1:], 1):
            packed = packed | level << index * bits
        fields[field] = packed.flatten(1)
        codes = codes >> bits
    return fields


def _coded(scales: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Return a float16 for each block, and its groups' scales as whole multiples of that."""
    unit = (scales.abs().amax(1, keepdim=True) / max_code).half()
    return unit, (scales * _inverse(unit.float())).round().clamp(-max_code, max_code).int()


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)
