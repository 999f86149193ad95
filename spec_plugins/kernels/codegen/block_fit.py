"""LLVM IR that finds each group's scale and low, for a weight that is to be rounded to one of ggml's types.

It rounds the group on grids of several widths. For each set of codes, least squares give the best scale and low, with
each column's error counted by its importance. The set with the least error wins.
"""

from spec_plugins.kernels.codegen.emitting import F32, I32, I64, ROUNDER, Emitter, Value
from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.formats.blocks import BLOCK_FORMATS
from spec_plugins.kernels.native import Cpu

_GRIDS = 16
_COARSEST = -1.0  # added to the steps into which a grid divides the group's range; more steps clip its extremes
_SPACING = 0.15  # of the grids, in such steps


def build(cpu: Cpu, source: Format, fmt: str) -> str:
    emitter = _BlockFit(cpu, source, fmt)
    return emitter.operators(emitter.fit)


class _BlockFit(Emitter):
    """A vector holds a group."""

    def __init__(self, cpu: Cpu, source: Format, fmt: str) -> None:
        self.format = BLOCK_FORMATS[fmt]
        super().__init__(cpu, self.format.group)
        self.source = source

    def fit(self, weight: Value, importance: Value, scales: Value, lows: Value, N: Value, K: Value, T: Value) -> None:
        """`importance` is [K], and `scales` and `lows` are [N, groups], all in float32."""
        b = self.b
        with self.claimed(N, T) as n, self.loop(0, K, self.lanes) as k:
            offset = self.index(n, K, k)
            w = self.floats(weight, offset, self.source)
            origin, length, steps = self._range(w)
            factors = self.floats(importance, k)
            no_scale = self._first(self.reduce([b.fmul(w, self.vector(0.0))]))  # NaN if a weight is not finite
            best = [self.variable(initial) for initial in (b.fsub(no_scale, F32(1.0)), no_scale, F32(0.0))]
            with self.loop(0, _GRIDS, 1) as grid:
                extra = b.fadd(b.fmul(b.sitofp(grid, F32), F32(_SPACING)), F32(_COARSEST))
                inverse = b.fdiv(b.fadd(F32(steps), extra), length)
                codes = self._round(b.fmul(b.fsub(w, self.splat(origin)), self.splat(inverse)))
                fitted = self._least_squares(w, codes, factors)
                is_better = b.fcmp_ordered(">", fitted[0], b.load(best[0]))
                for variable, value in zip(best, fitted, strict=True):
                    b.store(b.select(is_better, value, b.load(variable)), variable)
            group = b.udiv(offset, I64(self.lanes))
            self.store(b.load(best[1]), scales, group)
            self.store(b.load(best[2]), lows, group)

    def _range(self, w: Value) -> tuple[Value, Value, int]:
        """Return the origin of every grid, and a length and the steps that it takes on the plain grid."""
        b = self.b
        fmt = self.format
        lowest = self.fmin(self._first(self.reduce([w], self.fmin)), F32(0.0))
        highest = self._first(self.reduce([w], self.fmax))
        if fmt.zero:  # the negative side has one more code, so the largest magnitude goes there
            extreme = b.select(b.fcmp_ordered(">", highest, b.fneg(lowest)), highest, lowest)
            return F32(0.0), b.fneg(extreme), fmt.zero
        return lowest, b.fsub(highest, lowest), fmt.max_code

    def _round(self, places: Value) -> Value:
        b = self.b
        vector = self.vector
        fmt = self.format
        clamped = self.fmin(self.fmax(places, vector(-float(fmt.zero))), vector(float(fmt.max_code - fmt.zero)))
        return b.fsub(b.fadd(clamped, vector(ROUNDER)), vector(ROUNDER))

    def _least_squares(self, w: Value, codes: Value, factors: Value) -> tuple[Value, Value, Value]:
        """Return how much of the squared weights the best scale and low explain, and those two. No low is positive."""
        b = self.b
        weighted = b.fmul(factors, codes)
        terms = weighted, b.fmul(weighted, codes), b.fmul(weighted, w), b.fmul(factors, w), factors
        sum_codes, sum_squares, sum_products, sum_weights, total = (self._first(self.reduce([term])) for term in terms)
        low = F32(0.0)
        if not self.format.zero:
            determinant = b.fsub(b.fmul(total, sum_squares), b.fmul(sum_codes, sum_codes))
            numerator = b.fsub(b.fmul(sum_squares, sum_weights), b.fmul(sum_codes, sum_products))
            codes_differ = b.fcmp_ordered(">", determinant, b.fmul(b.fmul(total, sum_squares), F32(1e-5)))
            low = self.fmin(b.select(codes_differ, b.fdiv(numerator, determinant), b.fdiv(sum_weights, total)), low)
        scale = b.fdiv(b.fsub(sum_products, b.fmul(low, sum_codes)), self.fmax(sum_squares, F32(1e-30)))
        return b.fadd(b.fmul(scale, sum_products), b.fmul(low, sum_weights)), scale, low

    def _first(self, vector: Value) -> Value:
        return self.b.extract_element(vector, I32(0))
