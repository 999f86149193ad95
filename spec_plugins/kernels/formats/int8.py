"""Codes int8 [N, K] and scales float32 [N], with `w = code * scale`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spec_plugins.kernels.formats.base import Layout, QuantizedFormat

if TYPE_CHECKING:
    from spec_plugins.kernels.codegen.emitting import Value
    from spec_plugins.kernels.codegen.float_product import FloatProduct


class Int8(QuantizedFormat):
    bits = 8
    has_row_scales = True

    def layouts(self, N: int, K: int) -> tuple[Layout, Layout]:
        return (torch.int8, N, K), (torch.float32, N)

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = weight.abs().amax(1).clamp_min(1e-20) / 127
        return (weight / scale[:, None]).round_().to(torch.int8), scale

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes * scales[:, None]

    def widen(self, emitter: FloatProduct, row: Value, k: Value, part: int) -> Value:
        codes = emitter.load_bytes(emitter.weight_address(row, k), part)
        return emitter.b.sitofp(emitter.b.sext(codes, emitter.ints), emitter.vector)
