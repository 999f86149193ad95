"""An eager pass's matrix products. Each of the model's weights is bound to its kernel and its buffers once."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.kernels import products
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Count, Replay
from spec_plugins.kernels.sizes import BAND, GROUP

MIN_ELEMENTS = 1 << 18  # of a weight that is worth oneDNN's set-up, and that is too large to copy for each product
_ROW_LIMITS = 4, 32  # a weight is bound once per limit; with more rows, the product's time hides Python's


class _Bound(NamedTuple):
    address: int  # of the weight
    rows: Count
    run: Replay


class _Views(NamedTuple):
    """Views of the float32 buffers, in the shapes of one product's input and output."""

    x: Tensor
    y: Tensor
    num_rows: int
    limit: int  # the least of `_ROW_LIMITS` that holds them


class EagerProducts:
    """For one thread. Only `weights` are bound: any other tensor, such as an offloaded weight, may be new each time."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._bound: dict[tuple[int, bool, int], _Bound] = {}
        self._views: dict[tuple[torch.Size, torch.Size, bool], _Views] = {}
        self._buffers: dict[tuple[str, int], Tensor] = {}  # by their use and their width

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, is_transposed: bool = False) -> Tensor:
        require(x.dtype is weight.dtype and (bias is None or bias.dtype is x.dtype), "floats of one type")
        views = self._views.get((x.shape, weight.shape, is_transposed))
        bound = views and self._bound.get((id(weight), is_transposed, views.limit))
        if views is None or bound is None or bound.address != weight.data_ptr():
            matrix = weight.T if is_transposed else weight
            check_linear(x, matrix, bias)
            kernel = _kernel(matrix)
            if kernel is None:
                return _padded_linear(x, matrix, bias)
            if id(weight) not in self._own or not 0 < x.numel() <= _ROW_LIMITS[-1] * kernel.K:
                return kernel.linear(x, bias)
            self._views[x.shape, weight.shape, is_transposed] = views = self._viewed(x.shape, kernel.N)
            self._bound[id(weight), is_transposed, views.limit] = bound = self._bind(kernel, weight, views.limit)
        views.x.copy_(x)
        bound.rows.set(views.num_rows)
        bound.run()
        if bias is not None:
            views.y.add_(bias)
        return views.y.to(x.dtype, copy=True)

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """This is how GPT-2's `Conv1D` multiplies."""
        require(x.dim() == weight.dim() == 2, "matrices")
        return self.linear(x, weight, bias, is_transposed=True)

    @cached_property
    def _own(self) -> set[int]:
        return {id(weight) for weight in self._weights if not weight.is_meta}

    def _viewed(self, shape: torch.Size, width: int) -> _Views:
        num_rows = shape[:-1].numel()
        x = self._buffer("x", shape[-1])[:num_rows].view(shape)
        y = self._buffer("y", width)[:num_rows].view(*shape[:-1], width)
        return _Views(x, y, num_rows, next(limit for limit in _ROW_LIMITS if limit >= num_rows))

    def _bind(self, kernel: products.Weight | products.TransposedWeight, weight: Tensor, limit: int) -> _Bound:
        uses = ("x", kernel.K), ("packed", kernel.K), ("y", kernel.N)
        x, packed, y = (Operand(self._buffer(use, width)).view(limit, width) for use, width in uses)
        rows = Count(limit)
        return _Bound(weight.data_ptr(), rows, Replay(kernel.calls(x, packed, y, rows)))

    def _buffer(self, use: str, width: int) -> Tensor:
        if (use, width) not in self._buffers:
            self._buffers[use, width] = torch.empty((_ROW_LIMITS[-1], width), dtype=torch.float32, device="cpu")
        return self._buffers[use, width]


def grouped_mm(x: Tensor, weights: Tensor, offs: Tensor, bias: None = None, out_dtype: None = None) -> Tensor:
    """This is how transformers multiplies by a layer's experts, with the rows sorted by expert."""
    require(bias is None and out_dtype is None and weights.dim() == 3 and offs is not None, "experts and their rows")
    require(x.dtype is weights.dtype and x.dtype in FLOAT_FORMATS, "floats of one type")
    return products.expert_linear(FLOAT_FORMATS[x.dtype], x, weights, offs.tolist())


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    require(weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and weight.numel(), "operands that fit together")
    require(x.dtype is weight.dtype and x.dtype in FLOAT_FORMATS, "floats of one type")
    require(bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1]), "a bias for each output")


def _kernel(weight: Tensor) -> products.Weight | products.TransposedWeight | None:
    """Return None for a small weight of a shape that no kernel takes, such as an adapter's."""
    if weight.numel() < MIN_ELEMENTS and not (products.fits(*weight.shape) and weight.is_contiguous()):
        return None
    if weight.stride(1) != 1:
        return products.TransposedWeight(FLOAT_FORMATS[weight.dtype], Operand(weight.T))
    return products.Weight(FLOAT_FORMATS[weight.dtype], Operand(weight))


def _padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    N, K = weight.shape
    padded = F.pad(weight, (0, -K % GROUP, 0, max(0, BAND - N))).contiguous()
    kernel = products.Weight(FLOAT_FORMATS[weight.dtype], Operand(padded))
    y = kernel.linear(F.pad(x.float(), (0, -K % GROUP)), None)[..., :N]
    return (y if bias is None else y + bias).to(x.dtype).contiguous()
