"""The prefix cache: a block is published under a hash of all tokens before it, so a later prompt can find it."""

import hashlib
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from spec_plugins.kernels.kv_views import window_start
from spec_plugins.kernels.sizes import BLOCK_SIZE
from spec_plugins.kv_cache.block_pool import Block, BlockPool, Tokens

_TEMPLATE_TAIL = 8  # a prompt's last tokens, such as an opening `<think>`, which the next turn may not repeat

Found = TypeVar("Found")
BlockTable = list[Block | None]  # by index in the sequence; None where a sliding window has passed


class Owner(NamedTuple):
    """A block serves only an equal owner."""

    model: Hashable  # equal only for models that compute the same, and lay their blocks out alike
    scope: Hashable = None  # a server's client; None in the library, which has one caller

    @property
    def takes_partial_blocks(self) -> bool:
        """Within a scope only whole blocks match, so that no one can guess a text a token at a time."""
        return self.scope is None


class HashedTokens:
    """A sequence's tokens, with the chain of hashes over its whole blocks."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = list(tokens)  # may be extended freely
        self._hashes = [b""]  # by block: of the tokens before it

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self._hashes[length // BLOCK_SIZE + 1 :]

    def block(self, index: int, length: int) -> Tokens:
        """Return those of the first `length` tokens that lie in a block."""
        return tuple(self.tokens[index * BLOCK_SIZE : min(length, (index + 1) * BLOCK_SIZE)])

    def prefix_key(self, owner: Owner, group: int, index: int) -> Hashable:
        while len(self._hashes) <= index:
            parent = self.block(len(self._hashes) - 1, len(self.tokens))
            self._hashes.append(hashlib.sha256(self._hashes[-1] + array("q", parent).tobytes()).digest())
        return owner, group, self._hashes[index]


class Match(NamedTuple):
    length: int  # the tokens that need no prefill
    tables: list[BlockTable]  # by group: the blocks that the next token attends to
    junction: int  # where the sequence parts from the cached ones, in whole blocks; a hybrid saves its states there


def longest_match(
    pool: BlockPool,
    owner: Owner,
    windows: Sequence[int | None],
    sequence: HashedTokens,
    limit: int,
    with_partial_block: bool,
) -> Match:
    """Find the longest start of the first `limit` tokens that each group can continue. It acquires no block."""

    def find(group: int, index: int) -> Block | None:
        return pool.children(sequence.prefix_key(owner, group, index)).get(sequence.block(index, limit))

    with pool.lock:
        tables, num_blocks, num_known_blocks = whole_blocks(find, windows, limit // BLOCK_SIZE)
        length = num_blocks * BLOCK_SIZE
        if with_partial_block:
            # A block that goes on differently, or ends sooner, still has the keys of the tokens that agree.
            children = [pool.children(sequence.prefix_key(owner, group, num_blocks)) for group in range(len(windows))]
            wanted = sequence.block(num_blocks, limit)
            candidates = [tokens for tokens in children[0] if all(tokens in siblings for siblings in children)]
            best = max(candidates, key=lambda tokens: num_common(tokens, wanted), default=())
            if count := num_common(best, wanted):
                length += count
                for table, siblings in zip(tables, children, strict=True):
                    table.append(siblings[best])
    drop_passed_blocks(tables, windows, length)
    return Match(length, tables, num_known_blocks * BLOCK_SIZE)


def drop_passed_blocks(tables: Sequence[list[Found | None]], windows: Sequence[int | None], length: int) -> None:
    """Leave only the blocks that the token after the first `length` attends to."""
    for table, window in zip(tables, windows, strict=True):
        num_passed = min(len(table), window_start(length, window) // BLOCK_SIZE)
        table[:num_passed] = [None] * num_passed


def state_positions(match: Match, prompt_length: int) -> set[int]:
    """Return where a prompt's recurrent states are worth saving: where it parts from the cache, and near its end."""
    return {match.junction, (prompt_length - _TEMPLATE_TAIL) // BLOCK_SIZE * BLOCK_SIZE}


def num_common(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the two sequences' common start."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def whole_blocks(
    find: Callable[[int, int], Found | None], windows: Sequence[int | None], max_blocks: int
) -> tuple[list[list[Found | None]], int, int]:
    """Return the tables of the longest match, its number of blocks, and how many the groups without a window have.

    `find` gives the sequence's block by its group and its index.
    """
    tables: list[list[Found | None]] = [[] for _ in windows]
    run_starts = [0] * len(windows)  # by group: the index from which no block is missing
    num_blocks = num_known_blocks = 0
    for index in range(max_blocks):
        length = (index + 1) * BLOCK_SIZE
        for group, table in enumerate(tables):
            table.append(find(group, index))
            if table[-1] is None:
                run_starts[group] = index + 1
        runs = list(zip(run_starts, windows, strict=True))
        if any(run_start > 0 and window is None for run_start, window in runs):
            break  # a group without a window needs every block
        num_known_blocks = index + 1
        # A group with a window needs only this block, and those that the next token attends to.
        if all(run_start <= min(index, window_start(length, window) // BLOCK_SIZE) for run_start, window in runs):
            num_blocks = index + 1
    return [table[:num_blocks] for table in tables], num_blocks, num_known_blocks
