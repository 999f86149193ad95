"""LLVM IR for `y = x @ w.T`, where `x` is a few float32 rows and `w` is far too large for the CPU's caches.

The time goes into reading `w`, so the kernel reads it once: it takes `TILE` weight rows, widens them to
float32 in registers, and multiplies them with every row of `x` while it prefetches what is next. Each output is
summed in one fixed order, so a row's result depends neither on the other rows nor on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from spec_plugins.kernels.formats import GROUP, TILE, WEIGHT_BITS, Format

CHUNK = 32  # weight rows that a thread claims at a time
CACHE_LINE = 64
NEAR = 512  # bytes

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def build(fmt: Format, lanes: int, block: int, near: bool) -> str:
    """A module whose `worker(job)` every thread runs; `job` is the fields of `_Job` and a zero, as int64s.

    `lanes` floats fill a vector register, and `block` rows of `x` fit the registers beside one tile.
    `near` prefetches a little ahead in each row of the tile, and otherwise the next tile is prefetched.
    """
    return str(_Emitter(fmt, lanes, block, near).module)


@dataclass
class _Job:
    x: ir.Value  # address of float32 [rows, inner]
    weight: ir.Value  # address of [outer, inner], in the kernel's format
    scales: ir.Value  # address; see `formats`
    y: ir.Value  # address of float32 [rows, outer]
    rows: ir.Value
    outer: ir.Value
    inner: ir.Value


class _Emitter:
    def __init__(self, fmt: Format, lanes: int, block: int, near: bool) -> None:
        self.fmt, self.lanes, self.block, self.near = fmt, lanes, block, near
        self.step = GROUP if fmt == "int4" else lanes  # columns per turn of the inner loop
        self.vector = ir.VectorType(F32, lanes)
        self.module = ir.Module()
        self.fma = self._declare(f"llvm.fma.v{lanes}f32", self.vector, *[self.vector] * 3)
        self.prefetch = self._declare("llvm.prefetch.p0", ir.VoidType(), I8.as_pointer(), I32, I32, I32)

        worker = self._declare("worker", ir.VoidType(), I64.as_pointer())
        worker.attributes.add("nounwind")
        self.b = b = ir.IRBuilder(worker.append_basic_block())
        *fields, next_chunk = (b.gep(worker.args[0], [I64(i)]) for i in range(8))
        self.job = job = _Job(*map(b.load, fields))
        self.row_bytes = self._bytes(job.inner)

        claim, work, done = (worker.append_basic_block() for _ in range(3))
        b.branch(claim)
        b.position_at_end(claim)
        first = b.atomic_rmw("add", next_chunk, I64(CHUNK), "monotonic")
        b.cbranch(b.icmp_signed("<", first, job.outer), work, done)
        b.position_at_end(work)
        with self._loop(first, self._min(b.add(first, I64(CHUNK)), job.outer), TILE) as n:
            self._tile(self._min(n, b.sub(job.outer, I64(TILE))))  # a ragged last tile overlaps the one before
        b.branch(claim)
        b.position_at_end(done)
        b.ret_void()

    def _tile(self, n: ir.Value) -> None:
        """Weight rows `n` to `n + TILE` against all of `x`, a block of rows at a time."""
        b, job = self.b, self.job
        blocks = b.udiv(b.add(job.rows, I64(self.block - 1)), I64(self.block))
        # The blocks share the prefetch of the next tile evenly, so that memory is busy all the while.
        next_tile = b.add(job.weight, b.mul(b.add(n, I64(TILE)), self.row_bytes))
        share = b.udiv(b.mul(self.row_bytes, I64(TILE)), blocks)
        pace = b.udiv(b.add(I64(self._tile_step_bytes - 1), blocks), blocks)
        with self._loop(I64(0), blocks, 1) as i:
            m = b.udiv(b.mul(i, job.rows), blocks)
            height = b.sub(b.udiv(b.mul(b.add(i, I64(1)), job.rows), blocks), m)
            ahead = b.add(next_tile, b.mul(i, share))
            for count in range(1, self.block + 1):
                with b.if_then(b.icmp_signed("==", height, I64(count))):
                    self._block(n, m, count, ahead, pace)

    def _block(self, n: ir.Value, m: ir.Value, count: int, ahead: ir.Value, pace: ir.Value) -> None:
        """`y[m : m + count, n : n + TILE]`, with one vector accumulator for each output."""
        b, job = self.b, self.job
        weight_rows = [b.add(n, I64(r)) for r in range(TILE)]
        x_rows = [b.add(m, I64(c)) for c in range(count)]
        sums = [[self._variable(self.vector(None)) for _ in x_rows] for _ in weight_rows]
        cursor = self._variable(ahead)
        with self._loop(I64(0), job.inner, self.step) as k:
            if self.near:
                for row in weight_rows:
                    self._prefetch(b.add(job.weight, self._index(row, self.row_bytes, self._bytes(k))), NEAR, level=1)
            else:
                for offset in range(0, self._tile_step_bytes, CACHE_LINE):
                    self._prefetch(b.load(cursor), offset, level=2)
                b.store(b.add(b.load(cursor), pace), cursor)
            for part in range(0, self.step, self.lanes):
                column = b.add(k, I64(part))
                xs = [self._load(self.vector, job.x, self._index(row, job.inner, column), 4) for row in x_rows]
                for row, row_sums in zip(weight_rows, sums, strict=True):
                    w = self._weights(row, k, part)
                    for x, total in zip(xs, row_sums, strict=True):
                        b.store(b.call(self.fma, [w, x, b.load(total)]), total)
        for row, row_sums in zip(weight_rows, sums, strict=True):
            for x_row, total in zip(x_rows, row_sums, strict=True):
                value = self._sum_lanes(b.load(total))
                if self.fmt == "int8":
                    value = b.fmul(value, self._load(F32, job.scales, row, 4))
                address = b.add(job.y, b.mul(self._index(x_row, job.outer, row), I64(4)))
                b.store(value, b.inttoptr(address, F32.as_pointer()))

    def _prefetch(self, base: ir.Value, offset: int, level: int) -> None:
        address = self.b.inttoptr(self.b.add(base, I64(offset)), I8.as_pointer())
        self.b.call(self.prefetch, [address, I32(0), I32(4 - level), I32(1)])  # for reading, the cache's level, data

    def _weights(self, row: ir.Value, k: ir.Value, part: int) -> ir.Value:
        """`w[row, k + part : k + part + lanes]` as float32."""
        b, job = self.b, self.job
        ints = ir.VectorType(I32, self.lanes)
        start = b.add(job.weight, self._index(row, self.row_bytes, self._bytes(k)))

        def load(element: ir.Type, offset: int = 0) -> ir.Value:
            return self._load(ir.VectorType(element, self.lanes), start, I64(offset), 1)

        match self.fmt:
            case "float32":
                return load(F32)
            case "float16":
                return b.fpext(load(ir.HalfType()), self.vector)
            case "bfloat16":
                return b.bitcast(b.shl(b.zext(load(I16), ints), ints(16)), self.vector)
            case "int8":
                return b.sitofp(b.sext(load(I8), ints), self.vector)
        high, offset = divmod(part, GROUP // 2)
        packed = b.zext(load(I8, offset), ints)
        codes = b.lshr(packed, ints(4)) if high else b.and_(packed, ints(15))
        group = b.udiv(self._index(row, job.inner, k), I64(GROUP))
        pair = self._splat(self._load(I32, job.scales, group, 4))  # two bfloat16s
        scale = b.bitcast(b.shl(pair, ints(16)), self.vector)
        low = b.bitcast(b.and_(pair, ints(-(1 << 16))), self.vector)
        return b.call(self.fma, [b.sitofp(codes, self.vector), scale, low])

    @property
    def _tile_step_bytes(self) -> int:
        return TILE * self.step * WEIGHT_BITS[self.fmt] // 8

    def _bytes(self, columns: ir.Value) -> ir.Value:
        bits = WEIGHT_BITS[self.fmt]
        return self.b.mul(columns, I64(bits // 8)) if bits >= 8 else self.b.udiv(columns, I64(8 // bits))

    def _sum_lanes(self, value: ir.Value) -> ir.Value:
        b, width = self.b, self.lanes
        while width > 1:
            width //= 2
            pick = ir.VectorType(I32, width)
            halves = (b.shuffle_vector(value, value, pick(list(range(i, i + width)))) for i in (0, width))
            value = b.fadd(*halves)
        return b.extract_element(value, I32(0))

    def _splat(self, value: ir.Value) -> ir.Value:
        zeros = ir.VectorType(I32, self.lanes)(None)
        return self.b.shuffle_vector(self.b.insert_element(zeros, value, I32(0)), zeros, zeros)

    def _load(self, kind: ir.Type, base: ir.Value, index: ir.Value, size: int) -> ir.Value:
        address = self.b.add(base, self.b.mul(index, I64(size)))
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def _index(self, row: ir.Value, stride: ir.Value, column: ir.Value) -> ir.Value:
        return self.b.add(self.b.mul(row, stride), column)

    def _min(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.b.select(self.b.icmp_signed("<", left, right), left, right)

    def _variable(self, initial: ir.Value) -> ir.Value:
        with self.b.goto_entry_block():  # where LLVM turns it into a register
            slot = self.b.alloca(initial.type)
        self.b.store(initial, slot)
        return slot

    def _declare(self, name: str, result: ir.Type, *arguments: ir.Type) -> ir.Function:
        return ir.Function(self.module, ir.FunctionType(result, arguments), name)

    @contextmanager
    def _loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """`for i in range(start, stop, step)`, for a range that is not empty."""
        b = self.b
        counter = self._variable(start)
        body, after = b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.load(counter)
        yield index
        following = b.add(index, I64(step))
        b.store(following, counter)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)
