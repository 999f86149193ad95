"""Float weights, as PyTorch holds them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from spec_plugins.kernels.formats.base import Layout, WeightFormat

if TYPE_CHECKING:
    from spec_plugins.kernels.codegen.emitting import Value
    from spec_plugins.kernels.codegen.float_product import FloatProduct


class Float(WeightFormat):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bits = 8 * dtype.itemsize

    def layouts(self, N: int, K: int) -> tuple[Layout, None]:
        return (self.dtype, N, K), None

    def step(self, lanes: int) -> int:
        return max(8, lanes) if self.dtype is torch.float32 else super().step(lanes)

    def widen(self, emitter: FloatProduct, row: Value, k: Value, part: int) -> Value:
        address = emitter.weight_address(row, k)
        if self.dtype is not torch.bfloat16:
            return emitter.floats(address, part, emitter.fmt)
        # The packed inputs have even columns apart from odd ones, so one shift or one mask widens half of a load.
        lanes = emitter.lanes
        pairs = emitter.load(emitter.ints, address, part // (2 * lanes) * lanes)
        return emitter.bfloat16(pairs, high=bool(part // lanes % 2))
