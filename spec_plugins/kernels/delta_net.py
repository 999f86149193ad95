"""Checked calls of the gated delta-net kernels, and the tables that say which records and states a chunk uses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spec_plugins.kernels import native
from spec_plugins.kernels.attention import lanes_for
from spec_plugins.kernels.operands import Operand, require
from spec_plugins.kernels.program import Call, Count, Program
from spec_plugins.kernels.recurrent_state import History, RecurrentSpec, Step
from spec_plugins.kernels.segments import Chunk, Segment
from spec_plugins.kernels.sizes import BLOCK_SIZE, SCRATCH_BYTES


class DeltaNet(NamedTuple):
    """A step that becomes calls only once all of a model's recurrent layers are known."""

    spec: RecurrentSpec
    x: Operand  # [tokens, channels]: the queries, keys and values, before their convolution
    a: Operand  # [tokens, value heads], for the decay
    b: Operand  # the same, for beta
    taps: Operand  # [kernel, channels]
    rates: Operand  # [value heads]: `-exp(A_log)`
    bias: Operand  # [value heads], added to `a`
    output: Operand  # [tokens, value heads * value size]


class RecurrentMetadata:
    """The tables of one chunk. The operators index with these, so only `assign` writes them."""

    def __init__(self, tokens: Count, spec: RecurrentSpec) -> None:
        self._spec = spec
        self._tokens = tokens
        self._num_scans = Count(tokens.limit)
        # For each token, the address and the layer stride of each record that its convolution reads.
        self._windows = np.zeros((tokens.limit, spec.kernel, 2), dtype=np.int64)
        self._scans = np.zeros((tokens.limit, 2), dtype=np.int64)  # for each segment: its steps' address and number
        # Most tokens of a prompt are never replayed. They get one of these records, which every layer overwrites.
        self._transient = torch.empty((tokens.limit, spec.record_bytes), dtype=torch.uint8, device="cpu")
        self._pending: list[_Scan] = []

    def calls(self, step: DeltaNet, layer: int) -> list[Call]:
        """`layer` counts only the recurrent layers."""
        spec = self._spec
        tokens = self._tokens
        require(step.spec == spec._replace(layers=1) and layer < spec.layers, "recurrent layers of one shape")
        heads = spec.value_heads
        x = step.x.expect(torch.float32, tokens.limit, spec.channels)
        gates = (gate.expect(torch.float32, tokens.limit, heads) for gate in (step.a, step.b))
        taps = step.taps.expect(torch.float32, spec.kernel, spec.channels)
        by_head = (operand.expect(torch.float32, heads) for operand in (step.rates, step.bias))
        output = step.output.expect(torch.float32, tokens.limit, heads * spec.value_size)
        windows, scans = (Operand(torch.from_numpy(table)) for table in (self._windows, self._scans))
        operators = _operators(spec)
        return [
            (operators["record"], x, windows, tokens, layer),
            (operators["convolve"], *gates, taps, *by_head, windows, tokens, layer),
            (operators["recur"], output, scans, self._num_scans, layer),
        ]

    def assign(self, chunk: Chunk, histories: Mapping[int, History]) -> None:
        spec = self._spec
        transient = Operand(self._transient).address
        self._pending = []
        token = 0
        for index, (segment, positions) in enumerate(chunk):
            history = histories[segment.row]
            require(history.spec == spec, "states of the model's shape")
            scan = _Scan(history, segment, positions.tolist(), token, transient + token * spec.record_bytes)
            self._pending.append(scan)
            self._scans[index] = scan.steps.address, scan.steps.shape[0]
            self._windows[token : token + len(positions)] = list(map(scan.window, scan.positions))
            token += len(positions)
        require(token == self._tokens.value, "a record for each token")
        self._num_scans.set(len(chunk))

    def finish(self) -> None:
        """Hand the chunk's new records and states to the histories, now that every layer has written its part."""
        for scan in self._pending:
            scan.finish()
        self._pending = []


class _Scan:
    """One sequence's steps in a chunk: the replay since its latest state, and then its new tokens."""

    def __init__(self, history: History, segment: Segment, positions: list[int], token: int, transient: int) -> None:
        """The first of `positions` is the chunk's `token`, and `transient` is the address of its transient record."""
        spec = history.spec
        start = positions[0]
        self.positions = positions
        self._history = history
        self._segment = segment
        self._token = token
        self._root = start if segment.ancestors is None else segment.start  # all before it is a chain
        require(history.reaches(self._root), "a recurrent state to go on from")
        history.drop_from(start)
        self._base = history.latest_state(self._root)

        # Save a state wherever the prefix cache wants one, and at the last block boundary that no rollback can undo.
        # Keep the records after the latest state, and those that the convolution reads just after each saved one.
        settled = min(segment.start + segment.num_settled, positions[-1] + 1)
        saves = {save for save in (*history.to_publish, settled - settled % BLOCK_SIZE) if self._base < save <= settled}
        self._latest = max(saves, default=self._base)
        self._states = {save: spec.new_state() for save in saves}
        self._records = {
            position: spec.new_record()
            for position in positions
            if position >= self._latest or any(0 < save - position <= spec.kernel for save in saves)
        }
        # By position, a record's address and its layer stride. A convolution reads zeros before the first token.
        self._places = {position: (transient + (position - start) * spec.record_bytes, 0) for position in positions}
        self._zeros = Operand(_zeros(spec))
        self._places |= dict.fromkeys(range(-spec.kernel, 0), (self._zeros.address, 0))
        for position, record in (history.records | self._records).items():
            if position >= self._base - spec.kernel:
                self._places[position] = spec.record_address(record), spec.record_bytes
        self.steps = _table(list(self._steps()))

    def window(self, position: int) -> list[tuple[int, int]]:
        window = [position]
        while len(window) < self._history.spec.kernel:
            window.insert(0, self._parent(window[0]))
        return [self._places[earlier] for earlier in window]

    def finish(self) -> None:
        history = self._history
        history.states = history.states | self._states
        history.records = history.records | self._records
        if len(self._records) < len(self.positions):  # no earlier state can be replayed past a transient record
            history.slide(self._latest)

    def _steps(self) -> Iterator[Step]:
        """A token that does not follow the step before it starts a branch, which is replayed from the latest state."""
        spec = self._history.spec
        start = self.positions[0]
        base = self._base
        state = self._history.states[base]
        base_address = self._zeros.address if state is None else spec.state_address(state)
        previous = None
        for position in (*range(base, self._root), *self.positions):
            path = [position]
            source = 0
            if self._parent(position) != previous:
                source = base_address
                while (parent := self._parent(path[0])) >= base:
                    path.insert(0, parent)
            for ancestor in path[:-1]:
                yield Step(*self._places[ancestor], token=-1, source=source, target=0)
                source = 0
            target = 0
            if position + 1 in self._states:
                base = position + 1
                base_address = target = spec.state_address(self._states[base])
            token = self._token + position - start if position >= start else -1
            yield Step(*self._places[position], token, source, target)
            previous = position

    def _parent(self, position: int) -> int:
        ancestors = self._segment.ancestors
        if ancestors is None or position <= self._root:
            return position - 1
        return self._root + int(np.flatnonzero(ancestors[position - self._root])[-2])


def state_at(history: History, length: int) -> Tensor:
    """Return the state after `length` tokens, which must be more than none."""
    spec = history.spec
    require(history.reaches(length), "a recurrent state to go on from")
    base = history.latest_state(length)
    state = history.states[base]
    if state is not None and base == length:
        return state
    source = Operand(_zeros(spec) if state is None else state.view(spec.state_shape))
    result = spec.new_state()
    records = (spec.record_address(history.records[position]) for position in range(base, length))
    steps = [Step(record, spec.record_bytes, token=-1, source=0, target=0) for record in records]
    steps[0] = steps[0]._replace(source=source.address)
    steps[-1] = steps[-1]._replace(target=spec.state_address(result))
    table = _table(steps)
    scans = _table([(table.address, len(steps))])
    Program((_operators(spec)["recur"], 0, scans, 1, layer) for layer in range(spec.layers)).run()
    return result


def _table(rows: Sequence[tuple[int, ...]]) -> Operand:
    return Operand(torch.from_numpy(np.array(rows, dtype=np.int64)))


@lru_cache(maxsize=4)
def _zeros(spec: RecurrentSpec) -> Tensor:
    """Return enough zeros for a state or a record. The system gives pages that are only read no memory."""
    return torch.from_numpy(np.zeros(max(math.prod(spec.state_shape), spec.record_bytes), dtype=np.float32))


def _operators(spec: RecurrentSpec) -> dict[str, int]:
    require(min(spec.key_heads, spec.kernel) > 0 and spec.value_heads % spec.key_heads == 0, "whole groups of heads")
    require(0 < 4 * spec.key_size * spec.strip <= SCRATCH_BYTES, "smaller recurrent heads")
    return native.compiled("delta_net", spec._replace(layers=1), lanes_for(spec.key_size, spec.strip))
