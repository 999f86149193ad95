"""What a sequence keeps for its recurrent layers: a state every so often, and a record of each token since.

A pass starts from the latest state and replays the records after it. So a rollback or a tree's path only drops
records, and needs no state for each draft token. States and records never change after the pass that makes them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_plugins.kernels.operands import Operand

_MAX_STRIP = 32  # with keys of 128, such a strip fills half of a first-level cache


class RecurrentSpec(NamedTuple):
    """The shape of a model's gated delta-net layers, which are all alike."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int  # the tokens that the convolution reads
    dtype: torch.dtype  # of the convolution's inputs
    layers: int = 1

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def strip(self) -> int:
        """The columns of a head's state that lie together."""
        return math.gcd(self.value_size, _MAX_STRIP)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.layers, self.value_heads, self.value_size // self.strip, self.key_size, self.strip

    @property
    def record_floats(self) -> int:
        """A layer's record starts with the token's queries, keys, values, decays and betas, in float32.

        Its own step turns the values into the deltas that it adds to the state, which is all that a replay needs.
        """
        return self.channels + 2 * self.value_heads

    @property
    def record_bytes(self) -> int:
        """It ends with the convolution's inputs."""
        return 4 * self.record_floats + self.channels * self.dtype.itemsize

    def nbytes(self, num_states: int, num_records: int) -> int:
        return 4 * math.prod(self.state_shape) * num_states + self.layers * self.record_bytes * num_records

    def new_state(self) -> Tensor:
        return torch.empty(self.state_shape, dtype=torch.float32, device="cpu")

    def new_record(self) -> Tensor:
        return torch.empty((self.layers, self.record_bytes), dtype=torch.uint8, device="cpu")

    def state_address(self, state: Tensor) -> int:
        return Operand(state).expect(torch.float32, *self.state_shape).address

    def record_address(self, record: Tensor) -> int:
        return Operand(record).expect(torch.uint8, self.layers, self.record_bytes).address

    def conv_inputs(self, record: Tensor) -> Tensor:
        """Return a view [layers, channels]."""
        return record[:, 4 * self.record_floats :].view(self.dtype)


class Step(NamedTuple):
    """One token of a scan, as the kernel reads it. Addresses are those of the first layer."""

    record: Any
    layer_stride: Any  # of the record, in bytes
    token: Any  # the row of the output, or -1 in a replay
    source: Any  # the state to start from, or 0 to go on from the step before
    target: Any  # where to save the state afterwards, or 0


@dataclass
class History:
    """Both tables are by position, and a state at position `p` has read `p` tokens.

    As in the KV cache, entries past the sequence's length are left until the next pass overwrites them.
    """

    spec: RecurrentSpec
    states: dict[int, Tensor | None] = field(default_factory=lambda: {0: None})  # None is all zeros
    records: dict[int, Tensor] = field(default_factory=dict)
    to_publish: set[int] = field(default_factory=set)  # positions whose states the prefix cache is waiting for

    def latest_state(self, length: int) -> int:
        """Return the position of the latest state within `length`, or -1."""
        return max((position for position in self.states if position <= length), default=-1)

    def reaches(self, length: int) -> bool:
        """Return whether the state at `length` can be replayed."""
        base = self.latest_state(length)
        return base >= 0 and all(position in self.records for position in range(base, length))

    def snapshot(self, length: int) -> "History":
        """Return a history with only what it takes to go on from `length`."""
        base = self.latest_state(length)
        return History(self.spec, {base: self.states[base]}, self._records(base - self.spec.kernel, length))

    def drop_from(self, length: int) -> None:
        self.states = {position: state for position, state in self.states.items() if position <= length}
        self.records = self._records(0, length)

    def commit_path(self, length: int, path: Sequence[int]) -> None:
        self.records = self.records | {length + depth: self.records[length + index] for depth, index in enumerate(path)}

    def slide(self, min_length: int) -> None:
        """Drop what only a rollback below `min_length` would need."""
        base = self.latest_state(min_length)
        kernel = self.spec.kernel
        self.states = {
            position: state
            for position, state in self.states.items()
            if position >= base or position in self.to_publish
        }
        self.records = {
            position: record
            for position, record in self.records.items()
            if position >= base - kernel or any(0 < save - position <= kernel for save in self.to_publish)
        }

    def _records(self, start: int, stop: int) -> dict[int, Tensor]:
        return {position: record for position, record in self.records.items() if start <= position < stop}
