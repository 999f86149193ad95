"""Random operations on the block manager, against lists of tokens.

Each position holds a number that depends on its scope and on all tokens up to it, as real keys do. So a block that is
shared, evicted, copied or overwritten wrongly shows as a wrong number.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from spec_plugins.kernels.kv_views import window_start
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_manager import BlockManager, BlockSpec
from spec_plugins.kv_cache.block_pool import BlockPool
from spec_plugins.kv_cache.prefix import HashedTokens

CASES = int(os.environ.get("SPEC_PLUGINS_CASES", "24"))
WINDOWS = [[None], [None, 5], [20], [None, 40, 16]]


@dataclass
class Expected:
    scope: str | None
    sequence: HashedTokens
    committed: int = 0

    def numbers(self, tokens):
        number, numbers = sum(map(ord, str(self.scope))), []
        for token in tokens:
            number = (number * 1009 + token + 1) % 999983
            numbers.append(number)
        return numbers


class Machine:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        specs = [BlockSpec(2, 1, 1, torch.float32, window) for window in WINDOWS[seed % len(WINDOWS)]]
        self.pool = BlockPool(max_idle_bytes=self.rng.choice([0, 6, 1000]) * specs[0].nbytes)
        self.limit = self.pool.limited_to(self.rng.choice([12, 30, 1000]) * specs[0].nbytes)
        self.limit.__enter__()
        self.manager = BlockManager(self.pool, specs, "model")
        self.slots, self.texts, self.counts = {}, [[]], Counter()

    def new_tokens(self, most):
        return self.rng.choices(range(2), k=self.rng.randint(1, most))

    def write(self, manager, slot, numbers):
        contents = torch.tensor(numbers, dtype=torch.float32).view(1, 1, -1, 1).expand(2, -1, -1, -1)
        for group in range(len(manager.specs)):
            manager.write(slot, group, manager.lengths[slot], contents)

    def add(self, slot):
        text = self.rng.choice(self.texts)
        tokens = text[: len(text) - self.rng.choice([0, 0, 3, 20])] + self.new_tokens(20)
        self.slots[slot] = expected = Expected(self.rng.choice([None, None, "a", "b"]), HashedTokens(tokens))
        self.manager.add(slot, expected.scope)
        promised = self.manager.match(slot, expected.sequence, len(tokens) - 1).length
        self.manager.reuse_prefix(slot, expected.sequence, len(tokens) - 1)
        expected.committed = length = self.manager.lengths[slot]
        assert length == promised < len(tokens) and (expected.scope is None or length % BLOCK_SIZE == 0)
        self.counts["reused"] += length
        expected.sequence.truncate(length)
        self.append(slot, tokens[length:])

    def append(self, slot, tokens=()):
        expected, tokens = self.slots[slot], tokens or self.new_tokens(25)
        length = self.manager.lengths[slot]
        if self.manager.reserve(slot, length + len(tokens)):
            expected.sequence.tokens += tokens
            self.write(self.manager, slot, expected.numbers(expected.sequence.tokens)[length:])
            self.manager.lengths[slot] += len(tokens)
            self.manager.publish(slot, expected.sequence)

    def tree(self, slot):
        expected, path = self.slots[slot], sorted(self.rng.sample(range(20), 4))
        if self.manager.reserve(slot, self.manager.lengths[slot] + 20):
            expected.sequence.tokens += self.rng.choices(range(2), k=4)
            accepted = dict(zip(path, expected.numbers(expected.sequence.tokens)[-4:], strict=True))
            self.write(self.manager, slot, [accepted.get(index, -1) for index in range(20)])
            self.manager.commit_path(slot, path)

    def truncate(self, slot):
        expected = self.slots[slot]
        length = self.rng.randint(0, self.manager.lengths[slot])
        assert self.manager.can_truncate({slot: length}) or length < expected.committed
        if self.manager.can_truncate({slot: length}):
            self.manager.truncate({slot: length})
            expected.sequence.truncate(length)
            expected.committed = min(expected.committed, length)

    def slide(self, slot):
        expected = self.slots[slot]
        expected.committed = self.rng.randint(expected.committed, self.manager.lengths[slot])
        self.manager.slide(slot, expected.committed)

    def share(self, slot):
        twin, source = max(self.slots) + 1, self.slots[slot]
        self.slots[twin] = Expected(source.scope, HashedTokens(source.sequence.tokens), source.committed)
        self.manager.add(twin, source.scope)
        self.manager.share(slot, twin)

    def fork(self, slot):
        fork = self.manager.fork()
        if fork.reserve(slot, fork.lengths[slot] + 9):
            self.write(fork, slot, [-1] * 9)
            fork.lengths[slot] += 9

    def free(self, slot):
        expected = self.slots.pop(slot)
        self.texts.append(expected.sequence.tokens)
        self.manager.publish(slot, expected.sequence, is_final=True)
        self.manager.free(slot)

    def step(self):
        if len(self.slots) < self.rng.randint(1, 4):
            self.add(max(self.slots, default=0) + 1)
        else:
            operations = self.append, self.tree, self.truncate, self.slide, self.share, self.fork, self.free, self.free
            self.rng.choice(operations)(self.rng.choice(list(self.slots)))

    def check(self):
        manager, pool = self.manager, self.pool
        references = Counter(block for slot in self.slots for table in manager.tables(slot) for block in table if block)
        assert all(block.ref_count == count for block, count in references.items())
        assert pool.used_bytes == sum(block.nbytes for block in references)
        assert pool.idle_bytes <= pool.max_idle_bytes and pool.used_bytes + pool.idle_bytes <= pool.capacity
        for slot, expected in self.slots.items():
            numbers = expected.numbers(expected.sequence.tokens)
            assert manager.lengths[slot] == len(numbers)
            for group, spec in enumerate(manager.specs):
                if (start := window_start(expected.committed, spec.window)) < len(numbers):
                    assert manager.read(slot, group, start, len(numbers))[1].flatten().tolist() == numbers[start:]


@pytest.mark.parametrize("seed", range(CASES))
def test_random_operations(seed):
    machine = Machine(seed)
    for _ in range(300):
        machine.step()
        machine.check()
    assert machine.counts["reused"]
    for slot in list(machine.slots):
        machine.free(slot)
    machine.pool.clear()
    assert (machine.pool.used_bytes, machine.pool.idle_bytes, machine.pool._published) == (0, 0, {})


def test_the_end_of_the_least_recently_used_sequence_is_evicted_first():
    spec = BlockSpec(1, 1, 1, torch.float32)
    manager = BlockManager(BlockPool(max_idle_bytes=5 * spec.nbytes), [spec], "model")

    def run(token):
        sequence = HashedTokens([token] * 3 * BLOCK_SIZE)
        manager.add(0)
        manager.reuse_prefix(0, sequence, 3 * BLOCK_SIZE)
        num_cached = manager.lengths[0] // BLOCK_SIZE
        manager.reserve(0, 3 * BLOCK_SIZE)
        manager.lengths[0] = 3 * BLOCK_SIZE
        manager.publish(0, sequence)
        manager.free(0)
        return num_cached

    assert [run(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 2, 0, 2, 0]
