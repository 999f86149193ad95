"""A cache with recurrent or convolution layers. They record their past states, so that a pass can be undone."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from spec_plugins import compat
from spec_plugins.errors import UnsupportedError


class RecordingCache:
    """It has `ColumnCache`'s methods, but its rows are of one length, and it forgets its past at each cut."""

    is_ragged = False

    def __init__(self, cache: Any, lengths: list[int], guarded: bool = False) -> None:
        """A `guarded` cache outlives a failed pass, at the price of a copy of its states before each."""
        self.cache, self.lengths, self._guarded = cache, lengths, guarded
        self.shortest_cut = lengths[0]
        self._before: tuple[list[int], list[Any]] = ([], [])  # the lengths and the layers before the last pass
        for layer in cache.layers:
            compat.start_recording(layer)

    @contextmanager
    def reading(self, counts: Sequence[int], keep: int, shifts: Tensor | None) -> Iterator[None]:
        """Around a pass. If it keeps the logits of all its tokens, it can be cut back to any of them."""
        count, layers = counts[0], self.cache.layers
        # Recorded tokens go through the very step that plain decoding uses. The others go through a parallel scan,
        # which in Mamba forgets the state that it starts from.
        undoable = count if self.lengths[0] else 0
        if self._guarded:
            self._before = self.lengths, [_copied(layer) for layer in layers]
        for layer in layers:
            compat.record_states(layer, undoable)
        try:
            yield
            if not all(compat.can_undo(layer, undoable) for layer in layers):
                raise UnsupportedError("The model did not record its recurrent states, so it cannot be rolled back.")
        except BaseException:
            self._restore()
            raise
        self.lengths = [length + count for length in self.lengths]
        if count > keep:  # a draft is catching up, and will not go back
            self.cut(self.lengths)

    def cut(self, lengths: list[int], floor: int = 0) -> None:
        if lengths == self._before[0]:  # Mamba overwrites the first state that it records
            self._restore()
            self.lengths = lengths
        self.cache.crop(lengths[0] - self.lengths[0])
        self._before = ([], [])
        self.lengths, self.shortest_cut = lengths, lengths[0]

    def fork(self) -> "RecordingCache":
        shell = copy.copy(self.cache)
        shell.layers = [_copied(layer) for layer in self.cache.layers]
        return RecordingCache(shell, list(self.lengths))

    def hand_back(self, length: int) -> None:
        self.cut([length] * len(self.lengths))
        for layer in self.cache.layers:
            compat.stop_recording(layer)

    def _restore(self) -> None:
        for layer, earlier in zip(self.cache.layers, self._before[1], strict=False):
            vars(layer).update(vars(earlier))


def _copied(layer: Any) -> Any:
    """States are overwritten in place. Keys and values never are, so the copy shares them."""
    twin = copy.copy(layer)
    vars(twin).update(copy.deepcopy({key: item for key, item in vars(layer).items() if key not in ("keys", "values")}))
    return twin
