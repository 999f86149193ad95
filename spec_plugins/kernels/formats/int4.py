"""Each `GROUP` columns share a bfloat16 (scale, low) pair, with `w = code * scale + low`.

Codes are uint8 [N, K / 2]: a group's first half is in the low nibbles of its bytes, and its second half in the high.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spec_plugins.kernels.formats.base import Layout, QuantizedFormat
from spec_plugins.kernels.sizes import GROUP

if TYPE_CHECKING:
    from spec_plugins.kernels.codegen.emitting import Value
    from spec_plugins.kernels.codegen.float_product import FloatProduct


class Int4(QuantizedFormat):
    bits = 4

    def layouts(self, N: int, K: int) -> tuple[Layout, Layout]:
        return (torch.uint8, N, K // 2), (torch.bfloat16, N, K // GROUP, 2)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        groups = weight.unflatten(1, (-1, GROUP))
        low = groups.amin(-1, keepdim=True).bfloat16()
        scale = ((groups.amax(-1, keepdim=True) - low) / 15).clamp_min(1e-20).bfloat16()
        first, second = ((groups - low) / scale).round_().clamp_(0, 15).to(torch.uint8).chunk(2, dim=-1)
        return (first | second << 4).flatten(1), torch.cat([scale, low], dim=-1)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        scale, low = scales.float().split(1, dim=-1)
        return (unpack(codes) * scale + low).flatten(1)

    def step(self, lanes: int) -> int:
        return GROUP

    def max_direct_rows(self, registers: int) -> int:
        return 5 * registers // 32

    def widen(self, emitter: FloatProduct, row: Value, k: Value, part: int) -> Value:
        b = emitter.b
        ints = emitter.ints
        is_high, offset = divmod(part, GROUP // 2)
        packed = b.zext(emitter.load_bytes(emitter.weight_address(row, k), offset), ints)
        nibbles = b.lshr(packed, ints(4)) if is_high else b.and_(packed, ints(15))
        pair = emitter.group_word(row, k)
        return emitter.fma(b.sitofp(nibbles, emitter.vector), *(emitter.bfloat16(pair, high) for high in (False, True)))


def unpack(codes: Tensor) -> Tensor:
    """Return one code a column, as uint8 [N, groups, GROUP]."""
    packed = codes.unflatten(1, (-1, GROUP // 2))
    return torch.cat([packed & 15, packed >> 4], dim=-1)
