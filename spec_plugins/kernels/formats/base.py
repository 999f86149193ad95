"""What the kernels need to know of a weight format. A weight is [N, K], for N outputs and K inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from spec_plugins.kernels.codegen.emitting import Value
    from spec_plugins.kernels.codegen.float_product import FloatProduct

Layout = tuple[Any, ...]  # a tensor's dtype, and then its sizes


class WeightFormat(ABC):
    bits: int  # of one code
    has_row_scales = False  # whether each output is multiplied by a float32 scale at the end

    @abstractmethod
    def layouts(self, N: int, K: int) -> tuple[Layout, Layout | None]:
        """Return those of the codes, and of the scales if it has any."""

    @abstractmethod
    def widen(self, emitter: FloatProduct, row: Value, k: Value, part: int) -> Value:
        """Emit a float32 vector: the weights of `row` that go with the packed inputs from column `k + part` on."""

    def step(self, lanes: int) -> int:
        """Return the columns of one turn of a product's inner loop. `k` is a multiple of it."""
        return max(16, 2 * lanes)

    def max_direct_rows(self, registers: int) -> int:
        """Return for how many input rows there are registers, beside those that `widen` takes."""
        return registers // 4


class QuantizedFormat(WeightFormat):
    @abstractmethod
    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and scales for some rows of a float32 weight."""

    @abstractmethod
    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the float32 weight that they stand for."""
