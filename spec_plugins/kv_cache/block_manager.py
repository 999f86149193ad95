"""The paged KV cache of one model: a block table for each sequence, and for each group of layers."""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from spec_plugins.kernels.kv_views import block_range, window_start
from spec_plugins.kernels.operands import Operand
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_file import Tensors
from spec_plugins.kv_cache.block_pool import Block, BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.prefix import BlockTable, HashedTokens, Match, Owner, longest_match
from spec_plugins.kv_cache.stored_prefix import StoredPrefix


class BlockSpec(NamedTuple):
    """The blocks of one group of layers. A plane is one layer's keys, its values, or its hidden states."""

    planes: int
    heads: int
    head_size: int
    dtype: torch.dtype
    window: int | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.planes, self.heads, BLOCK_SIZE, self.head_size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class _Sequence:
    owner: Owner | None  # None keeps it out of the prefix cache
    tables: list[BlockTable]  # by group. They may reach past its length.
    num_published: int = 0  # its first blocks


class BlockManager:
    """Implements `KVCache`. Sequences are known by slot. Blocks are copied on write, so any of them may be shared."""

    is_ragged = True

    def __init__(
        self, pool: BlockPool, specs: Sequence[BlockSpec], model_key: Hashable = None, disk: DiskCache | None = None
    ) -> None:
        """With a `model_key`, sequences use the prefix cache. For a `disk`, it must be the same in every process."""
        self.disk = disk
        self.pool = pool
        self.specs = specs
        self.lengths: dict[int, int] = {}  # cached positions
        self._model_key = model_key and (model_key, tuple(specs))
        self.sequences: dict[int, _Sequence] = {}

    @property
    def max_length(self) -> int:
        return max(self.lengths.values())

    def tables(self, slot: int) -> list[BlockTable]:
        return self.sequences[slot].tables

    def add(self, slot: int, scope: Hashable = None, length: int = 0) -> None:
        """Start a sequence. One that starts at a `length` gets its contents from `write`, and is never published."""
        owner = Owner(self._model_key, scope) if self._model_key and not length else None
        self.sequences[slot] = _Sequence(owner, [[] for _ in self.specs])
        self.lengths[slot] = length

    def free(self, slot: int) -> None:
        self._replace_tables(self.sequences.pop(slot), [])
        del self.lengths[slot]

    def share(self, source: int, slot: int) -> None:
        """Give `slot` the contents of `source`, in the same blocks."""
        self.lengths[slot] = length = self.lengths[source]
        tables = [table[: block_range(0, length).stop] for table in self.tables(source)]
        self._replace_tables(self.sequences[slot], tables)
        self.sequences[slot].num_published = self.sequences[source].num_published

    def fork(self) -> "BlockManager":
        """Return a scratch view: the same tables with lengths of its own. It holds and publishes no block."""
        fork = copy.copy(self)
        fork.lengths = dict(self.lengths)
        fork.sequences = {slot: replace(sequence, owner=None) for slot, sequence in self.sequences.items()}
        return fork

    # Memory.

    def peak_bytes(self, length: int, step: int) -> int:
        """Return the most that a sequence holds on its way to `length`, if no pass reads over `step` of its tokens."""
        total = 0
        for spec in self.specs:
            positions = length if spec.window is None else min(length, spec.window + step + BLOCK_SIZE)
            total += len(block_range(0, positions)) * spec.nbytes
        return total

    def held_bytes(self, slot: int) -> int:
        return sum(block.nbytes for table in self.tables(slot) for block in table if block)

    def missing_bytes(self, slot: int, length: int) -> int:
        unwritable = self._unwritable(slot, self.lengths[slot], length, range(len(self.specs)))
        return sum(spec.nbytes for spec, _, _ in unwritable)

    def reserve(self, slot: int, length: int) -> bool:
        """`allocate` up to `length`, if the pool and the system have the memory."""
        if not self.pool.has_room(self.missing_bytes(slot, length)):
            return False
        try:
            self.allocate(slot, self.lengths[slot], length)
        except MemoryError:
            return False
        return True

    def allocate(self, slot: int, start: int, stop: int, group: int | None = None) -> None:
        """Give the positions from `start` to `stop` blocks that the sequence alone may write, in one group or all."""
        groups = range(len(self.specs)) if group is None else [group]
        for spec, table, index in self._unwritable(slot, start, stop, groups):
            table += [None] * (index + 1 - len(table))
            shared = table[index]
            table[index] = block = self._new_block(spec)
            if shared:  # copy on write
                block.data.copy_(shared.data)
                self.pool.release(shared)

    def slide(self, slot: int, min_length: int) -> None:
        """Release the blocks that the windows have passed. The sequence will not be truncated below `min_length`."""
        for spec, table in zip(self.specs, self.tables(slot), strict=True):
            # Keep one position more than the next token attends to: a caller's static cache gets that back too.
            stop = min(len(table), window_start(min_length - 1, spec.window) // BLOCK_SIZE)
            first = stop
            while first and table[first - 1]:  # back to the blocks that were released before
                first -= 1
            passed = table[first:stop]
            table[first:stop] = [None] * len(passed)
            for block in filter(None, passed):
                self.pool.release(block)

    # Contents.

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        """Return whether the windows still hold what the next tokens would attend to."""
        for slot, length in lengths.items():
            for spec, table in zip(self.specs, self.tables(slot), strict=True):
                start = window_start(length, spec.window)
                if start < length and table[start // BLOCK_SIZE] is None:
                    return False
        return True

    def truncate(self, lengths: Mapping[int, int], committed_len: int = 0) -> None:
        """It releases no block: `slide` and `free` do."""
        for slot, length in lengths.items():
            self.lengths[slot] = length
            sequence = self.sequences[slot]
            sequence.num_published = min(sequence.num_published, length // BLOCK_SIZE)

    def commit_path(self, slot: int, path: Sequence[int]) -> None:
        """Extend a sequence by a path through the tree that lies just past its length, given as indices in the tree."""
        length = self.lengths[slot]
        for depth, index in enumerate(path):
            if index != depth:
                for table in self.tables(slot):
                    _position(table, length + depth).copy_(_position(table, length + index))
        self.lengths[slot] += len(path)

    def read(self, slot: int, group: int, start: int, stop: int, planes: slice = slice(None)) -> Tensor:
        """Return a copy [planes, heads, positions, head size] of a range that is not empty."""
        return torch.cat([part for _, part in _parts(self.tables(slot)[group], start, stop, planes)], dim=2)

    def write(self, slot: int, group: int, start: int, contents: Tensor, planes: slice = slice(None)) -> None:
        stop = start + contents.shape[2]
        self.allocate(slot, start, stop, group)
        for position, part in _parts(self.tables(slot)[group], start, stop, planes):
            part.copy_(contents.narrow(2, position - start, part.shape[2]))

    # The prefix cache.

    @property
    def windows(self) -> list[int | None]:
        """By group of the prefix cache."""
        return [spec.window for spec in self.specs]

    def loaded_from_disk(self, slot: int, tokens: HashedTokens, limit: int) -> AbstractContextManager[None]:
        """Within it, the prefix cache has what the disk has of the first `limit` tokens."""
        owner = self.sequences[slot].owner
        if self.disk is None or owner is None:
            return nullcontext()
        return StoredPrefix(self.pool, self.disk, self, owner, tokens).loaded(limit)

    def match(self, slot: int, tokens: HashedTokens, limit: int) -> Match:
        owner = self.sequences[slot].owner
        if owner is None:
            return Match(0, [], 0)
        return longest_match(self.pool, owner, self.windows, tokens, limit, owner.takes_partial_blocks)

    def reuse_prefix(self, slot: int, tokens: HashedTokens, limit: int) -> None:
        """Lengthen the sequence to what the prefix cache has of its first `limit` tokens."""
        with self.pool.lock:
            match = self.match(slot, tokens, limit)
            if match.length > self.lengths[slot]:
                self.take_prefix(slot, match)

    def take_prefix(self, slot: int, match: Match) -> None:
        """The caller has held the pool's lock since it found the `match`."""
        self._replace_tables(self.sequences[slot], match.tables)
        self.sequences[slot].num_published = match.length // BLOCK_SIZE
        self.lengths[slot] = match.length

    def publish(self, slot: int, tokens: HashedTokens, is_final: bool = False) -> None:
        """Put the sequence's whole blocks into the prefix cache, and if it `is_final` its last part too."""
        sequence = self.sequences[slot]
        if sequence.owner is None:
            return
        length = self.lengths[slot]
        if not (is_final and sequence.owner.takes_partial_blocks):
            length -= length % BLOCK_SIZE
        for index in range(sequence.num_published, block_range(0, length).stop):
            for group, table in enumerate(sequence.tables):
                if block := table[index]:
                    self._publish_block(block, sequence.owner, tokens, group, index, length)
        sequence.num_published = length // BLOCK_SIZE

    def tensors_of(self, block: Block) -> Tensors:
        return {"planes": block.data}

    def block_of(self, group: int, index: int, tensors: Tensors) -> Block:
        data = tensors["planes"]
        self.pool.charge(data.nbytes)
        return Block(data, data.nbytes, Operand(data))

    def _publish_block(
        self, block: Block, owner: Owner, tokens: HashedTokens, group: int, index: int, length: int
    ) -> None:
        self.pool.publish(block, tokens.prefix_key(owner, group, index), tokens.block(index, length))
        if self.disk is not None:
            StoredPrefix(self.pool, self.disk, self, owner, tokens).save(group, index, block)

    def _unwritable(
        self, slot: int, start: int, stop: int, groups: Sequence[int]
    ) -> Iterator[tuple[BlockSpec, BlockTable, int]]:
        """Yield the places in the tables that have no block, or a shared one."""
        for group in groups if start < stop else ():
            table = self.tables(slot)[group]
            for index in block_range(start, stop):
                block = table[index] if index < len(table) else None
                if block is None or block.is_shared:
                    yield self.specs[group], table, index

    def _new_block(self, spec: BlockSpec) -> Block:
        self.pool.charge(spec.nbytes)  # first, so that an evicted block's memory is free by now
        try:
            with torch.inference_mode(False):  # a later call may write to a copy of it outside that mode
                data = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        except RuntimeError as error:
            self.pool.charge(-spec.nbytes)
            self.pool.back_off()
            raise MemoryError("The system has no memory for another block of the KV cache.") from error
        return Block(data, spec.nbytes, Operand(data))

    def _replace_tables(self, sequence: _Sequence, tables: list[BlockTable]) -> None:
        """The last blocks are released first, so they are evicted first: a block is of no use without its prefix."""
        for table in tables:
            for block in filter(None, table):
                self.pool.acquire(block)
        old = sequence.tables
        sequence.tables = tables
        for index in reversed(range(max(map(len, old), default=0))):
            for table in old:
                if index < len(table) and (held := table[index]):
                    self.pool.release(held)


def _position(table: BlockTable, position: int) -> Tensor:
    block = table[position // BLOCK_SIZE]
    assert block is not None
    return block.data[:, :, position % BLOCK_SIZE]


def _parts(table: BlockTable, start: int, stop: int, planes: slice) -> Iterator[tuple[int, Tensor]]:
    """Yield each block's share of the positions from `start` to `stop`, with the first of them."""
    for index in block_range(start, stop):
        block = table[index]
        assert block is not None
        offset = index * BLOCK_SIZE
        first = max(start, offset)
        yield first, block.data[planes, :, first - offset : stop - offset]
