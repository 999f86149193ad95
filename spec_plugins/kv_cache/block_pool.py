"""The memory of the KV cache: blocks with reference counts, under one limit in bytes for the target and its drafts.

Each block is an allocation of its own, so the pool takes memory only as it fills, and models with different block sizes
share it. No block's memory is ever handed to another: a slip in the counts cannot show one request another's keys.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from spec_plugins.kernels.operands import Operand

Tokens = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Block:
    """What one group of layers has cached for up to `BLOCK_SIZE` consecutive positions."""

    data: Any  # for a paged model one tensor; for contiguous rows a dict of tensors, or of recurrent layers
    nbytes: int
    operand: Operand | None = None  # of `data`, if the kernels read it in place
    ref_count: int = 1
    # Set while it is published: its owner, its group and the hash of the tokens before it; and its own tokens.
    prefix_key: Hashable = None
    tokens: Tokens = ()

    @property
    def is_shared(self) -> bool:
        """Whether a sequence has to copy the block before it writes to it."""
        return self.ref_count > 1 or self.prefix_key is not None


class BlockPool:
    """A published block outlives its last reference as an idle one, until it is the least recently used.

    The pool never refuses a block: whoever must keep to `capacity` asks `has_room` first. Threads may share it.
    """

    def __init__(self, max_idle_bytes: int = 0) -> None:
        self.max_idle_bytes = max_idle_bytes
        self.used_bytes = 0
        self.idle_bytes = 0
        self.lock = threading.RLock()  # hold it from `children` to `acquire`
        self._limits = [sys.maxsize]  # one more for each engine that runs on the pool
        self._oom_capacity = sys.maxsize  # a lower capacity, after an allocation has failed
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the most recently used comes last
        self._published: dict[Hashable, dict[Tokens, Block]] = {}  # by prefix_key

    @property
    def capacity(self) -> int:
        """For used and idle bytes together."""
        return min(self._limits)

    @contextmanager
    def limited_to(self, nbytes: int) -> Iterator[None]:
        self._limits.append(nbytes)
        try:
            yield
        finally:
            self._limits.remove(nbytes)

    def has_room(self, nbytes: int) -> bool:
        return self.used_bytes + nbytes <= min(self.capacity, self._oom_capacity)

    def charge(self, nbytes: int) -> None:
        """Count memory that is about to be used, or with a negative number that is free again."""
        with self.lock:
            self.used_bytes += nbytes
            if not self.used_bytes:
                self._oom_capacity = sys.maxsize
            self._evict()

    def back_off(self) -> None:
        """The system has refused memory. Keep well below what the pool holds now, until no block is in use."""
        with self.lock:
            self._oom_capacity = (self.used_bytes + self.idle_bytes) * 3 // 4
            self._evict()

    def acquire(self, block: Block) -> None:
        with self.lock:
            if not block.ref_count:
                self._leave_idle(block)
                self.used_bytes += block.nbytes
            block.ref_count += 1

    def release(self, block: Block) -> None:
        with self.lock:
            block.ref_count -= 1
            if block.ref_count:
                return
            if block.prefix_key is not None:
                self._idle[block] = None
                self.idle_bytes += block.nbytes
            self.charge(-block.nbytes)

    def publish(self, block: Block, prefix_key: Hashable, tokens: Tokens) -> None:
        """Let other sequences find `block`. It takes the place of an equal one, and never changes again."""
        with self.lock:
            if block.prefix_key is not None:
                return
            if equal := self.children(prefix_key).get(tokens):
                self._unpublish(equal)
            block.prefix_key = prefix_key
            block.tokens = tokens
            self._published.setdefault(prefix_key, {})[tokens] = block

    def children(self, prefix_key: Hashable) -> Mapping[Tokens, Block]:
        """Return the published blocks that continue one prefix, by their tokens."""
        return self._published.get(prefix_key, {})

    def clear(self) -> None:
        """Drop the idle blocks."""
        with self.lock:
            while self._idle:
                self._unpublish(next(iter(self._idle)))

    def _evict(self) -> None:
        room = min(self.capacity, self._oom_capacity) - self.used_bytes
        while self._idle and self.idle_bytes > min(self.max_idle_bytes, room):
            self._unpublish(next(iter(self._idle)))

    def _leave_idle(self, block: Block) -> None:
        if block in self._idle:
            del self._idle[block]
            self.idle_bytes -= block.nbytes

    def _unpublish(self, block: Block) -> None:
        siblings = self._published.get(block.prefix_key, {})
        siblings.pop(block.tokens, None)
        if not siblings:
            self._published.pop(block.prefix_key, None)
        self._leave_idle(block)
        block.prefix_key = None
