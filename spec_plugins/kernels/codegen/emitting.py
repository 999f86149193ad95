"""What the generators of LLVM IR have in common.

An operator takes the address of `WIDTH` int64s (its own address, two counters that start at zero, and its fields) and
that of its thread's scratch memory. Every thread calls it, and they share out its work through the first counter.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from llvmlite import ir

from spec_plugins.kernels.formats import Format
from spec_plugins.kernels.native import Cpu

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which then lies in the sum's low bits

Value: TypeAlias = ir.Value
Number: TypeAlias = ir.Value | int


class Emitter:
    """Vectors have `lanes` floats, by default a register's worth. Addresses and indices are int64s."""

    def __init__(self, cpu: Cpu, lanes: int | None = None) -> None:
        self.cpu = cpu
        self.lanes = lanes or cpu.lanes
        self.module = ir.Module()
        self.vector = ir.VectorType(F32, self.lanes)
        self.ints = ir.VectorType(I32, self.lanes)

    def begin(self, name: str, *arguments: ir.Type) -> ir.Function:
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), arguments), name)
        # No loop may become a call of memset, which the JIT might not find.
        set.update(function.attributes, ["nounwind", '"no-builtins"'])
        self.b = ir.IRBuilder(function.append_basic_block())
        return function

    @contextmanager
    def operator(self, name: str, fields: int) -> Iterator[list[Value]]:
        address, self.scratch = self.begin(name, I64, I64).args
        self._counter = self.b.inttoptr(self.b.add(address, I64(8)), I64.as_pointer())
        yield [self.load(I64, address, 3 + index, 8) for index in range(fields)]
        self.b.ret_void()

    def operators(self, *methods: Callable[..., None]) -> str:
        """Emit an operator for each method, with its parameters as the fields. Return the module's text."""
        for method in methods:
            with self.operator(method.__name__, method.__code__.co_argcount - 1) as fields:
                method(*fields)
        return str(self.module)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`."""
        b = self.b
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(condition(), body, after)
        b.position_at_end(body)
        yield
        b.branch(test)
        b.position_at_end(after)

    @contextmanager
    def claimed(self, total: Value, threads: Value | None = None) -> Iterator[Value]:
        """`for i in range(total)`, each turn on whichever thread is free.

        Given the number of `threads`, they claim runs of turns, which shrink so that all finish together.
        """
        b = self.b
        span: list[Value] = []

        def claim() -> Value:
            size = I64(1)
            if threads is not None:
                left = b.sub(total, self.min(total, b.load_atomic(self._counter, "monotonic", 8)))
                size = b.add(b.udiv(left, self.index(threads, 2)), size)
            first = b.atomic_rmw("add", self._counter, size, "seq_cst")
            span.extend((first, self.min(b.add(first, size), total)))
            return b.icmp_signed("<", first, total)

        with self.repeat(claim), self.loop(span[0], span[1], 1) as index:
            yield index

    @contextmanager
    def loop(self, start: Number, stop: Number, step: int) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, for a range that is not empty."""
        b = self.b
        counter = self.variable(_value(start))
        body = b.append_basic_block()
        after = b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.load(counter)
        yield index
        following = b.add(index, I64(step))
        b.store(following, counter)
        b.cbranch(b.icmp_signed("<", following, _value(stop)), body, after)
        b.position_at_end(after)

    def runs(self, total: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Cover `range(total)` with as many runs of each of `sizes` as fit. Each turn emits the code for one size."""
        b = self.b
        start = self.variable(I64(0))
        for size in sizes:
            last = b.sub(total, I64(size))
            with self.repeat(lambda: b.icmp_signed("<=", b.load(start), last)):  # noqa: B023
                first = b.load(start)
                yield first, size
                b.store(b.add(first, I64(size)), start)

    def cases(self, value: Value, choices: Sequence[int]) -> Iterator[int]:
        """`match value`, which is one of `choices`. Each turn emits the code for one."""
        b = self.b
        *bodies, after = (b.append_basic_block() for _ in range(len(choices) + 1))
        switch = b.switch(value, bodies[0])
        for choice, body in zip(choices, bodies, strict=True):
            switch.add_case(I64(choice), body)
            b.position_at_end(body)
            yield choice
            b.branch(after)
        b.position_at_end(after)

    def call(self, intrinsic: str, result: ir.Type, *arguments: Value) -> Value:
        if intrinsic not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [argument.type for argument in arguments]), intrinsic)
        return self.b.call(self.module.globals[intrinsic], arguments)

    def variable(self, initial: Value) -> Value:
        with self.b.goto_entry_block():  # where LLVM turns it into a register
            slot = self.b.alloca(initial.type)
        self.b.store(initial, slot)
        return slot

    def index(self, row: Number, stride: Number, column: Number = 0) -> Value:
        return self.b.add(self.b.mul(_value(row), _value(stride)), _value(column))

    def ceil_div(self, total: Value, size: Number) -> Value:
        return self.b.udiv(self.b.add(total, self.b.sub(_value(size), I64(1))), _value(size))

    def part(self, index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
        """Return the start and the length of one of so many even `parts` of `total`."""
        b = self.b
        start, stop = (b.udiv(b.mul(bound, total), parts) for bound in (index, b.add(index, I64(1))))
        return start, b.sub(stop, start)

    def part_with(self, item: Value, parts: Value, total: Value) -> tuple[Value, Value]:
        """Return the start and the length of the `part` that holds `item`."""
        return self.part(self.b.udiv(self.index(item, parts, self.b.sub(parts, I64(1))), total), parts, total)

    def load(self, kind: ir.Type, base: Value, index: Number, size: int = 4) -> Value:
        return self.b.load(self._pointer(kind, base, self.index(index, size)), align=1)

    def integer(self, table: Value, index: Number) -> Value:
        return self.load(I64, table, index, 8)

    def run_of(self, runs: Value, run: Value) -> list[Value]:
        """Return the expert, the first row and the number of rows of a run, from the table in `kernels/experts.py`."""
        return [self.integer(runs, self.index(run, 3, column)) for column in (1, 2, 3)]

    def _pointer(self, kind: ir.Type, base: Value, offset: Value) -> Value:
        """LLVM folds a constant `offset` into the instruction, where it would give each sum of integers a register."""
        return self.b.bitcast(self.b.gep(self.b.inttoptr(base, I8.as_pointer()), [offset]), kind.as_pointer())

    def floats(self, base: Value, index: Number, fmt: Format = "float32") -> Value:
        """Load a vector of any float format, as float32."""
        if fmt == "float32":
            return self.load(self.vector, base, index)
        if fmt == "float16":
            return self.b.fpext(self.load(ir.VectorType(ir.HalfType(), self.lanes), base, index, 2), self.vector)
        halves = self.b.zext(self.load(ir.VectorType(I16, self.lanes), base, index, 2), self.ints)
        return self.bfloat16(halves, high=False)

    def bfloat16(self, pairs: Value, high: bool) -> Value:
        """Widen one half of each int32."""
        b = self.b
        ints = self.ints
        return b.bitcast(b.and_(pairs, ints(-(1 << 16))) if high else b.shl(pairs, ints(16)), self.vector)

    def to_bfloat16(self, value: Value) -> Value:
        """Round a float or a vector to the nearest, and to even in a tie. Return the bits."""
        b = self.b
        is_vector = value.type == self.vector
        ints, halves = (self.ints, ir.VectorType(I16, self.lanes)) if is_vector else (I32, I16)
        bits = b.bitcast(value, ints)
        rounded = b.add(bits, b.add(b.and_(b.lshr(bits, ints(16)), ints(1)), ints(0x7FFF)))
        return b.trunc(b.select(b.fcmp_ordered("ord", value, value), b.lshr(rounded, ints(16)), ints(0x7FC0)), halves)

    def store(self, value: Value, base: Value, index: Number, size: int = 4) -> None:
        self.b.store(value, self._pointer(value.type, base, self.index(index, size)), align=1)

    def store_as(self, fmt: Format, value: Value, base: Value, index: Number) -> None:
        """Round a vector to any float format, and store it."""
        if fmt == "float16":
            value = self.b.fptrunc(value, ir.VectorType(ir.HalfType(), self.lanes))
        elif fmt == "bfloat16":
            value = self.to_bfloat16(value)
        self.store(value, base, index, 4 if fmt == "float32" else 2)

    def prefetch(self, address: Value, level: int) -> None:
        flags = I32(0), I32(4 - level), I32(1)  # for reading, the cache's level, data
        self.call("llvm.prefetch.p0", ir.VoidType(), self.b.inttoptr(address, I8.as_pointer()), *flags)

    def min(self, left: Value, right: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", left, right), left, right)

    def max(self, left: Value, right: Value) -> Value:
        return self.b.select(self.b.icmp_signed(">", left, right), left, right)

    def fmax(self, left: Value, right: Value) -> Value:
        """If either is NaN, the result is `right`."""
        return self.b.select(self.b.fcmp_ordered(">", left, right), left, right)

    def fmin(self, left: Value, right: Value) -> Value:
        """If either is NaN, the result is `right`."""
        return self.b.select(self.b.fcmp_ordered("<", left, right), left, right)

    def fma(self, left: Value, right: Value, total: Value) -> Value:
        return self.call(f"llvm.fma.v{self.lanes}f32", self.vector, left, right, total)

    def rsqrt(self, x: Value) -> Value:
        return self.b.fdiv(self.vector(1.0), self.call(f"llvm.sqrt.v{self.lanes}f32", self.vector, x))

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """The highest power's coefficient comes first."""
        result = self.vector(coefficients[0])
        for coefficient in coefficients[1:]:
            result = self.fma(result, x, self.vector(coefficient))
        return result

    def exp(self, x: Value) -> Value:
        """`2**n * exp(r)` for a whole `n` and a small `r`, by Taylor's series. `x` is clamped to ±60."""
        b = self.b
        vector = self.vector
        x = b.fneg(self.fmax(vector(-60.0), b.fneg(self.fmax(vector(-60.0), x))))
        shifted = self.fma(x, vector(1 / math.log(2)), vector(ROUNDER))
        r = self.fma(b.fsub(shifted, vector(ROUNDER)), vector(-math.log(2)), x)
        series = self.polynomial(r, [1 / math.factorial(power) for power in reversed(range(7))])
        exponent = b.shl(b.add(b.bitcast(shifted, self.ints), self.ints(127)), self.ints(23))
        return b.fmul(series, b.bitcast(exponent, vector))

    def sigmoid(self, x: Value) -> Value:
        return self.b.fdiv(self.vector(1.0), self.b.fadd(self.vector(1.0), self.exp(self.b.fneg(x))))

    def swish(self, x: Value) -> Value:
        return self.b.fmul(x, self.sigmoid(x))

    def constant(self, field: Value) -> Value:
        """Spread a field that holds the bits of a float32."""
        return self.splat(self.b.bitcast(self.b.trunc(field, I32), F32))

    def pick(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """Return the given `lanes` of `left` and `right`, which are numbered as if laid end to end."""
        return self.b.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))

    def splat(self, value: Value) -> Value:
        return self.spread(self.b.insert_element(ir.VectorType(value.type, self.lanes)(None), value, I32(0)))

    def spread(self, vector: Value) -> Value:
        """Copy the first lane to all."""
        return self.pick(vector, vector, [0] * self.lanes)

    def reduce(self, vectors: Sequence[Value], combine: Callable[..., Value] | None = None) -> Value:
        """A vector whose lane `i` is the sum of `vectors[i]`. Each is summed by halves, however many there are."""
        level = list(vectors)
        run = self.lanes
        while run > 1:
            lower = [lane for lane in range(2 * self.lanes) if lane % run < run // 2]
            run //= 2
            halves = lower, [lane + run for lane in lower]
            pairs = zip(level[::2], [*level[1::2], level[-1]], strict=False)
            level = [(combine or self.b.fadd)(*(self.pick(*pair, half) for half in halves)) for pair in pairs]
        return level[0]

    def transpose(self, vectors: Sequence[Value]) -> list[Value]:
        """Return the columns of a square. Each step swaps blocks across the diagonal, of twice the last size."""
        lanes = self.lanes
        rows = list(vectors)
        for size in (1 << step for step in range(lanes.bit_length() - 1)):
            upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
            lower = [lane + size for lane in upper]
            for row in (row for row in range(lanes) if not row & size):
                pair = rows[row], rows[row + size]
                rows[row] = self.pick(*pair, upper)
                rows[row + size] = self.pick(*pair, lower)
        return rows

    def fence(self, vectors: Sequence[Value]) -> None:
        """Have `vectors` computed before any later load. Left alone, LLVM loads early and runs out of registers."""
        kind = ir.FunctionType(ir.VoidType(), [vector.type for vector in vectors])
        register = "w," if self.cpu.is_arm else "v,"
        self.b.asm(kind, "", register * len(vectors) + "~{memory}", list(vectors), side_effect=True)


def _value(number: Number) -> Value:
    return I64(number) if isinstance(number, int) else number
