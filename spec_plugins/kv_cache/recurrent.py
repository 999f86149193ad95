"""A cache with recurrent, convolution or compressed layers. They record their past, so that a pass can be undone."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from spec_plugins.errors import UnsupportedError
from spec_plugins.hf import compat

_RECTANGULAR = "Recurrent states roll back only for the whole batch, so their rows cannot branch, join or leave."


class RecurrentStateCache:
    """Implements `RowCache` for rows of one length. Each truncation drops the recorded past."""

    is_ragged = False

    def __init__(self, hf_cache: Any, lengths: dict[int, int], survives_errors: bool = False) -> None:
        """A cache that `survives_errors` copies its states before each pass, and restores them if the pass raises."""
        self.hf_cache = hf_cache
        self.lengths = lengths
        self._survives_errors = survives_errors
        self._min_length = self.max_length
        self._saved_length: int | None = None  # before the last pass
        self._saved_layers: list[Any] = []
        for layer in hf_cache.layers:
            compat.start_recording(layer)

    @property
    def max_length(self) -> int:
        return max(self.lengths.values())

    @contextmanager
    def append(self, counts: Sequence[int], num_undoable: int, shifts: Tensor | None) -> Iterator[None]:
        count = counts[0]
        layers = self.hf_cache.layers
        # Recorded tokens go through the very step that plain decoding uses. The others go through a parallel scan,
        # which in Mamba ignores the state that it starts from.
        num_recorded = count if self.max_length else 0
        if self._survives_errors:
            self._saved_length = self.max_length
            self._saved_layers = [_copied(layer) for layer in layers]
        for layer in layers:
            compat.record_states(layer, num_recorded)
        try:
            yield
            if not all(compat.can_undo(layer, num_recorded) for layer in layers):
                raise UnsupportedError("The model did not record its recurrent states, so it cannot be rolled back.")
        except BaseException:
            self._restore()
            raise
        self.lengths = dict.fromkeys(self.lengths, self.max_length + count)
        if count > num_undoable:  # a draft model is catching up, and will not go back
            self.truncate(self.lengths)

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        return min(lengths.values()) >= self._min_length

    def truncate(self, lengths: Mapping[int, int], committed_len: int = 0) -> None:
        length = max(lengths.values())
        current = self.max_length
        if length == self._saved_length:  # Mamba overwrites the first state that it records
            self._restore()
            current = length
        self.hf_cache.crop(length - current)
        self._saved_length = None
        self._saved_layers = []
        self.lengths = dict.fromkeys(self.lengths, length)
        self._min_length = length

    def commit_path(self, paths: Mapping[int, Sequence[int]]) -> None:
        raise UnsupportedError(_RECTANGULAR)

    def allocate(self, other: Any) -> None:
        raise UnsupportedError(_RECTANGULAR)

    def free(self, slots: Collection[int]) -> list[int]:
        raise UnsupportedError(_RECTANGULAR)

    def fork(self) -> "RecurrentStateCache":
        hf_cache = copy.copy(self.hf_cache)
        hf_cache.layers = [_copied(layer) for layer in self.hf_cache.layers]
        return RecurrentStateCache(hf_cache, dict(self.lengths))

    def write_back(self, length: int) -> None:
        self.truncate(dict.fromkeys(self.lengths, length))
        for layer in self.hf_cache.layers:
            compat.stop_recording(layer)

    def _restore(self) -> None:
        for layer, saved in zip(self.hf_cache.layers, self._saved_layers, strict=False):
            vars(layer).update(vars(saved))


def _copied(layer: Any) -> Any:
    """Copy a layer's states, which are overwritten in place. Keys and values never are, so the copy shares them."""
    twin = copy.copy(layer)
    vars(twin).update(copy.deepcopy({key: item for key, item in vars(layer).items() if key not in ("keys", "values")}))
    return twin
