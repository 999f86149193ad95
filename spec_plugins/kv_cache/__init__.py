"""KV caches that can be rolled back. Each row belongs to a slot, the stable number of one request."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class KVCache(Protocol):
    """What the paged cache and the contiguous ones have in common."""

    lengths: dict[int, int]  # cached positions by slot, in the order of the batch's rows
    is_ragged: bool  # whether rows may differ in length; only then may they join or leave

    @property
    def max_length(self) -> int:
        """The length of the longest row."""

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        """Return whether the given slots can still go back to these lengths."""

    def truncate(self, lengths: Mapping[int, int], committed_len: int = 0) -> None:
        """Shorten the given slots. None will later go below `committed_len`, so windows may drop what is older."""


class RowCache(KVCache, Protocol):
    """Contiguous rows, which a model's own attention code can read."""

    hf_cache: Any  # what the model is given

    def append(self, counts: Sequence[int], num_undoable: int, shifts: Tensor | None) -> AbstractContextManager[None]:
        """Wrap a forward pass in which each row gains its count of tokens. If the pass raises, no row gains any.

        The last `num_undoable` tokens can be truncated afterwards. `shifts` [batch] right-aligns the rows for the pass.
        """

    def commit_path(self, paths: Mapping[int, Sequence[int]]) -> None:
        """Extend each slot by a path through the tree that lies just past its length, given as indices in the tree."""

    def allocate(self, other: Any) -> None:
        """Add the slots of `other`, a cache of the same class and model, as the last rows, or else none."""

    def free(self, slots: Collection[int]) -> list[int]:
        """Remove `slots` from the batch. Return the former index of each row that is left."""

    def fork(self) -> "RowCache":
        """Return a cache that shares what this one holds, and writes only past it. It is valid until this one grows."""

    def write_back(self, length: int) -> None:
        """Leave the first `length` positions in the transformers cache that this one was made from."""
