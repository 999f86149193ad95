"""LLVM IR that sends tokens to their experts and back. `kernels/experts.py` describes the tables.

A token's experts and the order in which their outputs are added follow from its own logits alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import MAX_PANEL


def build(cpu: Cpu, lanes: int) -> str:
    """With one lane, the operators that fill the tables. With more, those that move rows of a width that it divides."""
    ops = _Experts(cpu, lanes)
    return ops.operators(ops.choose, ops.sort) if lanes == 1 else ops.operators(ops.dispatch, ops.add_bias, ops.combine)


class _Experts(Emitter):
    def choose(
        self,
        logits: Value,
        scales: Value,
        choices: Value,
        weights: Value,
        tokens: Value,
        experts: Value,
        top_k: Value,
        normalizes: Value,
    ) -> None:
        """Pick each token's `top_k` experts, the likeliest first. A weight is the softmax times the expert's scale.

        If it `normalizes`, the softmax is over the chosen experts alone.
        """
        b = self.b
        is_taken = self.scratch  # int64 [experts]
        with self.claimed(tokens) as token:
            own_logits = self.index(b.mul(token, experts), 4, logits)
            own_choices = self.index(b.mul(token, top_k), 8, choices)
            with self.loop(0, experts, 1) as expert:
                self.store(I64(0), is_taken, expert, 8)
            with self.loop(0, top_k, 1) as rank:
                best = self._best(own_logits, is_taken, experts)
                self.store(I64(1), is_taken, best, 8)
                self.store(best, own_choices, rank, 8)
            peak = self.floats(own_logits, self.integer(own_choices, 0))
            total = self.variable(self.vector(None))
            with self.loop(0, experts, 1) as expert:
                is_chosen = b.icmp_signed("!=", self.integer(is_taken, expert), I64(0))
                with b.if_then(b.or_(is_chosen, b.icmp_signed("==", normalizes, I64(0)))):
                    b.store(b.fadd(b.load(total), self.exp(b.fsub(self.floats(own_logits, expert), peak))), total)
            with self.loop(0, top_k, 1) as rank:
                expert = self.integer(own_choices, rank)
                probability = b.fdiv(self.exp(b.fsub(self.floats(own_logits, expert), peak)), b.load(total))
                self.store(b.fmul(probability, self.floats(scales, expert)), weights, self.index(token, top_k, rank))

    def sort(self, choices: Value, places: Value, runs: Value, row_runs: Value, rows: Value, experts: Value) -> None:
        """Give each choice a row, such that each expert's rows are consecutive, and cut those into runs."""
        b = self.b
        cursors = self.scratch  # int64 [experts]: first each expert's number of rows, and then its next free row
        with self.claimed(I64(1)):
            with self.loop(0, experts, 1) as expert:
                self.store(I64(0), cursors, expert, 8)
            with self.loop(0, rows, 1) as choice:
                self._increment(cursors, self.integer(choices, choice))
            self.store(I64(0), runs, 0, 8)
            next_row = self.variable(I64(0))
            with self.loop(0, experts, 1) as expert:
                count = self.integer(cursors, expert)
                start = b.load(next_row)
                self.store(start, cursors, expert, 8)
                b.store(b.add(start, count), next_row)
                with b.if_then(b.icmp_signed(">", count, I64(0))):
                    self._add_runs(runs, row_runs, expert, start, count)
            with self.loop(0, rows, 1) as choice:
                self.store(self._increment(cursors, self.integer(choices, choice)), places, choice, 8)

    def dispatch(self, x: Value, y: Value, places: Value, tokens: Value, top_k: Value, width: Value) -> None:
        """Copy each token of `x` to its rows of `y`."""
        with self._columns(tokens, width) as (token, k), self.loop(0, top_k, 1) as rank:
            row = self.integer(places, self.index(token, top_k, rank))
            self.store(self.floats(x, self.index(token, width, k)), y, self.index(row, width, k))

    def add_bias(self, x: Value, bias: Value, runs: Value, row_runs: Value, rows: Value, width: Value) -> None:
        """`bias` is [experts, width]."""
        with self._columns(rows, width) as (row, k):
            expert, _, _ = self.run_of(runs, self.integer(row_runs, row))
            offset = self.index(row, width, k)
            self.store(self.b.fadd(self.floats(x, offset), self.floats(bias, self.index(expert, width, k))), x, offset)

    def combine(self, x: Value, y: Value, places: Value, weights: Value, tokens: Value, top_k: Value, W: Value) -> None:
        """Set each token of `y` [tokens, W] to the weighted sum of its rows of `x`."""
        b = self.b
        with self._columns(tokens, W) as (token, k):
            total = self.variable(self.vector(None))
            with self.loop(0, top_k, 1) as rank:
                choice = self.index(token, top_k, rank)
                value = self.floats(x, self.index(self.integer(places, choice), W, k))
                b.store(self.fma(value, self.splat(self.load(F32, weights, choice)), b.load(total)), total)
            self.store(b.load(total), y, self.index(token, W, k))

    def _best(self, logits: Value, is_taken: Value, experts: Value) -> Value:
        """Return the first expert with the highest logit that is not taken. It is a valid index even among NaNs."""
        b = self.b
        best = self.variable(I64(-1))
        highest = self.variable(F32(0))
        with self.loop(0, experts, 1) as expert:
            logit = self.load(F32, logits, expert)
            is_better = b.or_(b.icmp_signed("<", b.load(best), I64(0)), b.fcmp_ordered(">", logit, b.load(highest)))
            with b.if_then(b.and_(is_better, b.icmp_signed("==", self.integer(is_taken, expert), I64(0)))):
                b.store(expert, best)
                b.store(logit, highest)
        return b.load(best)

    def _add_runs(self, runs: Value, row_runs: Value, expert: Value, start: Value, count: Value) -> None:
        b = self.b
        panels = self.ceil_div(count, MAX_PANEL)
        with self.loop(0, panels, 1) as panel:
            offset, height = self.part(panel, panels, count)
            first = b.add(start, offset)
            run = self._increment(runs, I64(0))
            for column, value in enumerate((expert, first, height), 1):
                self.store(value, runs, self.index(run, 3, column), 8)
            with self.loop(first, b.add(first, height), 1) as row:
                self.store(run, row_runs, row, 8)

    def _increment(self, table: Value, index: Value) -> Value:
        """Add one to an entry, and return what it was."""
        before = self.integer(table, index)
        self.store(self.b.add(before, I64(1)), table, index, 8)
        return before

    @contextmanager
    def _columns(self, rows: Value, width: Value) -> Iterator[tuple[Value, Value]]:
        with self.claimed(rows) as row, self.loop(0, width, self.lanes) as k:
            yield row, k
