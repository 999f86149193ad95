"""Make a sparse-attention indexer pick the same keys in a block as it does in single steps.

Its scores pass through a ReLU, so some are exactly 0. Which of those `topk` takes depends on the length of the row,
and a block's rows are longer than a step's. So each query gets a `topk` of its own, over a step's candidates.
"""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from spec_plugins.utils.function_mode import FunctionMode


def ties_as_in_steps(group_sizes: Collection[int], cached: int, ids: Tensor) -> AbstractContextManager[Any]:
    """A context for one pass over `ids` [batch, queries]. A candidate stands for one of `group_sizes` of tokens."""
    return _TopKByQuery(group_sizes, cached, *ids.shape) if group_sizes and ids.shape[1] > 1 else nullcontext()


class _TopKByQuery(FunctionMode):
    def __init__(self, group_sizes: Collection[int], cached: int, rows: int, queries: int) -> None:
        super().__init__()
        self._shape = rows, queries
        steps = [[math.ceil((cached + 1 + query) / size) for query in range(queries)] for size in group_sizes]
        self._widths = {widths[-1]: widths for widths in steps}  # each step's number of candidates, by the block's

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.topk and len(args) == 2 and kwargs == {"dim": -1} and args[0].dim() >= 3:
            scores, count = args
            if (len(scores), scores.shape[-2]) == self._shape and scores.shape[-1] in self._widths:
                return self._by_query(scores, count)
        return func(*args, **(kwargs or {}))

    def _by_query(self, scores: Tensor, count: int) -> Any:
        values = scores.new_full((*scores.shape[:-1], count), -math.inf)  # which the model reads as no key
        indices = torch.zeros_like(values, dtype=torch.long)
        for query, width in enumerate(self._widths[scores.shape[-1]]):
            top = scores[..., query, :width].topk(min(count, width))
            values[..., query, :width], indices[..., query, :width] = top
        return torch.return_types.topk((values, indices))
