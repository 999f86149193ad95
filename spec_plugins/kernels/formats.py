"""How weights lie in memory, and the rounding to 8 and 4 bits. A weight is [N, K], for N outputs and K inputs.

int8: codes int8 [N, K] and scales float32 [N]; `w = code * scale`.
int4: each `GROUP` columns share a bfloat16 (scale, low) pair, and `w = code * scale + low`. Codes are uint8
[N, K / 2]: a group's first half is in the low nibbles of its bytes, and its second half in the high ones.
"""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

Format = Literal["float32", "bfloat16", "float16", "int8", "int4"]

WEIGHT_BITS: dict[Format, int] = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
FLOAT_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}
GROUP = 32
BAND = 12  # weight rows that the native kernel takes together
MAX_PANEL = 96  # and the most rows of its other operand
MAX_STRETCH = 512  # columns of a band that it widens at a time
SCRATCH_BYTES = BAND * (64 * MAX_PANEL + 4 * MAX_STRETCH)  # a vector for each sum, and the widened weights
STRIP_PANEL = 32  # the most rows that go down a strip of a transposed weight together
BLOCK_SIZE = 16  # positions in a block of the KV cache; every CPU's number of lanes divides it
WIDTH = 24  # int64s that describe one call of a native operator

_SLICE_ELEMENTS = 1 << 18


@cache
def layouts(fmt: Format, N: int, K: int) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """Return the dtype and sizes of a weight [N, K] in this format, and those of its scales if it has any."""
    if fmt == "int8":
        return (torch.int8, N, K), (torch.float32, N)
    if fmt == "int4":
        return (torch.uint8, N, K // 2), (torch.bfloat16, N, K // GROUP, 2)
    return (getattr(torch, fmt), N, K), None


def quantize(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Codes and scales for `weight`, a slice at a time so that no float copy of it is made."""
    N, K = weight.shape
    stored = filter(None, layouts("int8" if bits == 8 else "int4", N, K))
    codes, scales = (weight.new_empty(shape, dtype=dtype) for dtype, *shape in stored)
    rounder = _round_to_int8 if bits == 8 else _round_to_int4
    height = max(1, _SLICE_ELEMENTS // K)
    for start in range(0, N, height):
        rows = slice(start, start + height)
        codes[rows], scales[rows] = rounder(weight[rows].detach().float())
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 weight that `codes` and `scales` stand for."""
    if codes.dtype == torch.int8:
        return codes * scales[:, None]
    scale, low = scales.float().split(1, dim=-1)
    return (unpack_int4(codes) * scale + low).flatten(1)


def unpack_int4(codes: Tensor) -> Tensor:
    """One code a column, as uint8 [N, groups, GROUP]."""
    packed = codes.unflatten(1, (-1, GROUP // 2))
    return torch.cat([packed & 15, packed >> 4], dim=-1)


def _round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight.abs().amax(1).clamp_min(1e-20) / 127
    return (weight / scale[:, None]).round_().to(torch.int8), scale


def _round_to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(1, (-1, GROUP))
    low = groups.amin(-1, keepdim=True).bfloat16()
    scale = ((groups.amax(-1, keepdim=True) - low) / 15).clamp_min(1e-20).bfloat16()
    first, second = ((groups - low) / scale).round_().clamp_(0, 15).to(torch.uint8).chunk(2, dim=-1)
    return (first | second << 4).flatten(1), torch.cat([scale, low], dim=-1)
