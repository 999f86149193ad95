"""Move a model's published blocks between the pool and the disk."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_pool import Block, BlockPool
from spec_plugins.kv_cache.disk import DiskCache, Tensors
from spec_plugins.kv_cache.prefix import HashedTokens, Owner, drop_passed_blocks, whole_blocks


class BlockLayout(Protocol):
    @property
    def windows(self) -> list[int | None]:
        """By group."""

    def tensors_of(self, block: Block) -> Tensors: ...

    def block_of(self, group: int, index: int, tensors: Tensors) -> Block:
        """Return a block that the pool has been charged for."""


@dataclass(frozen=True)
class StoredPrefixes:
    pool: BlockPool
    disk: DiskCache
    layout: BlockLayout

    def save(self, owner: Owner, tokens: HashedTokens, group: int, index: int, block: Block) -> None:
        """Write a published block, if it is whole and the disk lacks it."""
        if len(block.tokens) == BLOCK_SIZE and (name := _name(owner, tokens, group, index)) not in self.disk:
            windows = self.layout.windows
            longest_group = windows.index(None) if None in windows else 0
            after = _name(owner, tokens, longest_group, index - 1) if index else None
            self.disk.save(name, self.layout.tensors_of(block), after)

    def restore(self, owner: Owner, tokens: HashedTokens, limit: int) -> None:
        """Publish the stored blocks that a match of the first `limit` tokens needs, as far as the pool has room."""

        def in_pool(group: int, index: int) -> Block | None:
            return self.pool.children(tokens.prefix_key(owner, group, index)).get(tokens.block(index, limit))

        def anywhere(group: int, index: int) -> Any:
            return in_pool(group, index) or _name(owner, tokens, group, index) in self.disk or None

        windows = self.layout.windows
        with self.pool.lock, ExitStack() as held, suppress(MemoryError):
            tables, num_blocks, _ = whole_blocks(anywhere, windows, limit // BLOCK_SIZE)
            drop_passed_blocks(tables, windows, num_blocks * BLOCK_SIZE)
            places = [(group, index) for index in range(num_blocks) for group in range(len(windows))]
            self.disk.touch([_name(owner, tokens, *place) for place in places])
            for group, index in filter(lambda place: tables[place[0]][place[1]], places):
                if block := in_pool(group, index):
                    self.pool.acquire(block)
                    self.save(owner, tokens, group, index, block)
                elif block := self._loaded(_name(owner, tokens, group, index), group, index):
                    self.pool.publish(block, tokens.prefix_key(owner, group, index), tokens.block(index, limit))
                else:
                    return
                held.callback(self.pool.release, block)  # the last ones first, so that they are evicted first

    def _loaded(self, name: str, group: int, index: int) -> Block | None:
        tensors = self.disk.load(name) if name in self.disk else None
        if tensors is None or not self.pool.has_room(sum(tensor.nbytes for tensor in tensors.values())):
            return None
        return self.layout.block_of(group, index, tensors)


def _name(owner: Owner, tokens: HashedTokens, group: int, index: int) -> str:
    """The key of the next block has the hash of all tokens up to this one's end."""
    return DiskCache.name_of(tokens.prefix_key(owner, group, index + 1))
