"""The table of weight formats."""

import torch
from torch import Tensor

from spec_plugins.kernels.formats.base import QuantizedFormat, WeightFormat
from spec_plugins.kernels.formats.floats import Float
from spec_plugins.kernels.formats.int4 import Int4
from spec_plugins.kernels.formats.int8 import Int8

Format = str  # a key of `FORMATS`

FLOAT_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}
QUANTIZED_FORMATS: dict[Format, QuantizedFormat] = {"int8": Int8(), "int4": Int4()}
FORMATS: dict[Format, WeightFormat] = {name: Float(dtype) for dtype, name in FLOAT_FORMATS.items()}
FORMATS |= QUANTIZED_FORMATS

_SLICE_ELEMENTS = 1 << 18


def empty(fmt: Format, like: Tensor) -> list[Tensor]:
    """Return uninitialized codes and scales for a weight with the shape and the device of `like`."""
    return [like.new_empty(shape, dtype=dtype) for dtype, *shape in filter(None, FORMATS[fmt].layouts(*like.shape))]


def quantize(weight: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """Return the codes and scales for `weight`, made a slice at a time so that it is never copied whole."""
    codes, scales = empty(fmt, weight)
    height = max(1, _SLICE_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), height):
        rows = slice(start, start + height)
        codes[rows], scales[rows] = QUANTIZED_FORMATS[fmt].quantize(weight[rows].detach().float())
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor, fmt: Format) -> Tensor:
    return QUANTIZED_FORMATS[fmt].dequantize(codes, scales)
