"""The paged KV cache of a model with recurrent layers, for which each sequence has a `History` beside its blocks."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

from torch import Tensor

from spec_plugins.kernels.recurrent_state import History, RecurrentSpec
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_file import Tensors
from spec_plugins.kv_cache.block_manager import BlockManager, BlockSpec
from spec_plugins.kv_cache.block_pool import Block, BlockPool
from spec_plugins.kv_cache.disk import DiskCache
from spec_plugins.kv_cache.prefix import HashedTokens, Match, longest_match, state_positions

# What a sequence is charged for: its state, the next one and one to save, and the records of a block and of a draft.
_NUM_STATES = 3
_NUM_RECORDS = 3 * BLOCK_SIZE
_STATE_WINDOW = 2  # saved states are matched as a group with this window, so only a match's last block needs one


class HybridBlockManager(BlockManager):
    """In the prefix cache a saved state is a block of one further group, and a match must end at such a block."""

    def __init__(
        self,
        pool: BlockPool,
        specs: Sequence[BlockSpec],
        recurrent: RecurrentSpec,
        model_key: Hashable = None,
        disk: DiskCache | None = None,
    ) -> None:
        super().__init__(pool, specs, model_key, disk)
        self.histories: dict[int, History] = {}
        self._recurrent = recurrent
        self._history_bytes = recurrent.nbytes(_NUM_STATES, _NUM_RECORDS)
        self._charged: set[int] = set()  # slots; a sequence takes no memory before its first pass

    def add(self, slot: int, scope: Hashable = None, length: int = 0) -> None:
        super().add(slot, scope, length)
        self.histories[slot] = History(self._recurrent)

    def free(self, slot: int) -> None:
        super().free(slot)
        del self.histories[slot]
        if slot in self._charged:
            self._charged.remove(slot)
            self.pool.charge(-self._history_bytes)

    def share(self, source: int, slot: int) -> None:
        super().share(source, slot)
        self.histories[slot] = self.histories[source].snapshot(self.lengths[source])

    def fork(self) -> BlockManager:
        fork = cast(HybridBlockManager, super().fork())
        # A pass gives a history new tables, and never changes the old ones.
        fork.histories = {slot: copy.copy(history) for slot, history in self.histories.items()}
        return fork

    def peak_bytes(self, length: int, step: int) -> int:
        return super().peak_bytes(length, step) + self._history_bytes

    def held_bytes(self, slot: int) -> int:
        return super().held_bytes(slot) + self._history_bytes * (slot in self._charged)

    def missing_bytes(self, slot: int, length: int) -> int:
        return super().missing_bytes(slot, length) + self._history_bytes * (slot not in self._charged)

    def allocate(self, slot: int, start: int, stop: int, group: int | None = None) -> None:
        super().allocate(slot, start, stop, group)
        if slot not in self._charged:
            self._charged.add(slot)
            self.pool.charge(self._history_bytes)

    def slide(self, slot: int, min_length: int) -> None:
        super().slide(slot, min_length)
        self.histories[slot].slide(min_length)

    def can_truncate(self, lengths: Mapping[int, int]) -> bool:
        reachable = (self.histories[slot].reaches(length) for slot, length in lengths.items())
        return super().can_truncate(lengths) and all(reachable)

    def commit_path(self, slot: int, path: Sequence[int]) -> None:
        self.histories[slot].commit_path(self.lengths[slot], path)
        super().commit_path(slot, path)

    @property
    def windows(self) -> list[int | None]:
        return [*super().windows, _STATE_WINDOW]

    def match(self, slot: int, tokens: HashedTokens, limit: int) -> Match:
        """The match has one more table than `specs`, which holds the saved states."""
        owner = self.sequences[slot].owner
        if owner is None:
            return Match(0, [], 0)
        return longest_match(self.pool, owner, self.windows, tokens, limit, with_partial_block=False)

    def reuse_prefix(self, slot: int, tokens: HashedTokens, limit: int) -> None:
        """Take the longest cached prefix with a saved state, and mark where in the prompt `tokens` to save others."""
        if self.sequences[slot].owner is None:
            return
        with self.pool.lock:
            match = self.match(slot, tokens, limit)
            if match.length > self.lengths[slot]:
                saved = match.tables.pop()[-1]
                assert saved is not None
                self.take_prefix(slot, match)
                self.histories[slot] = saved.data.snapshot(match.length)
                self.pool.acquire(saved)  # it is now the most recently used
                self.pool.release(saved)
            length = len(tokens.tokens)
            positions = state_positions(self.match(slot, tokens, length - 1), length)
        self.histories[slot].to_publish |= {position for position in positions if position > self.lengths[slot]}

    def publish(self, slot: int, tokens: HashedTokens, is_final: bool = False) -> None:
        """Publish the states that were saved for it too, and if it `is_final` the latest one."""
        super().publish(slot, tokens, is_final)
        owner = self.sequences[slot].owner
        if owner is None:
            return
        history = self.histories[slot]
        length = self.lengths[slot]
        positions = {position for position in history.states if position in history.to_publish and position <= length}
        history.to_publish = history.to_publish - positions
        if is_final and history.latest_state(length) > 0:
            positions.add(history.latest_state(length))
        for position in positions:
            block = self._state_block(history.snapshot(position))
            self._publish_block(block, owner, tokens, len(self.specs), position // BLOCK_SIZE - 1, position)
            self.pool.release(block)

    def tensors_of(self, block: Block) -> Tensors:
        """A saved state comes with the records that its convolution reads, each under its position."""
        if not isinstance(block.data, History):
            return super().tensors_of(block)
        (state,) = block.data.states.values()
        assert state is not None
        return {"state": state} | {str(position): record for position, record in block.data.records.items()}

    def block_of(self, group: int, index: int, tensors: Tensors) -> Block:
        if group < len(self.specs):
            return super().block_of(group, index, tensors)
        records = {int(name): record for name, record in tensors.items() if name != "state"}
        states: dict[int, Tensor | None] = {(index + 1) * BLOCK_SIZE: tensors["state"]}
        return self._state_block(History(self._recurrent, states, records))

    def _state_block(self, history: History) -> Block:
        block = Block(history, self._recurrent.nbytes(1, self._recurrent.kernel))
        self.pool.charge(block.nbytes)
        return block
