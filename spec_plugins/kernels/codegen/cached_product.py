"""LLVM IR for a product of small float32 matrices that lie in the CPU's cache, as a step of another operator."""

from collections.abc import Callable
from dataclasses import dataclass

from spec_plugins.kernels.codegen.emitting import F32, Emitter, Value

STEP = 4  # of the depth, in one turn of the innermost loop
_ROW_COUNTS = (6, 3, 1)  # that are summed together, in registers
_MAX_VECTORS = 8  # of one row: so many sums hide an addition's latency


@dataclass(frozen=True)
class CachedProduct:
    """[M, depth] times [depth, width]. Each output is summed in the depth's order, so it does not depend on M."""

    emitter: Emitter
    depth: int  # a multiple of `STEP`
    width: int  # and of the lanes
    result_stride: int
    accumulates: bool
    on_step: Callable[[Value], None]  # emits more work into the innermost loop, given the place in the depth

    def __call__(self, left: Value, right: Value, result: Value, M: Value) -> None:
        emitter = self.emitter
        for m, num_rows in emitter.runs(M, _ROW_COUNTS):
            at_once = emitter.lanes * min(_MAX_VECTORS, emitter.cpu.registers * 3 // 4 // num_rows)
            whole = self.width - self.width % at_once
            for start, stop, num_columns in ((0, whole, at_once), (whole, self.width, self.width - whole)):
                if start < stop:
                    with emitter.loop(start, stop, num_columns) as n:
                        rows = emitter.index(m, 4 * self.depth, left)
                        columns = emitter.index(n, 4, right)
                        outputs = emitter.index(emitter.index(m, self.result_stride, n), 4, result)
                        self._block(rows, columns, outputs, num_rows, num_columns)

    def _block(self, left: Value, right: Value, result: Value, num_rows: int, num_columns: int) -> None:
        emitter = self.emitter
        b = emitter.b
        places = [(m, n) for m in range(num_rows) for n in range(0, num_columns, emitter.lanes)]
        if num_rows * emitter.lanes < num_columns:  # registers then hold the factors, which are fewer than the vectors
            places.sort(key=lambda place: place[1])
        variables = {}
        for m, n in places:
            initial = emitter.floats(result, m * self.result_stride + n) if self.accumulates else emitter.vector(None)
            variables[m, n] = emitter.variable(initial)
        with emitter.loop(0, self.depth, STEP) as k:
            self.on_step(k)
            sums = {place: b.load(variable) for place, variable in variables.items()}
            factors = emitter.index(k, 4, left)
            vectors = emitter.index(k, 4 * self.width, right)
            for step in range(STEP):
                for m, n in places:
                    factor = emitter.splat(emitter.load(F32, factors, m * self.depth + step))
                    sums[m, n] = emitter.fma(factor, emitter.floats(vectors, step * self.width + n), sums[m, n])
                emitter.fence(list(sums.values()))
            for place, variable in variables.items():
                b.store(sums[place], variable)
        for (m, n), variable in variables.items():
            emitter.store(b.load(variable), result, m * self.result_stride + n)
