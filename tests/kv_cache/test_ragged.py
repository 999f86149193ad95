"""The ragged cache against a list of values for each slot, under random operations."""

import random
from itertools import count

import pytest
import torch
from transformers import DynamicCache

from spec_plugins import UnsupportedError
from spec_plugins.kv_cache.ragged import RaggedKVCache


def write(cache, blocks):
    """Append each slot's values as a model's layer would. Return what the layer then attends to."""
    counts = [len(blocks.get(slot, ())) for slot in cache.lengths]
    padded = [[*blocks.get(slot, ()), *[0] * (max(counts) - n)] for slot, n in zip(cache.lengths, counts, strict=True)]
    keys = torch.tensor(padded, dtype=torch.float32)[:, None, :, None]
    with cache.append(counts, max(counts), None):
        return cache.hf_cache.update(keys, -keys, 0)


def contents(cache):
    layer = cache.hf_cache.layers[0]
    rows = {
        slot: [each[row].flatten().tolist() for each in layer.span(0, length)]
        for row, (slot, length) in enumerate(cache.lengths.items())
    }
    assert all(values == [-key for key in keys] for keys, values in rows.values())
    return {slot: keys for slot, (keys, _) in rows.items()}


@pytest.mark.parametrize("seed", range(10))
def test_random_operations(seed, monkeypatch):
    monkeypatch.setattr("spec_plugins.kv_cache.layer.HEADROOM", 2)
    rng, numbers, slots = random.Random(seed), count(1), count(2)

    def new_values():
        return [next(numbers) for _ in range(rng.randint(1, 6))]

    cache, expected = RaggedKVCache.empty([0, 1]), {0: new_values(), 1: new_values()}
    write(cache, expected)
    for _ in range(60):
        some = rng.sample(list(expected), rng.randint(1, len(expected)))
        match rng.choice(["append", "tree", "truncate", "allocate", "free", "fork"]):
            case "append":
                write(cache, blocks := {slot: new_values() for slot in some})
                expected |= {slot: expected[slot] + block for slot, block in blocks.items()}
            case "tree":
                before, blocks = cache.lengths, {slot: new_values() for slot in some}
                paths = {slot: [i for i in range(len(each)) if rng.random() < 0.6] for slot, each in blocks.items()}
                write(cache, blocks)
                cache.truncate(before)
                cache.commit_path(paths)
                expected |= {slot: expected[slot] + [blocks[slot][i] for i in path] for slot, path in paths.items()}
            case "truncate":
                expected |= {slot: expected[slot][: rng.randint(0, len(expected[slot]))] for slot in some}
                cache.truncate({slot: len(expected[slot]) for slot in some})
            case "allocate":
                added = {next(slots): new_values()}
                write(other := RaggedKVCache.empty(added), added)
                cache.allocate(other)
                expected |= added
            case "free" if len(some) < len(expected):
                before = list(cache.lengths)
                assert [before[row] for row in cache.free(some)] == list(cache.lengths)
                expected = {slot: values for slot, values in expected.items() if slot not in some}
            case "fork":
                write(fork := cache.fork(), blocks := {slot: new_values() for slot in some})
                assert contents(fork) == {slot: values + blocks.get(slot, []) for slot, values in expected.items()}
        assert contents(cache) == expected


def test_the_original_cache_gets_the_committed_positions_back():
    original, prompt = DynamicCache(), torch.tensor([1.0, 2.0]).view(1, 1, 2, 1)
    original.update(prompt, -prompt, 0)
    cache = RaggedKVCache.from_hf_cache(original, [7], 2, {})
    write(cache, {7: [3, 4, 5]})
    cache.write_back(4)
    assert original.layers[0].keys.flatten().tolist() == [1, 2, 3, 4]


def test_a_pass_that_fails_or_caches_too_little_adds_nothing():
    write(cache := RaggedKVCache.empty([0]), {0: [1, 2]})
    with pytest.raises(UnsupportedError, match="one position for each token"), cache.append([2], 2, None):
        cache.hf_cache.update(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1), 0)
    write(cache, {0: [3]})
    assert contents(cache) == {0: [1, 2, 3]}
