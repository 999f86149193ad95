"""Make LLM.int8 causal within a pass (Dettmers et al. 2022, arXiv 2208.07339).

bitsandbytes takes a column as an outlier if it is one in any row of a pass, so a draft token would move the logits
before it. Here each position has its own outliers, as it has in plain decoding. The integer product, which is what
reads the weights, still runs once for the whole block. The model is not touched.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spec_plugins.utils.function_mode import FunctionMode

Outliers = list[tuple[Tensor, Tensor]]  # rows, and the columns that they keep in floating point


class SeparateOutliers(FunctionMode):
    """With `prompts`, a mask [batch, length], each prompt has its own outliers, as if it were alone."""

    def __init__(self, prompts: Tensor | None = None) -> None:
        super().__init__()
        self._ops = torch.ops.bitsandbytes
        self._outliers: Outliers | None = None  # passed from a layer's `_quantize` to its `_multiply`
        self._groups: Sequence[Tensor] = ()
        if prompts is not None:
            rows = torch.arange(prompts.numel(), device=prompts.device).view_as(prompts)
            groups = [*(row[kept != 0] for row, kept in zip(rows, prompts, strict=True)), rows[prompts == 0]]
            self._groups = [group for group in groups if len(group)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = getattr(func, "overloadpacket", func)
        if operator is self._ops.int8_vectorwise_quant:
            return self._quantize(*args, **(kwargs or {}))
        if operator is self._ops.int8_mixed_scaled_mm and self._outliers is not None:
            return self._multiply(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _quantize(self, x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
        quantize = self._ops.int8_vectorwise_quant.default
        self._outliers = None
        if not threshold or len(x) == 1 or (self._groups and sum(map(len, self._groups)) != len(x)):
            return quantize(x, threshold)
        if self._groups:
            codes = x.new_empty(x.shape, dtype=torch.int8)
            scales = x.new_empty(len(x), dtype=torch.float32)
            self._outliers = []
            for rows in (group.to(x.device) for group in self._groups):
                codes[rows], scales[rows], columns = quantize(x[rows], threshold)
                self._outliers.append((rows, columns))
            return codes, scales, None
        large = x.abs() >= threshold
        rows, columns = large.nonzero().T
        rows, counts = rows.unique_consecutive(return_counts=True)
        self._outliers = list(zip(rows[:, None], columns.split(counts.tolist()), strict=False))
        return quantize(x.masked_fill(large, 0), 0.0)

    def _multiply(
        self, x: Tensor, codes: Tensor, weight: Tensor, scales: Tensor, weight_scales: Tensor, _: Any, bias: Any = None
    ) -> tuple[Tensor, None]:
        outliers = self._outliers or []
        self._outliers = None
        y = self._ops.int8_scaled_mm.default(codes, weight, scales, weight_scales, bias=bias, dtype=x.dtype)
        for rows, columns in outliers:
            if len(columns):
                wide = self._ops.int8_vectorwise_dequant.default(weight[:, columns].contiguous(), weight_scales)
                y[rows] = y[rows].addmm(x[rows[:, None], columns], wide.to(x.dtype).t())
        return y, None
