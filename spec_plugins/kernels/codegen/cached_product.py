"""LLVM IR for a product of small float32 matrices that lie in the CPU's cache, as a step of another operator."""

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value

_ROW_COUNTS = (6, 3, 1)  # that are summed together, in registers
_MAX_VECTORS = 8  # of one row: so many sums hide an addition's latency
_UNROLLED = 4  # steps of the depth


def multiply(
    emitter: Emitter, left: Value, right: Value, result: Value, shape: tuple[Value, int, int], accumulates: bool
) -> None:
    """Set or add to `result` [M, N] the product of `left` [M, K] and `right` [K, N], for the `shape` (M, N, K).

    Each output is summed along K in order, so it does not depend on M. The lanes divide N, and 4 divides K.
    """
    M, N, K = shape
    for m, count in emitter.runs(M, _ROW_COUNTS):
        width = emitter.lanes * min(_MAX_VECTORS, emitter.cpu.registers * 3 // 4 // count)
        whole = N - N % width
        for start, stop, step in ((0, whole, width), (whole, N, N - whole)):
            if start < stop:
                with emitter.loop(start, stop, step) as n:
                    rows = emitter.index(m, 4 * K, left)
                    columns = emitter.index(n, 4, right)
                    outputs = emitter.index(emitter.index(m, N, n), 4, result)
                    _multiply_block(emitter, rows, columns, outputs, count, step, N, K, accumulates)


def _multiply_block(
    emitter: Emitter, left: Value, right: Value, result: Value, rows: int, width: int, N: int, K: int, accumulates: bool
) -> None:
    b = emitter.b
    columns = range(0, width, emitter.lanes)
    places = [(m, n) for m in range(rows) for n in columns]
    initial = (emitter.floats(result, m * N + n) if accumulates else emitter.vector(None) for m, n in places)
    variables = dict(zip(places, map(emitter.variable, initial), strict=True))
    with emitter.loop(0, K, _UNROLLED) as k:
        sums = {place: b.load(variable) for place, variable in variables.items()}
        factors = emitter.index(k, 4, left)
        vectors = emitter.index(k, 4 * N, right)
        for step in range(_UNROLLED):
            for m, n in places if rows >= len(columns) else sorted(places, key=lambda place: place[1]):
                factor = emitter.splat(emitter.load(F32, factors, m * K + step))
                sums[m, n] = emitter.fma(factor, emitter.floats(vectors, step * N + n), sums[m, n])
            emitter.fence(list(sums.values()))
        for place, variable in variables.items():
            b.store(sums[place], variable)
    for (m, n), variable in variables.items():
        emitter.store(b.load(variable), result, m * N + n)
