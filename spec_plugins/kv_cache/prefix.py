"""Keys and values that outlive their request, so that a later prompt which starts alike is not read again.

An entry is one sequence's own copy. It is found by its tokens, and copied into the cache of whoever reuses it.
"""

import threading
from bisect import bisect, insort
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spec_plugins.hf import compat
from spec_plugins.kv_cache.layer import GrowingLayer
from spec_plugins.kv_cache.ragged import RaggedKVCache

BLOCK = 16  # tokens; within a scope, a match is cut to whole blocks, so that no one can guess a text a token at a time

_KEY = attrgetter("key")
_NEIGHBOURS = 4  # on each side. One would do, but a sliding window may have made it useless.


class Owner(NamedTuple):
    """An entry serves only an equal owner."""

    model: Hashable  # equal only for models that compute the same
    scope: Hashable = None  # a server's client; None in the library, which has one caller


class LayerSpan(NamedTuple):
    keys: Tensor  # [1, heads, positions, head size]
    values: Tensor
    start: int  # the position at index 0; a window has dropped those before it
    window: int | None

    def first_needed(self, length: int) -> int:
        """Return the first position that the token after `length` tokens attends to."""
        return max(0, length - self.window + 1) if self.window else 0


@dataclass(eq=False)
class Prefix:
    owner: Owner
    tokens: np.ndarray
    layers: Mapping[int, LayerSpan]  # those that hold keys of their own
    features: Mapping[int, Tensor] = field(default_factory=dict)  # for heads, by layer: [positions, width]

    @classmethod
    def of(cls, owner: Owner, tokens: Sequence[int], cache: RaggedKVCache, slot: int, padding: int = 0) -> "Prefix":
        """Copy a row of `cache`, which holds `tokens` after its left `padding`."""
        row, layers = list(cache.lengths).index(slot), {}
        for index, layer in enumerate(cache.hf_cache.layers):
            if isinstance(layer, GrowingLayer) and layer.kv_buffers:
                first = max(padding, cache.num_dropped(slot) if layer.window else 0)
                keys, values = (
                    each[row, None].clone() for each in layer.span(first, max(first, padding + len(tokens)))
                )
                layers[index] = LayerSpan(keys, values, first - padding, layer.window)
        return cls(owner, np.array(tokens, np.int64), layers)

    @cached_property
    def nbytes(self) -> int:
        tensors = (*self.features.values(), *(each for layer in self.layers.values() for each in layer[:2]))
        return self.tokens.nbytes + sum(each.nbytes for each in tensors)

    @cached_property
    def key(self) -> bytes:
        """Sorted by this, the entries that share the most with a sequence lie next to it."""
        return self.tokens.tobytes()

    def can_supply(self, length: int) -> bool:
        return length <= 0 or all(layer.start <= layer.first_needed(length) for layer in self.layers.values())

    def shared_length(self, tokens: np.ndarray, block: int = 1) -> int:
        """Return for how many of `tokens` it has the keys, or 0 if a window has dropped some that are needed."""
        count = min(len(tokens), len(self.tokens))
        length = int(np.append(tokens[:count] != self.tokens[:count], True).argmax()) // block * block
        return length if self.can_supply(length) else 0


class PrefixCache:
    """Drops the entries that were used longest ago. Threads may share it, since an entry never changes."""

    def __init__(self) -> None:
        self.nbytes, self._lock = 0, threading.Lock()
        self._by_age: OrderedDict[Prefix, None] = OrderedDict()  # the most recently used comes last
        self._by_owner: dict[Owner, list[Prefix]] = {}  # in the order of their keys

    def has_all(self, owner: Owner, tokens: Sequence[int]) -> bool:
        """Return whether an entry covers `tokens`. That counts as a use of it."""
        return self._best(owner, tokens, 1, touch=True)[1] == len(tokens)

    def match(self, owner: Owner, tokens: Sequence[int], touch: bool = True) -> tuple[Prefix | None, int]:
        """Return the entry that can supply the longest start of `tokens`, and that length."""
        return self._best(owner, tokens, 1 if owner.scope is None else BLOCK, touch)

    def _best(self, owner: Owner, tokens: Sequence[int], block: int, touch: bool) -> tuple[Prefix | None, int]:
        wanted = np.array(tokens, np.int64)
        with self._lock:
            found = ((entry, entry.shared_length(wanted, block)) for entry in self._neighbours(owner, wanted))
            best, length = max(found, key=lambda pair: pair[1], default=(None, 0))
            if best is None or not length:
                return None, 0
            if touch:
                self._by_age.move_to_end(best)
        return best, length

    def add(self, new: Prefix, max_bytes: int) -> None:
        """Keep `new` in place of the entries that it covers, unless it alone is over the limit."""
        if new.nbytes > max_bytes:
            return
        with self._lock:
            for each in self._neighbours(new.owner, new.tokens):
                if new.shared_length(each.tokens) == len(each.tokens):
                    self._remove(each)
            while self.nbytes + new.nbytes > max_bytes:
                self._remove(next(iter(self._by_age)))
            insort(self._by_owner.setdefault(new.owner, []), new, key=_KEY)
            self._by_age[new], self.nbytes = None, self.nbytes + new.nbytes

    def clear(self) -> None:
        with self._lock:
            self.nbytes, self._by_age, self._by_owner = 0, OrderedDict(), {}

    def _neighbours(self, owner: Owner, tokens: np.ndarray) -> list[Prefix]:
        entries = self._by_owner.get(owner, [])
        place = bisect(entries, tokens.tobytes(), key=_KEY)
        return entries[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]

    def _remove(self, entry: Prefix) -> None:
        self._by_owner[entry.owner].remove(entry)
        if not self._by_owner[entry.owner]:
            del self._by_owner[entry.owner]
        del self._by_age[entry]
        self.nbytes -= entry.nbytes


def fill(hf_cache: Any, prefixes: Sequence[Prefix | None], paddings: Sequence[int], length: int) -> None:
    """Give an empty transformers cache `length` positions: for each row its left padding, and then its prefix."""
    some = next(filter(None, prefixes))
    for index, layer in some.layers.items():
        first, blocks = layer.first_needed(length), []
        for part in range(2):
            rows = []
            for prefix, padding in zip(prefixes, paddings, strict=True):
                span = (prefix or some).layers[index]
                start, stop = (max(0, position - padding - span.start) for position in (first, length))
                rows.append(left_padded((span.keys, span.values)[part][:, :, start:stop], length - first))
            blocks.append(torch.cat(rows) if rows[1:] else rows[0])
        hf_cache.update(*blocks, index)
        compat.count_dropped_positions(hf_cache.layers[index], first)


def left_padded(tensor: Tensor, length: int) -> Tensor:
    """Return `tensor` [..., positions, width] with zeros before it, so that it has `length` positions."""
    return tensor if tensor.shape[-2] == length else F.pad(tensor, (0, 0, length - tensor.shape[-2], 0))
