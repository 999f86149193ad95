import random
import tracemalloc

import pytest
from spec_drafters._suffixes import Match, SuffixIndex
from spec_drafters.ngram import NgramDrafter

from spec_plugins import DraftRequest


def propose(tokens, max_tokens=4, **options):
    request = DraftRequest(tokens=tokens, max_tokens=max_tokens, sampler=None)
    return NgramDrafter(**options).start(None).propose(request).tokens


def test_the_longest_match_wins_over_the_latest():
    assert propose([1, 2, 3, 7, 8, 3, 9, 1, 2, 3], 2) == [7, 8]


def test_the_latest_of_equal_matches_wins():
    assert propose([1, 7, 1, 8, 1], 1) == [8]


def test_a_repeating_pattern_continues_past_the_end():
    assert propose([5, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


def test_no_match_no_draft():
    assert propose([1, 2, 3]) == []
    assert propose([1, 2, 3, 1, 2], min_match=3) == []


@pytest.mark.parametrize("seed", range(20))
def test_the_index_agrees_with_a_search(seed):
    text = "".join(random.Random(seed).choices("abcd"[: 1 + seed % 4], k=120))
    index = SuffixIndex()
    for size, letter in enumerate(text, 1):
        index.extend([ord(letter)])
        length, end = index.repeat.length, index.end(index.repeat)
        assert length == max(n for n in range(size) if text[size - n : size] in text[: size - 1])
        assert end < size
        assert text[end - length : end] == text[size - length : size]


@pytest.mark.parametrize("seed", range(20))
def test_a_match_agrees_with_a_search_for_any_ids(seed):
    rng = random.Random(seed)
    ids = dict(zip("abcdefg", [0, -1, 2**80, 5, -(2**63) - 1, 2**31, 7], strict=True))
    letters = "abcdefg"[: 2 + seed % 6]
    text = "".join(rng.choices(letters[:-1], k=300))
    index = SuffixIndex()
    index.extend(map(ids.get, text))
    query, match = "", Match()
    for _ in range(100):
        start = rng.randrange(len(text))
        piece = rng.choice([text[start : start + rng.randrange(9)], rng.choice(letters)])
        query, match = query + piece, index.advance(match, map(ids.get, piece))
        longest = max((query[cut:] for cut in range(len(query) + 1) if query[cut:] in text), key=len)
        assert match.length == len(longest)
        assert text[: index.end(match)].endswith(longest)


@pytest.mark.parametrize("alphabet", [1, 2, 3, 4, 100, 50_000])
def test_the_index_takes_under_250_bytes_a_token(alphabet):
    text = random.Random(0).choices(range(alphabet), k=10_000)
    tracemalloc.start()
    try:
        SuffixIndex().extend(text)
        assert tracemalloc.get_traced_memory()[1] < 250 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("alphabet", [1, 2, 1000])
def test_work_per_token_does_not_grow(alphabet):
    class Counting(list):
        reads = 0

        def __getitem__(self, key):
            self.reads += 1
            return super().__getitem__(key)

    index = SuffixIndex()
    index._targets = Counting(index._targets)
    index.extend(random.Random(0).choices(range(alphabet), k=20_000))
    assert 20_000 <= index._targets.reads < 15 * 20_000


def test_it_looks_ahead_without_remembering():
    state, text = NgramDrafter().start(None), [1, 2, 3, 4, 9, 7]

    def after(*ahead):
        return state.propose(DraftRequest(tokens=[*text, *ahead], max_tokens=3, sampler=None, ahead=len(ahead))).tokens

    assert after(1, 2) == [3, 4, 9]
    assert after(9) == [7, 9, 7]
    assert after(5, 6, 5) == after() == []
