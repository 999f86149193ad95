"""LLVM IR for a gated delta net (arXiv 2412.06464). `kernels/delta_net.py` describes the records and the tables.

Prompts, drafts and replays all take the recurrent form, a token at a time. The chunked form would round differently.
"""

from typing import NamedTuple

from spec_plugins.kernels.codegen.emitting import F32, I64, Emitter, Value
from spec_plugins.kernels.formats import FLOAT_FORMATS
from spec_plugins.kernels.native import Cpu
from spec_plugins.kernels.recurrent_state import RecurrentSpec, Step

_NORM_EPSILON = 1e-6
_ATANH_SERIES = [2 / power for power in range(15, 0, -2)]  # of 2 * atanh(z) / z, in z**2


class _Token(NamedTuple):
    """What one strip reads of a record: three addresses, and two vectors."""

    query: Value
    key: Value
    values: Value
    decay: Value
    beta: Value


def build(cpu: Cpu, spec: RecurrentSpec, lanes: int) -> str:
    """`lanes` divides the keys' size and a strip's width."""
    emitter = _DeltaNet(cpu, spec, lanes)
    return emitter.operators(emitter.record, emitter.convolve, emitter.recur)


class _DeltaNet(Emitter):
    def __init__(self, cpu: Cpu, spec: RecurrentSpec, lanes: int) -> None:
        super().__init__(cpu, lanes)
        self.spec = spec
        self.fmt = FLOAT_FORMATS[spec.dtype]
        self.parts = range(0, spec.strip, lanes)
        # Offsets among a record's floats. The queries come first.
        self.keys = spec.key_heads * spec.key_size
        self.values = 2 * self.keys
        self.decays = spec.channels
        self.betas = spec.channels + spec.value_heads

    def record(self, x: Value, windows: Value, tokens: Value, layer: Value) -> None:
        """Round `x` [tokens, channels] into the tokens' records."""
        channels = self.spec.channels
        with self.claimed(tokens) as token:
            inputs = self._inputs(self._window(windows, token, layer)[-1])
            with self.loop(0, channels, self.lanes) as k:
                self.store_as(self.fmt, self.floats(x, self.index(token, channels, k)), inputs, k)

    def convolve(
        self, a: Value, beta: Value, taps: Value, rates: Value, bias: Value, windows: Value, tokens: Value, layer: Value
    ) -> None:
        """Fill in the records' floats. `taps` is [kernel, channels]. A decay is `exp(rate * softplus(a + bias))`."""
        b = self.b
        spec = self.spec
        with self.claimed(tokens) as token:
            window = self._window(windows, token, layer)
            record = window[-1]
            with self.loop(0, spec.channels, self.lanes) as k:
                total = self.vector(None)
                for tap, earlier in enumerate(window):
                    weights = self.floats(taps, self.index(tap, spec.channels, k))
                    total = self.fma(self.floats(self._inputs(earlier), k, self.fmt), weights, total)
                self.store(self.swish(total), record, k)
            self._normalize(record, 0, spec.key_size**-0.5)
            self._normalize(record, self.keys, 1.0)
            with self.loop(0, spec.value_heads, 1) as head:
                index = self.index(token, spec.value_heads, head)
                step = self._softplus(b.fadd(self._scalar(a, index), self._scalar(bias, head)))
                decay = self.exp(b.fmul(step, self._scalar(rates, head)))
                for offset, gate in ((self.decays, decay), (self.betas, self.sigmoid(self._scalar(beta, index)))):
                    self.store(b.extract_element(gate, I64(0)), record, b.add(head, I64(offset)))

    def recur(self, y: Value, scans: Value, num_scans: Value, layer: Value) -> None:
        """Run each scan's steps, and write `y` [tokens, value heads, value size].

        A job is one strip of a state's columns, which the recurrence keeps apart. It stays in the scratch memory.
        """
        b = self.b
        spec = self.spec
        strips_per_head = spec.value_size // spec.strip
        strips = spec.value_heads * strips_per_head
        strip_floats = spec.key_size * spec.strip
        with self.claimed(self.index(num_scans, strips)) as job:
            scan = b.udiv(job, I64(strips))
            strip = b.urem(job, I64(strips))
            state_offset = self.index(self.index(layer, strips, strip), 4 * strip_floats)
            steps, num_steps = (self.integer(scans, self.index(scan, 2, column)) for column in range(2))
            with self.loop(0, num_steps, 1) as index:
                columns = range(len(Step._fields))
                step = Step(*(self.integer(steps, self.index(index, len(columns), column)) for column in columns))
                with b.if_then(b.icmp_signed("!=", step.source, I64(0))):
                    self._copy(b.add(step.source, state_offset), self.scratch, strip_floats)
                record = self.index(layer, step.layer_stride, step.record)
                token = self._token(record, b.udiv(strip, I64(strips_per_head)), self.index(strip, spec.strip))
                with b.if_else(b.icmp_signed("<", step.token, I64(0))) as (replayed, new):
                    with replayed:
                        self._update(token, answers=False)
                    with new:
                        self._store_deltas(token)
                        start = self.index(self.index(step.token, strips, strip), spec.strip)
                        for part, output in zip(self.parts, self._update(token, answers=True), strict=True):
                            self.store(output, y, b.add(start, I64(part)))
                with b.if_then(b.icmp_signed("!=", step.target, I64(0))):
                    self._copy(self.scratch, b.add(step.target, state_offset), strip_floats)

    def _token(self, record: Value, head: Value, column: Value) -> _Token:
        b = self.b
        spec = self.spec
        key_head = b.udiv(head, I64(spec.value_heads // spec.key_heads))
        query = self.index(key_head, 4 * spec.key_size, record)
        values = self.index(b.add(column, I64(self.values)), 4, record)
        decay, beta = (self._scalar(record, b.add(head, I64(offset))) for offset in (self.decays, self.betas))
        return _Token(query, b.add(query, I64(4 * self.keys)), values, decay, beta)

    def _store_deltas(self, token: _Token) -> None:
        """Overwrite the token's values with the deltas: `beta * (value - decay * key @ state)`."""
        b = self.b
        recalled = [self.variable(self.vector(None)) for _ in self.parts]
        with self.loop(0, self.spec.key_size, 1) as row:
            for part, total in zip(self.parts, recalled, strict=True):
                state = self.floats(self.scratch, self.index(row, self.spec.strip, part))
                b.store(self.fma(state, self._scalar(token.key, row), b.load(total)), total)
        for part, total in zip(self.parts, recalled, strict=True):
            error = self.fma(b.load(total), b.fneg(token.decay), self.floats(token.values, part))
            self.store(b.fmul(error, token.beta), token.values, part)

    def _update(self, token: _Token, answers: bool) -> list[Value]:
        """Decay the strip, and add the key times the deltas. If it `answers`, return its product with the query."""
        b = self.b
        deltas = [self.floats(token.values, part) for part in self.parts]
        outputs = [self.variable(self.vector(None)) for _ in self.parts]
        with self.loop(0, self.spec.key_size, 1) as row:
            key = self._scalar(token.key, row)
            query = self._scalar(token.query, row)
            for part, delta, total in zip(self.parts, deltas, outputs, strict=True):
                offset = self.index(row, self.spec.strip, part)
                state = self.fma(key, delta, b.fmul(self.floats(self.scratch, offset), token.decay))
                self.store(state, self.scratch, offset)
                if answers:
                    b.store(self.fma(state, query, b.load(total)), total)
        return [b.load(total) for total in outputs]

    def _normalize(self, record: Value, offset: int, length: float) -> None:
        """Give each of the key heads from `offset` on this Euclidean `length`."""
        b = self.b
        size = self.spec.key_size
        with self.loop(offset, offset + self.keys, size) as start:
            stop = b.add(start, I64(size))
            squares = self.variable(self.vector(None))
            with self.loop(start, stop, self.lanes) as k:
                b.store(self.fma(self.floats(record, k), self.floats(record, k), b.load(squares)), squares)
            total = b.fadd(self.spread(self.reduce([b.load(squares)])), self.vector(_NORM_EPSILON))
            scale = b.fmul(self.rsqrt(total), self.vector(length))
            with self.loop(start, stop, self.lanes) as k:
                self.store(b.fmul(self.floats(record, k), scale), record, k)

    def _softplus(self, x: Value) -> Value:
        """`max(x, 0) + log(1 + u)` for `u = exp(-|x|)`. That logarithm is `2 * atanh(u / (2 + u))`."""
        b = self.b
        u = self.exp(self.fmin(b.fneg(x), x))
        z = b.fdiv(u, b.fadd(u, self.vector(2.0)))
        return self.fma(z, self.polynomial(b.fmul(z, z), _ATANH_SERIES), self.fmax(self.vector(None), x))

    def _window(self, windows: Value, token: Value, layer: Value) -> list[Value]:
        """Return the addresses of the records that a token's convolution reads. The last is its own."""
        entries = (self.index(self.index(token, self.spec.kernel, tap), 16, windows) for tap in range(self.spec.kernel))
        return [self.index(layer, self.integer(entry, 1), self.integer(entry, 0)) for entry in entries]

    def _inputs(self, record: Value) -> Value:
        return self.b.add(record, I64(4 * self.spec.record_floats))

    def _scalar(self, base: Value, index: Value) -> Value:
        return self.splat(self.load(F32, base, index))

    def _copy(self, source: Value, target: Value, count: int) -> None:
        with self.loop(0, count, self.lanes) as k:
            self.store(self.floats(source, k), target, k)
