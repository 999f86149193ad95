"""Rows of their own lengths for a model that mixes attention with recurrent or convolution layers.

A pass pads every row to one width, and the recurrent layers record their state after each token. Before the next pass,
each row takes the state that goes with its length. So a row can be truncated back to the start of the last pass.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import caches, compat
from spec_plugins.kv_cache.ragged import RaggedKVCache
from spec_plugins.utils.transfers import upload

States = dict[int, dict[compat.StateName, Tensor]]  # by layer; each is [rows, ...], and is never written in place


class HybridCache(RaggedKVCache):
    def __init__(self, hf_cache: Any, lengths: dict[int, int], original: Any = None) -> None:
        super().__init__(hf_cache, lengths, original)
        recurrent = {index: layer for index, layer in enumerate(hf_cache.layers) if caches.is_recurrent_layer(layer)}
        self.states: States = {index: compat.states(layer) for index, layer in recurrent.items()}
        self._state_lengths = dict(lengths)  # by slot: the tokens that `states` have read
        self._recorded_width = 0  # of the last pass, while the layers hold its history

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        return all(length >= self._state_lengths[slot] for slot, length in lengths.items())

    @contextmanager
    def append(self, counts: Sequence[int], num_undoable: int, shifts: Tensor | None) -> Iterator[None]:
        self._settle()
        width = max(counts)
        layers = self.hf_cache.layers
        for index, states in self.states.items():
            layers[index] = layer = copy.copy(layers[index])
            compat.set_states(layer, states, self.max_length)
            compat.start_recording(layer)
            compat.record_states(layer, width)
        with super().append(counts, num_undoable, shifts):
            yield
            if not all(compat.can_undo(layers[index], width) for index in self.states):
                raise UnsupportedError("The model did not record its recurrent states, so it cannot be rolled back.")
            self._recorded_width = width

    def allocate(self, other: RaggedKVCache) -> None:
        assert isinstance(other, HybridCache)
        self._settle()
        merged = {
            index: {name: torch.cat([state, other.states[index][name]]) for name, state in states.items()}
            for index, states in self.states.items()
        }
        super().allocate(other)
        self.states = merged
        self._state_lengths = dict(self.lengths)

    def free(self, slots: Collection[int]) -> list[int]:
        self._settle()
        rows = super().free(slots)
        self.states = {
            index: {name: state[upload(rows, state.device)] for name, state in states.items()}
            for index, states in self.states.items()
        }
        self._state_lengths = dict(self.lengths)
        return rows

    def fork(self) -> RaggedKVCache:
        self._settle()
        return super().fork()

    def write_back(self, length: int) -> None:
        self.truncate(dict.fromkeys(self.lengths, length))
        self._settle()
        for index, states in self.states.items():
            compat.set_states(self._original.layers[index], states, length)
        super().write_back(length)

    def _settle(self) -> None:
        """Bring each row's states to its length. A row that was cut back past the last pass has ended."""
        width = self._recorded_width
        steps = [max(0, length - self._state_lengths[slot]) for slot, length in self.lengths.items()]

        def state_after(index: int, name: compat.StateName, count: int) -> Tensor:
            if not count:  # Mamba overwrites the first state that it records
                return self.states[index][name]
            return compat.recorded_state(self.hf_cache.layers[index], name, width - count)

        def by_row(index: int, name: compat.StateName) -> Tensor:
            return torch.stack([state_after(index, name, count)[row] for row, count in enumerate(steps)])

        if any(steps):
            states = {index: {name: by_row(index, name) for name in names} for index, names in self.states.items()}
            self.states = states
            self._state_lengths = dict(self.lengths)
        self._recorded_width = 0
