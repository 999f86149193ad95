"""Move a model's published blocks between the pool and the disk."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import product, takewhile
from typing import Protocol

from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_file import Tensors
from spec_plugins.kv_cache.block_pool import Block, BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.prefix import HashedTokens, Owner, drop_passed_blocks, whole_blocks

Place = tuple[int, int]  # a block's group, and its index in the sequence


class BlockLayout(Protocol):
    @property
    def windows(self) -> list[int | None]:
        """By group."""

    def tensors_of(self, block: Block) -> Tensors: ...

    def block_of(self, group: int, index: int, tensors: Tensors) -> Block:
        """Return a block that the pool has been charged for."""


@dataclass(frozen=True)
class StoredPrefix:
    """One sequence's blocks."""

    pool: BlockPool
    disk: DiskCache
    layout: BlockLayout
    owner: Owner
    tokens: HashedTokens

    def save(self, group: int, index: int, block: Block) -> None:
        """Write a published block, if it is whole and the disk lacks it."""
        if len(block.tokens) == BLOCK_SIZE and (name := self._name(group, index)) not in self.disk:
            after = self._name(self._longest_group, index - 1) if index else None
            self.disk.save(name, self.layout.tensors_of(block), after)

    @contextmanager
    def loaded(self, limit: int) -> Iterator[None]:
        """Hold in the pool what a match of the first `limit` tokens needs, as far as it is whole and has room."""
        self._touch()
        needed = self._needed(limit)
        blocks = {place: block for place in needed if (block := self._in_pool(*place))}
        for block in blocks.values():  # first, so that no block from the disk evicts them
            self.pool.acquire(block)
        try:
            for (group, index), block in blocks.items():
                self.save(group, index, block)
            self._read([place for place in needed if place not in blocks], blocks)
            yield
        finally:
            for place in reversed(needed):  # so that the last ones are evicted first
                if place in blocks:
                    self.pool.release(blocks[place])

    @property
    def _longest_group(self) -> int:
        """The group that keeps the most of a sequence."""
        windows = self.layout.windows
        return windows.index(None) if None in windows else 0

    def _touch(self) -> None:
        """Renew even the blocks that no match can use yet, since the next ones will take their age."""
        indices = range(len(self.tokens.tokens) // BLOCK_SIZE)
        stored = takewhile(lambda index: self._name(self._longest_group, index) in self.disk, indices)
        self.disk.touch([self._name(group, index) for index, group in product(stored, range(len(self.layout.windows)))])

    def _needed(self, limit: int) -> list[Place]:
        """Return the blocks of the longest match in the pool and on the disk together, in the order of their tokens."""

        def find(group: int, index: int) -> Block | str | None:
            name = self._name(group, index)
            return name if name in self.disk else self._in_pool(group, index)

        tables, num_blocks, _ = whole_blocks(find, self.layout.windows, limit // BLOCK_SIZE)
        drop_passed_blocks(tables, self.layout.windows, num_blocks * BLOCK_SIZE)
        return [(group, index) for index in range(num_blocks) for group, table in enumerate(tables) if table[index]]

    def _read(self, places: list[Place], blocks: dict[Place, Block]) -> None:
        """Publish the stored blocks at these `places`, and add each to `blocks`."""
        with closing(self.disk.load([self._name(*place) for place in places])) as contents:
            for (group, index), tensors in zip(places, contents, strict=False):
                if not self.pool.has_room(sum(tensor.nbytes for tensor in tensors.values())):
                    return
                blocks[group, index] = block = self.layout.block_of(group, index, tensors)
                self.pool.publish(block, self.tokens.prefix_key(self.owner, group, index), self._tokens_of(index))

    def _in_pool(self, group: int, index: int) -> Block | None:
        return self.pool.children(self.tokens.prefix_key(self.owner, group, index)).get(self._tokens_of(index))

    def _tokens_of(self, index: int) -> tuple[int, ...]:
        return self.tokens.block(index, len(self.tokens.tokens))

    def _name(self, group: int, index: int) -> str:
        """The key of the next block has the hash of all tokens up to this one's end."""
        return DiskCache.name_of(self.tokens.prefix_key(self.owner, group, index + 1))
