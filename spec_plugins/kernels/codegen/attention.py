"""LLVM IR for attention in which a query's result depends only on the keys that it sees, and on their order.

A first pass finds each query's scores and their maximum. A second adds up the weights and the weighted values, one key
after another. A hidden key adds exactly zero, so padding, gaps and other branches of a tree change no bit.

A job is one key head and one span: a few tokens of one row, which share the work of widening each tile of keys.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from llvmlite import ir

from spec_plugins.kernels.codegen.emitting import F32, I32, I64, Emitter, Value
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BLOCK_SIZE

HIDDEN = -3e4  # a mask this low hides its key; float16's lowest value is about twice that
_AHEAD = 2 * BLOCK_SIZE  # positions by which prefetching leads
_LINE_BYTES = 64


def build(cpu: Cpu, fmt: Format, size: int, lanes: int, is_paged: bool) -> str:
    """For keys and values in `fmt`, and heads of this `size`, which `lanes` divides."""
    emitter = _Attention(cpu, fmt, size, lanes, is_paged)
    with emitter.operator("attend", len(fields(_Fields))) as values:
        emitter.attend(_Fields(*values))
    return str(emitter.module)


@dataclass
class _Fields:
    x: Value  # float32 [tokens, heads, size]: the queries; each is overwritten by its result
    spans: Value  # int64 [num_spans, 4]: the first token, the number of tokens, the row, and the number of keys
    num_spans: Value
    heads: Value
    key_heads: Value
    length: Value  # the most keys of any span
    keys: Value  # [rows, key_heads, length, size]; strides count elements
    key_row_stride: Value
    key_head_stride: Value
    key_stride: Value
    values: Value
    value_row_stride: Value
    value_head_stride: Value
    value_stride: Value
    block_tables: Value  # if paged, int64 [rows, table_width]: what each block adds to `keys` and `values`, in bytes
    table_width: Value
    mask: Value  # float32 [tokens, heads, length + lanes], added to the scores
    mask_token_stride: Value
    mask_head_stride: Value
    scale: Value  # the bits of a float32
    softcap: Value  # the same; 0 for none
    sinks: Value  # float32 [heads], or 0: the score of a further key, whose value is zero


class _Attention(Emitter):
    """Scratch memory has a tile [lanes, size] and a vector, then each query's peaks, total, results and scores."""

    def __init__(self, cpu: Cpu, fmt: Format, size: int, lanes: int, is_paged: bool) -> None:
        super().__init__(cpu, lanes)
        self.fmt = fmt
        self.size = size
        self.is_paged = is_paged
        self.parts = range(0, size, lanes)
        # Offsets in a query's state.
        self.peaks = 0
        self.total = lanes
        self.results = 2 * lanes
        self.scores = 2 * lanes + size

    def attend(self, call: _Fields) -> None:
        b = self.b
        lanes = self.lanes
        vector = self.vector
        self.fields = call
        self.group = b.udiv(call.heads, call.key_heads)
        self.state_floats = self.index(self.ceil_div(call.length, lanes), lanes, self.scores)
        with self.claimed(b.mul(call.num_spans, call.key_heads)) as job:
            self.key_head = b.udiv(job, call.num_spans)
            span = self.index(b.urem(job, call.num_spans), 4 * 8, call.spans)
            self.first, self.count, row, self.num_keys = (self.load(I64, span, column, 8) for column in range(4))
            with self._queries() as (_, _, state):
                self.store(vector(-math.inf), state, self.peaks)
                for offset in range(self.total, self.scores, lanes):
                    self.store(vector(None), state, offset)
            keys = call.keys, call.key_row_stride, call.key_head_stride, call.key_stride
            with self._tiles(row, *keys) as position, self._queries() as query:
                self._score(position, *query)
            with self._queries() as (_, _, state):
                self._finish_peak(state)
            values = call.values, call.value_row_stride, call.value_head_stride, call.value_stride
            with self._tiles(row, *values) as position, self._queries() as (_, _, state):
                self._add_values(position, state)
            with self._queries() as (x, _, state):
                total = self.fmax(vector(1e-30), self.floats(state, self.total))  # a query that sees nothing gets 0
                for k in self.parts:
                    self.store(b.fdiv(self.floats(state, self.results + k), total), x, k)

    def _finish_peak(self, state: Value) -> None:
        """Spread the query's highest score over a vector, and start its total with its sink's weight."""
        b = self.b
        peak = self.spread(self.reduce([self.floats(state, self.peaks)], self.fmax))
        self.store(peak, state, self.peaks)
        with b.if_then(b.icmp_signed("!=", self.fields.sinks, I64(0))):
            sink = self.splat(self.load(F32, self.fields.sinks, self.head))
            peak = self.fmax(sink, peak)
            self.store(peak, state, self.peaks)
            self.store(self.exp(b.fsub(sink, peak)), state, self.total)

    @contextmanager
    def _queries(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the job's queries. Yield the addresses of each one, of its mask and of its state."""
        b = self.b
        call = self.fields
        with self.loop(0, self.count, 1) as step, self.loop(0, self.group, 1) as member:
            token = b.add(self.first, step)
            self.head = head = self.index(self.key_head, self.group, member)
            x = self.index(self.index(token, call.heads, head), 4 * self.size, call.x)
            mask = self.index(token, call.mask_token_stride, b.mul(head, call.mask_head_stride))
            state = self.index(self.index(step, self.group, member), self.state_floats, self.lanes * (self.size + 1))
            yield x, self.index(mask, 4, call.mask), self.index(state, 4, self.scratch)

    @contextmanager
    def _tiles(self, row: Value, base: Value, row_stride: Value, head_stride: Value, stride: Value) -> Iterator[Value]:
        """Loop over the tiles that some query sees. Widen each into the scratch memory, and yield its first position.

        A position that no query sees is not read, since it may hold anything.
        """
        b = self.b
        lanes = self.lanes
        start = self.index(row, row_stride, b.mul(self.key_head, head_stride))
        with self.loop(0, self.num_keys, lanes) as position:
            seen = self.variable(ir.VectorType(ir.IntType(1), lanes)(None))
            with self._queries() as (_, mask, _):
                b.store(b.or_(b.load(seen), self._visible(mask, position)), seen)
            bits = b.zext(b.bitcast(b.load(seen), ir.IntType(lanes)), I64)
            with b.if_then(b.icmp_signed("!=", bits, I64(0))):
                block, offset = self._block(row, base, position)
                last_tile = b.and_(b.sub(self.num_keys, I64(1)), I64(-lanes))
                later_block, later_offset = self._block(row, base, self.min(b.add(position, I64(_AHEAD)), last_tile))
                with self.loop(0, lanes, 1) as lane:
                    if self.is_paged:
                        self._prefetch(later_block, self.index(b.add(later_offset, lane), stride, start))
                    source = self.index(b.add(offset, lane), stride, start)
                    target = self.index(lane, self.size)
                    with b.if_else(b.trunc(b.lshr(bits, lane), ir.IntType(1))) as branches:
                        for is_seen, branch in zip((True, False), branches, strict=True):
                            with branch:
                                for k in self.parts:
                                    at = b.add(source, I64(k))
                                    value = self.floats(block, at, self.fmt) if is_seen else self.vector(None)
                                    self.store(value, self.scratch, b.add(target, I64(k)))
                yield position

    def _prefetch(self, block: Value, index: Value) -> None:
        """Fetch one position of one head. The CPU cannot foresee where the next block lies."""
        itemsize = FORMATS[self.fmt].bits // 8
        address = self.index(index, itemsize, block)
        for line in range(0, self.size * itemsize, _LINE_BYTES):
            self.prefetch(self.b.add(address, I64(line)), level=2)

    def _block(self, row: Value, base: Value, position: Value) -> tuple[Value, Value]:
        """Return the address of the block that holds `position`, and its index there. A contiguous row is one block."""
        if not self.is_paged:
            return base, position
        b = self.b
        call = self.fields
        entry = self.index(row, call.table_width, b.udiv(position, I64(BLOCK_SIZE)))
        return b.add(base, self.load(I64, call.block_tables, entry, 8)), b.urem(position, I64(BLOCK_SIZE))

    def _visible(self, mask: Value, position: Value) -> Value:
        b = self.b
        left = self.splat(b.trunc(b.sub(self.num_keys, position), I32))
        inside = b.icmp_signed("<", self.ints(list(range(self.lanes))), left)
        return b.and_(inside, b.fcmp_unordered(">", self.floats(mask, position), self.vector(HIDDEN)))

    def _score(self, position: Value, x: Value, mask: Value, state: Value) -> None:
        b = self.b
        vector = self.vector
        dots = [vector(None)] * self.lanes
        for k in self.parts:
            query = self.floats(x, k)
            dots = [self.fma(query, self._tile(lane, k), dot) for lane, dot in enumerate(dots)]
        scores = self.variable(b.fmul(self.reduce(dots), self.constant(self.fields.scale)))
        with b.if_then(b.icmp_signed("!=", self.fields.softcap, I64(0))):
            cap = self.constant(self.fields.softcap)  # tanh(x) is 2 * sigmoid(2 * x) - 1
            sigmoid = self.sigmoid(b.fdiv(b.fmul(b.load(scores), vector(2.0)), cap))
            b.store(b.fmul(self.fma(sigmoid, vector(2.0), vector(-1.0)), cap), scores)
        masked = b.fadd(b.load(scores), self.floats(mask, position))
        masked = b.select(self._visible(mask, position), masked, vector(-math.inf))
        self.store(masked, state, b.add(position, I64(self.scores)))
        self.store(self.fmax(masked, self.floats(state, self.peaks)), state, self.peaks)

    def _add_values(self, position: Value, state: Value) -> None:
        b = self.b
        vector = self.vector
        lanes = self.lanes
        scores = self.floats(state, b.add(position, I64(self.scores)))
        weights = self.exp(b.fsub(scores, self.floats(state, self.peaks)))
        weights = b.select(b.fcmp_ordered("==", scores, vector(-math.inf)), vector(None), weights)
        self.store(weights, self.scratch, lanes * self.size)
        self.fence([])  # a broadcast from memory takes none of the ports that the sums need
        total = self.floats(state, self.total)
        at_once = self.cpu.registers // 2
        for start in range(0, len(self.parts), at_once):
            parts = self.parts[start : start + at_once]
            sums = [self.floats(state, self.results + k) for k in parts]
            for lane in range(lanes):
                weight = self.splat(self.load(F32, self.scratch, lanes * self.size + lane))
                sums = [self.fma(weight, self._tile(lane, k), total_k) for k, total_k in zip(parts, sums, strict=True)]
                total = total if start else b.fadd(total, weight)
            for k, total_k in zip(parts, sums, strict=True):
                self.store(total_k, state, self.results + k)
        self.store(total, state, self.total)

    def _tile(self, lane: int, k: int) -> Value:
        return self.floats(self.scratch, lane * self.size + k)
