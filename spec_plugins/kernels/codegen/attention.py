"""LLVM IR for attention in which a query's result depends only on the keys that it sees, and on their order.

A job is one key head and one span: a few tokens of one row. Their queries, for all heads of the group, share each read
of a tile of keys. A first pass multiplies the queries by the transposed tiles, and finds each query's highest score.
A second multiplies the weights by the values, adding one key after another. The weights' total is summed in integers.
A hidden key adds exactly zero, so padding, gaps and other branches of a tree change no bit.

Where jobs are too few for the threads, the operator's first call splits each one's scores by keys, and its second call
the sums by columns. Neither changes the order of any sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import reduce
from itertools import product

from llvmlite import ir

from spec_plugins.kernels.codegen.cached_product import STEP, CachedProduct
from spec_plugins.kernels.codegen.emitting import F32, I32, I64, Emitter, Number, Value
from spec_plugins.kernels.formats import FORMATS, Format
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.sizes import BLOCK_SIZE, KEY_TILE, LINE

HIDDEN = -3e4  # a mask this low hides its key; float16's lowest value is about twice that
_SLICE = 32  # columns of the values that are summed at a time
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
    parts: Value  # into which each job is split; with 1, the first call does all
    shared: Value  # memory for the scores of split jobs
    job_bytes: Value  # of that memory
    is_second_call: Value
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
        self.slice = size if size % _SLICE else _SLICE
        self.is_paged = is_paged
        self.longs = ir.VectorType(I64, lanes)
        self.key_runs = range(0, KEY_TILE, lanes)  # a tile's keys, a vector at a time

    def attend(self, call: _Fields) -> None:
        b = self.b
        self.fields = call
        self.group = b.udiv(call.heads, call.key_heads)
        is_split = b.icmp_signed(">", call.parts, I64(1))
        is_second_call = b.trunc(call.is_second_call, ir.IntType(1))
        num_slices = I64(self.size // self.slice)
        parts = b.select(is_second_call, b.select(is_split, self.min(call.parts, num_slices), I64(0)), call.parts)
        with self.claimed(b.mul(b.mul(call.num_spans, call.key_heads), parts)) as turn:
            job = b.udiv(turn, parts)
            part = b.urem(turn, parts)
            self.key_head = b.udiv(job, call.num_spans)
            span = self.index(b.urem(job, call.num_spans), 4 * 8, call.spans)
            self.first, self.count, self.row, self.first_masked = (self.integer(span, column) for column in range(4))
            self.num_queries = b.mul(self.count, self.group)
            self._find_bounds()
            self._lay_out_memory(job, is_split)
            with b.if_then(b.not_(is_second_call)):
                self._score(part)
            with b.if_then(b.icmp_signed("==", is_split, is_second_call)):
                first_slice, count = self.part(part, parts, num_slices)
                self._sum(self.index(first_slice, self.slice), self.index(b.add(first_slice, count), self.slice))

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

    def _lay_out_memory(self, job: Value, is_split: Value) -> None:
        """`Spans` adds these sizes up."""
        call = self.fields
        self.zeros = self.scratch  # a key's worth, read in the place of one that no query sees
        self.tile = self.index(self.size, 4, self.zeros)  # float32 [size, KEY_TILE] keys, or [KEY_TILE, slice] values
        self.operands = self.index(self.size, 4 * KEY_TILE, self.tile)  # [queries, size]: the queries, then the sums
        self.weights = self.index(self.num_queries, 4 * self.size, self.operands)  # [queries, KEY_TILE]
        self.peaks = self.index(self.num_queries, 4 * KEY_TILE, self.weights)  # a vector for each query
        self.totals = self.index(self.num_queries, LINE, self.peaks)  # the same, of int64s
        own = self.index(self.num_queries, 2 * LINE, self.totals)
        self.part_peaks = self.b.select(is_split, self.index(job, call.job_bytes, call.shared), own)  # for each part
        self.records = self.index(self.b.mul(call.parts, self.num_queries), LINE, self.part_peaks)
        self._clear(self.zeros)

    def _record(self, position: Value) -> tuple[Value, Value]:
        """Return the addresses of a tile's `_seen` bits, and of its scores [queries, KEY_TILE]."""
        tile = self.b.udiv(self.b.sub(position, self.start), I64(KEY_TILE))
        record = self.index(tile, self.index(self.num_queries, 4 * KEY_TILE, LINE), self.records)
        return record, self.b.add(record, I64(LINE))

    # The scores.

    def _score(self, part: Value) -> None:
        b = self.b
        with self._queries() as query:
            with self.loop(0, self.size, self.lanes) as k:
                scaled = b.fmul(self.floats(self._x(query), k), self.constant(self.fields.scale))
                self.store(scaled, self._operand(query), k)
            self.store(self.vector(-math.inf), self._part_peak(part, query.index), 0)
        first, count = self.part(part, self.fields.parts, self.ceil_div(b.sub(self.stop, self.start), KEY_TILE))
        with b.if_then(b.icmp_signed(">", count, I64(0))), self.loop(first, b.add(first, count), 1) as tile:
            self._score_tile(self.index(tile, KEY_TILE, self.start), part)

    def _score_tile(self, position: Value, part: Value) -> None:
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
            step_bytes = STEP * BLOCK_SIZE * self.itemsize
            prefetch = self._prefetcher(position, layout, BLOCK_SIZE * self.itemsize, range(0, step_bytes, LINE))
            multiply = CachedProduct(self, self.size, KEY_TILE, KEY_TILE, accumulates=False, on_step=prefetch)
            multiply(self.operands, self.tile, scores, self.num_queries)
            with b.if_then(b.icmp_signed("!=", call.softcap, I64(0))):
                self._cap(scores)
            with b.if_then(is_partial), self._queries() as query, self.loop(0, KEY_TILE, self.lanes) as run:
                place = self.index(query.index, KEY_TILE, run)
                is_visible, bias = self._visible(query, b.add(position, run))
                masked = b.select(is_visible, b.fadd(self.floats(scores, place), bias), self.vector(-math.inf))
                self.store(masked, scores, place)
            with self.loop(0, self.num_queries, 1) as index:
                peak = self.floats(self._part_peak(part, index), 0)
                for run in self.key_runs:
                    peak = self.fmax(self.floats(scores, self.index(index, KEY_TILE, run)), peak)
                self.store(peak, self._part_peak(part, index), 0)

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

    def _sum(self, start: Value, stop: Value) -> None:
        """Find the results' columns from `start` to `stop`."""
        with self._queries() as query:
            self._begin_sums(query)
        with self.loop(self.start, self.stop, KEY_TILE) as position:
            self._add_tile(position, start, stop)
        with self._queries() as query:
            self._store_result(query, start, stop)

    def _begin_sums(self, query: _Query) -> None:
        """Spread the query's highest score over a vector, and start its total with its sink's weight."""
        b = self.b
        place = self.index(query.index, self.lanes)
        highest = self.variable(self.vector(-math.inf))
        with self.loop(0, self.fields.parts, 1) as part:
            b.store(self.fmax(self.floats(self._part_peak(part, query.index), 0), b.load(highest)), highest)
        peak = self.spread(self.reduce([b.load(highest)], self.fmax))
        self.store(peak, self.peaks, place)
        self.store(self.longs(None), self.totals, place, 8)
        with b.if_then(b.icmp_signed("!=", self.fields.sinks, I64(0))):
            sink = self.splat(self.load(F32, self.fields.sinks, query.head))
            peak = self.fmax(sink, peak)
            self.store(peak, self.peaks, place)
            self.store(b.extract_element(self._fixed(self.exp(b.fsub(sink, peak))), I32(0)), self.totals, place, 8)
        self._clear(self._operand(query))

    def _add_tile(self, position: Value, start: Value, stop: Value) -> None:
        b = self.b
        call = self.fields
        record, scores = self._record(position)
        seen = self.integer(record, 0)
        with b.if_then(b.icmp_signed("!=", seen, I64(0))):
            with self.loop(0, self.num_queries, 1) as index:
                self._weigh(scores, index)
            with self.loop(start, stop, self.slice) as column:
                base = self.index(column, self.itemsize, call.values)
                layout = base, call.value_row_stride, call.value_head_stride, call.value_stride
                with self._sources(position, seen, *layout) as (run, sources):
                    target = self.index(run, 4 * self.slice, self.tile)
                    for (index, source), k in product(enumerate(sources), range(0, self.slice, self.lanes)):
                        self.store(self.floats(source, k, self.fmt), target, index * self.slice + k)
                key_bytes = self.size * self.itemsize  # a step takes as many keys from each of the tile's two blocks
                lines = product(range(STEP // 2), range(0, self.slice * self.itemsize, LINE))
                prefetch = self._prefetcher(position, layout, key_bytes // 2, [key * key_bytes + k for key, k in lines])
                multiply = CachedProduct(self, KEY_TILE, self.slice, self.size, accumulates=True, on_step=prefetch)
                multiply(self.weights, self.tile, self.index(column, 4, self.operands), self.num_queries)

    def _weigh(self, scores: Value, index: Value) -> None:
        """Turn one query's scores for a tile into weights, and add those to its total."""
        b = self.b
        place = self.index(index, self.lanes)
        terms = [self.load(self.longs, self.totals, place, 8)]
        for run in self.key_runs:
            score = self.floats(scores, self.index(index, KEY_TILE, run))
            weight = self.exp(b.fsub(score, self.floats(self.peaks, place)))
            weight = b.select(b.fcmp_ordered("==", score, self.vector(-math.inf)), self.vector(None), weight)
            self.store(weight, self.weights, self.index(index, KEY_TILE, run))
            terms.append(self._fixed(weight))
        self.store(reduce(b.add, terms), self.totals, place, 8)

    def _store_result(self, query: _Query, start: Value, stop: Value) -> None:
        b = self.b
        totals = self.load(self.longs, self.totals, self.index(query.index, self.lanes), 8)
        total = self.call(f"llvm.vector.reduce.add.v{self.lanes}i64", I64, totals)
        total = self.max(total, I64(1))  # a query that sees no key gets zeros
        divisor = self.splat(b.fmul(b.sitofp(total, F32), F32(1 / _ONE)))
        with self.loop(start, stop, self.lanes) as k:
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
    def _sources(self, position: Value, seen: Value, *layout: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a tile's runs. Yield each one's place in the tile, and the addresses of its keys or values.

        A position that no query sees is not read, since it may hold anything.
        """
        b = self.b
        stride = self.index(layout[-1], self.itemsize)
        with self.loop(0, KEY_TILE, self.lanes) as run:
            first = self._address(b.add(position, run), *layout)
            bits = b.lshr(seen, run)
            are_seen = (b.trunc(b.lshr(bits, I64(lane)), ir.IntType(1)) for lane in range(self.lanes))
            addresses = (self.index(lane, stride, first) for lane in range(self.lanes))
            yield run, [b.select(*choice, self.zeros) for choice in zip(are_seen, addresses, strict=True)]

    def _prefetcher(
        self, position: Value, layout: Sequence[Value], stride: int, offsets: Sequence[int]
    ) -> Callable[[Value], None]:
        """Return what fetches the next tile's blocks, a little at each step of a product, so that the two overlap."""
        b = self.b
        starts = range(KEY_TILE, 2 * KEY_TILE, BLOCK_SIZE) if self.is_paged else ()
        blocks = [self._address(b.add(position, I64(start)), *layout) for start in starts]

        def prefetch(k: Value) -> None:
            for block, offset in product(blocks, offsets):
                self.prefetch(b.add(self.index(k, stride, block), I64(offset)), level=2)

        return prefetch

    def _part_peak(self, part: Value, index: Value) -> Value:
        return self.index(self.index(part, self.num_queries, index), LINE, self.part_peaks)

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
