"""Checked calls for a mixture of experts. A pass sorts its rows by expert, so that it reads each expert once.

A *choice* is one of a token's experts, and has one *row* in the experts' activations [tokens * top_k, width]. A *run*
is at most `MAX_PANEL` consecutive rows of one expert.
"""

import torch

from spec_plugins.kernels import native
from spec_plugins.kernels.attention import lanes_for
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Call, Count, Multiple
from spec_plugins.kernels.sizes import MAX_PANEL, SCRATCH_BYTES


class Routing:
    """The tables of one layer at a time. The operators index with these, so only `route` writes them."""

    def __init__(self, tokens: Count, num_experts: int, top_k: int) -> None:
        require(0 < top_k <= num_experts <= SCRATCH_BYTES // 8, "no more experts for a token than there are")
        self.num_experts = num_experts
        self.rows = Multiple(tokens, top_k)
        self._tokens = tokens
        self._top_k = top_k
        self._choices = _table(self.rows.limit, torch.long)  # by choice: its expert
        self._places = _table(self.rows.limit, torch.long)  # by choice: its row
        self._weights = _table(self.rows.limit, torch.float32)  # by choice
        self.row_runs = _table(self.rows.limit, torch.long)  # by row: its run
        # The number of runs, and then each one's expert, first row and number of rows.
        self.runs = _table(1 + 3 * (num_experts + self.rows.limit // MAX_PANEL), torch.long)

    def route(self, logits: Operand, scales: Operand, normalizes: bool) -> list[Call]:
        logits.expect(torch.float32, self._tokens.limit, self.num_experts)
        scales.expect(torch.float32, self.num_experts)
        operators = native.compiled("experts", 1)
        sizes = self._tokens, self.num_experts, self._top_k
        return [
            (operators["choose"], logits, scales, self._choices, self._weights, *sizes, int(normalizes)),
            (operators["sort"], self._choices, self._places, self.runs, self.row_runs, self.rows, self.num_experts),
        ]

    def dispatch(self, x: Operand, rows: Operand) -> Call:
        width = self._width(x, rows)
        return _operator("dispatch", width), x, rows, self._places, self._tokens, self._top_k, width

    def add_bias(self, rows: Operand, bias: Operand) -> Call:
        width = bias.sizes(2)[1]
        operands = rows.expect(torch.float32, self.rows.limit, width), bias.expect(bias.dtype, self.num_experts, width)
        return _operator("add_bias", width), *operands, self.runs, self.row_runs, self.rows, width

    def combine(self, rows: Operand, y: Operand) -> Call:
        width = self._width(y, rows)
        return _operator("combine", width), rows, y, self._places, self._weights, self._tokens, self._top_k, width

    def _width(self, tokens: Operand, rows: Operand) -> int:
        width = tokens.sizes(2)[1]
        tokens.expect(torch.float32, self._tokens.limit, width)
        rows.expect(torch.float32, self.rows.limit, width)
        return width


def _operator(name: str, width: int) -> int:
    return native.compiled("experts", lanes_for(width))[name]


def _table(length: int, dtype: torch.dtype) -> Operand:
    return Operand(torch.zeros(length, dtype=dtype, device="cpu"))
