"""LLVM IR for attention in which a query's result depends only on the keys that it sees, and on their order.

A job is one key head and one span: a few tokens of one row. Their queries, for all heads of the group, share each read
of a tile of keys. A first pass multiplies the queries by the transposed tiles, and finds each query's highest score.
A second multiplies the weights by the values, adding one key after another. The weights' total is summed in integers.
A hidden key adds exactly zero, so padding, gaps and other branches of a tree change no bit.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import reduce

from llvmlite import ir

from spec_plugins.kernels.codegen.cached_product import multiply
from spec_plugins.kernels.codegen.emitting import F32, I32, I64, Emitter, Number, Value
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BLOCK_SIZE, KEY_TILE, LINE

HIDDEN = -3e4  # a mask this low hides its key; float16's lowest value is about twice that
_AHEAD = 2 * KEY_TILE  # positions by which prefetching leads
LEVEL = 2
_ONE = 2.0**30  # a weight of 1, in the integers of the total
_ALL_SEEN = (1 << KEY_TILE) - 1


def build(cpu: Cpu, fmt: Format, size: int, lanes: int, is_paged: bool) -> str:
    """For keys and values in `fmt`, and heads of this `size`, which `lanes` divides."""
    emitter = _Attention(cpu, fmt, size, lanes, is_paged)
    with emitter.operator("attend", len(fields(_Fields))) as values:
        emitter.attend(_Fields(*values))
    return str(emitter.module)


@dataclass
class _Fields:
    x: Value  # float32 [tokens, heads, size]: the queries; each is overwritten by its result
    spans: Value  # int64 [num_spans, 4]: the first token, the number of tokens, the row, and the first masked key
    num_spans: Value
    bounds: Value  # int64 [tokens, 2]: the start and the stop of the keys that each token may see
    heads: Value
    key_heads: Value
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
    mask: Value  # float32 [tokens, heads, length + KEY_TILE], added to the scores from the first masked key on
    mask_token_stride: Value
    mask_head_stride: Value
    scale: Value  # the bits of a float32
    softcap: Value  # the same; 0 for none
    sinks: Value  # float32 [heads], or 0: the score of a further key, whose value is zero


@dataclass
class _Query:
    index: Value  # in its job
    token: Value
    head: Value


class _Attention(Emitter):
    def __init__(self, cpu: Cpu, fmt: Format, size: int, lanes: int, is_paged: bool) -> None:
        super().__init__(cpu, lanes)
        self.fmt = fmt
        self.itemsize = FORMATS[fmt].bits // 8
        self.size = size
        self.is_paged = is_paged
        self.longs = ir.VectorType(I64, lanes)
        self.key_runs = range(0, KEY_TILE, lanes)  # a tile's keys, a vector at a time

    def attend(self, call: _Fields) -> None:
        b = self.b
        self.fields = call
        self.group = b.udiv(call.heads, call.key_heads)
        with self.claimed(b.mul(call.num_spans, call.key_heads)) as job:
            self.key_head = b.udiv(job, call.num_spans)
            span = self.index(b.urem(job, call.num_spans), 4 * 8, call.spans)
            self.first, self.count, self.row, self.first_masked = (self.integer(span, column) for column in range(4))
            self.num_queries = b.mul(self.count, self.group)
            self._find_bounds()
            self._lay_out_scratch()
            with self._queries() as query:
                self._begin_scores(query)
            with self._tiles() as position:
                self._score_tile(position)
            with self._queries() as query:
                self._begin_sums(query)
            with self._tiles() as position:
                self._add_tile(position)
            with self._queries() as query:
                self._store_result(query)

    def _find_bounds(self) -> None:
        """Some query may see the keys from `start` to `stop`. All see those from `clear_start` to `clear_stop`."""
        b = self.b
        picks = (0, self.min), (1, self.max), (0, self.max), (1, self.min)
        extremes = [self.variable(self._bound(self.first, side)) for side, _ in picks]
        with self.loop(self.first, b.add(self.first, self.count), 1) as token:
            for extreme, (side, pick) in zip(extremes, picks, strict=True):
                b.store(pick(b.load(extreme), self._bound(token, side)), extreme)
        start, self.stop, self.clear_start, clear_stop = map(b.load, extremes)
        self.start = b.and_(start, I64(-KEY_TILE))
        self.clear_stop = self.min(clear_stop, self.first_masked)

    def _lay_out_scratch(self) -> None:
        """`Spans.scratch_bytes` adds these sizes up."""
        self.zeros = self.scratch  # a key's worth, read in the place of one that no query sees
        self.tile = self.index(self.size, 4, self.zeros)  # float32 [size, KEY_TILE] keys, or [KEY_TILE, size] values
        self.operands = self.index(self.size, 4 * KEY_TILE, self.tile)  # [queries, size]: the queries, then the sums
        self.peaks = self.index(self.num_queries, 4 * self.size, self.operands)  # a vector for each query
        self.totals = self.index(self.num_queries, 4 * self.lanes, self.peaks)  # the same, of int64s
        self.records = self.index(self.num_queries, 8 * self.lanes, self.totals)
        self._clear(self.zeros)

    def _record(self, position: Value) -> tuple[Value, Value]:
        """Return the addresses of a tile's `_seen` bits, and of its scores [queries, KEY_TILE]."""
        tile = self.b.udiv(self.b.sub(position, self.start), I64(KEY_TILE))
        record = self.index(tile, self.index(self.num_queries, 4 * KEY_TILE, LINE), self.records)
        return record, self.b.add(record, I64(LINE))

    # The scores.

    def _begin_scores(self, query: _Query) -> None:
        with self.loop(0, self.size, self.lanes) as k:
            scaled = self.b.fmul(self.floats(self._x(query), k), self.constant(self.fields.scale))
            self.store(scaled, self._operand(query), k)
        self.store(self.vector(-math.inf), self.peaks, self.index(query.index, self.lanes))

    def _score_tile(self, position: Value) -> None:
        b = self.b
        call = self.fields
        record, scores = self._record(position)
        ends_clear = b.icmp_signed("<=", b.add(position, I64(KEY_TILE)), self.clear_stop)
        is_partial = b.not_(b.and_(b.icmp_signed(">=", position, self.clear_start), ends_clear))
        seen = self._seen(position, is_partial)
        self.store(seen, record, 0)
        with b.if_then(b.icmp_signed("!=", seen, I64(0))):
            layout = call.keys, call.key_row_stride, call.key_head_stride, call.key_stride
            with self._sources(position, seen, *layout) as (run, sources):
                self._transpose_keys(run, sources)
            multiply(self, self.operands, self.tile, scores, (self.num_queries, KEY_TILE, self.size), accumulates=False)
            with b.if_then(b.icmp_signed("!=", call.softcap, I64(0))):
                self._cap(scores)
            with b.if_then(is_partial), self._queries() as query, self.loop(0, KEY_TILE, self.lanes) as run:
                place = self.index(query.index, KEY_TILE, run)
                is_visible, bias = self._visible(query, b.add(position, run))
                masked = b.select(is_visible, b.fadd(self.floats(scores, place), bias), self.vector(-math.inf))
                self.store(masked, scores, place)
            with self.loop(0, self.num_queries, 1) as index:
                peak = self.floats(self.peaks, self.index(index, self.lanes))
                for run in self.key_runs:
                    peak = self.fmax(self.floats(scores, self.index(index, KEY_TILE, run)), peak)
                self.store(peak, self.peaks, self.index(index, self.lanes))

    def _seen(self, position: Value, is_partial: Value) -> Value:
        """Return a bit for each key of a tile that some query sees."""
        b = self.b
        seen = self.variable(b.select(is_partial, I64(0), I64(_ALL_SEEN)))
        with b.if_then(is_partial), self._queries() as query, self.loop(0, KEY_TILE, self.lanes) as run:
            is_visible, _ = self._visible(query, b.add(position, run))
            bits = b.zext(b.bitcast(is_visible, ir.IntType(self.lanes)), I64)
            b.store(b.or_(b.load(seen), b.shl(bits, run)), seen)
        return b.load(seen)

    def _visible(self, query: _Query, position: Value) -> tuple[Value, Value]:
        """For a vector of keys, return whether the query sees each, and what the mask adds to its score."""
        b = self.b
        call = self.fields
        bounds = position, self._bound(query.token, 0), self._bound(query.token, 1), self.first_masked
        first, start, stop, first_masked = (self.splat(b.trunc(bound, I32)) for bound in bounds)
        keys = b.add(first, self.ints(list(range(self.lanes))))
        mask = self.index(query.token, call.mask_token_stride, self.index(query.head, call.mask_head_stride, position))
        bias = b.select(b.icmp_signed(">=", keys, first_masked), self.floats(call.mask, mask), self.vector(None))
        is_inside = b.and_(b.icmp_signed(">=", keys, start), b.icmp_signed("<", keys, stop))
        return b.and_(is_inside, b.fcmp_unordered(">", bias, self.vector(HIDDEN))), bias

    def _transpose_keys(self, run: Value, sources: list[Value]) -> None:
        """bfloat16s move in pairs, which halves the shuffles."""
        in_pairs = self.fmt == "bfloat16" and self.size % (2 * self.lanes) == 0
        with self.loop(0, self.size, self.lanes << in_pairs) as k:
            if in_pairs:
                pairs = self.transpose([self.load(self.ints, source, k, 2) for source in sources])
                columns = [self.bfloat16(pair, high) for pair in pairs for high in (False, True)]
            else:
                columns = self.transpose([self.floats(source, k, self.fmt) for source in sources])
            target = self.index(self.index(k, KEY_TILE, run), 4, self.tile)
            for index, column in enumerate(columns):
                self.store(column, target, index * KEY_TILE)

    def _cap(self, scores: Value) -> None:
        b = self.b
        vector = self.vector
        cap = self.constant(self.fields.softcap)
        with self.loop(0, self.index(self.num_queries, KEY_TILE), self.lanes) as place:
            sigmoid = self.sigmoid(b.fdiv(b.fmul(self.floats(scores, place), vector(2.0)), cap))
            tanh = self.fma(sigmoid, vector(2.0), vector(-1.0))
            self.store(b.fmul(tanh, cap), scores, place)

    # The weighted sums.

    def _begin_sums(self, query: _Query) -> None:
        """Spread the query's highest score over a vector, and start its total with its sink's weight."""
        b = self.b
        place = self.index(query.index, self.lanes)
        peak = self.spread(self.reduce([self.floats(self.peaks, place)], self.fmax))
        self.store(peak, self.peaks, place)
        self.store(self.longs(None), self.totals, place, 8)
        with b.if_then(b.icmp_signed("!=", self.fields.sinks, I64(0))):
            sink = self.splat(self.load(F32, self.fields.sinks, query.head))
            peak = self.fmax(sink, peak)
            self.store(peak, self.peaks, place)
            self.store(b.extract_element(self._fixed(self.exp(b.fsub(sink, peak))), I32(0)), self.totals, place, 8)
        self._clear(self._operand(query))

    def _add_tile(self, position: Value) -> None:
        b = self.b
        call = self.fields
        record, scores = self._record(position)
        seen = self.integer(record, 0)
        with b.if_then(b.icmp_signed("!=", seen, I64(0))):
            layout = call.values, call.value_row_stride, call.value_head_stride, call.value_stride
            with self._sources(position, seen, *layout) as (run, sources), self.loop(0, self.size, self.lanes) as k:
                target = self.index(self.index(run, self.size, k), 4, self.tile)
                for index, source in enumerate(sources):
                    self.store(self.floats(source, k, self.fmt), target, index * self.size)
            with self.loop(0, self.num_queries, 1) as index:
                self._weigh(self.index(index, 4 * KEY_TILE, scores), self.index(index, self.lanes))
            multiply(self, scores, self.tile, self.operands, (self.num_queries, self.size, KEY_TILE), accumulates=True)

    def _weigh(self, scores: Value, place: Value) -> None:
        """Turn one query's scores for a tile into weights, and add those to its total."""
        b = self.b
        terms = [self.load(self.longs, self.totals, place, 8)]
        for run in self.key_runs:
            score = self.floats(scores, run)
            weight = self.exp(b.fsub(score, self.floats(self.peaks, place)))
            weight = b.select(b.fcmp_ordered("==", score, self.vector(-math.inf)), self.vector(None), weight)
            self.store(weight, scores, run)
            terms.append(self._fixed(weight))
        self.store(reduce(b.add, terms), self.totals, place, 8)

    def _store_result(self, query: _Query) -> None:
        b = self.b
        totals = self.load(self.longs, self.totals, self.index(query.index, self.lanes), 8)
        total = self.call(f"llvm.vector.reduce.add.v{self.lanes}i64", I64, totals)
        total = self.max(total, I64(1))  # a query that sees no key gets zeros
        divisor = self.splat(b.fmul(b.sitofp(total, F32), F32(1 / _ONE)))
        with self.loop(0, self.size, self.lanes) as k:
            self.store(b.fdiv(self.floats(self._operand(query), k), divisor), self._x(query), k)

    def _fixed(self, weights: Value) -> Value:
        return self.b.zext(self.b.fptosi(self.b.fmul(weights, self.vector(_ONE)), self.ints), self.longs)

    # Loops and addresses.

    @contextmanager
    def _queries(self) -> Iterator[_Query]:
        with self.loop(0, self.count, 1) as step, self.loop(0, self.group, 1) as member:
            head = self.index(self.key_head, self.group, member)
            yield _Query(self.index(step, self.group, member), self.b.add(self.first, step), head)

    @contextmanager
    def _tiles(self) -> Iterator[Value]:
        with self.loop(self.start, self.stop, KEY_TILE) as position:
            yield position

    @contextmanager
    def _sources(self, position: Value, seen: Value, *layout: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a tile's runs. Yield each one's place in the tile, and the addresses of its keys or values.

        A position that no query sees is not read, since it may hold anything.
        """
        b = self.b
        stride = self.index(layout[-1], self.itemsize)
        with self.loop(0, KEY_TILE, self.lanes) as run:
            if self.is_paged:  # the CPU cannot foresee where the next block lies
                later = self._address(b.add(position, b.add(run, I64(_AHEAD))), *layout)
                with self.loop(0, self.lanes * self.size * self.itemsize, LINE) as offset:
                    self.prefetch(b.add(later, offset), level=LEVEL)
            first = self._address(b.add(position, run), *layout)
            bits = b.lshr(seen, run)
            are_seen = (b.trunc(b.lshr(bits, I64(lane)), ir.IntType(1)) for lane in range(self.lanes))
            addresses = (self.index(lane, stride, first) for lane in range(self.lanes))
            yield run, [b.select(*choice, self.zeros) for choice in zip(are_seen, addresses, strict=True)]

    def _address(self, position: Value, base: Value, row_stride: Value, head_stride: Value, stride: Value) -> Value:
        """Return that of a run of this job's head. Past the last key, no block table is read."""
        b = self.b
        call = self.fields
        if self.is_paged:
            block = b.udiv(self.min(position, b.sub(self.stop, I64(1))), I64(BLOCK_SIZE))
            base = b.add(base, self.integer(call.block_tables, self.index(self.row, call.table_width, block)))
            position = b.urem(position, I64(BLOCK_SIZE))
        start = self.index(self.row, row_stride, b.mul(self.key_head, head_stride))
        return self.index(self.index(position, stride, start), self.itemsize, base)

    def _bound(self, token: Value, side: Number) -> Value:
        return self.integer(self.fields.bounds, self.index(token, 2, side))

    def _x(self, query: _Query) -> Value:
        return self.index(self.index(query.token, self.fields.heads, query.head), 4 * self.size, self.fields.x)

    def _operand(self, query: _Query) -> Value:
        return self.index(query.index, 4 * self.size, self.operands)

    def _clear(self, head: Value) -> None:
        with self.loop(0, self.size, self.lanes) as k:
            self.store(self.vector(None), head, k)
