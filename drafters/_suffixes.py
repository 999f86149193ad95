"""Find the longest suffix of a sequence that occurs in a text."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

BREAK = -1  # between two texts in one index
LOOKBACK = 32  # tokens of a sequence that `lookup` matches

_STATES_A_BLOCK = 256


class Match(NamedTuple):
    """The longest suffix of a sequence that occurs in the text."""

    state: int = 0
    length: int = 0


class SuffixIndex:
    """A suffix automaton: appending takes amortised constant time, however long the text.

    A state is a set of substrings that end at the same places. Its link leads to the state of the longest
    suffix that ends at more places, so the link of the whole text is its longest repeated suffix.

    A text of n tokens has up to 2n states, and a dict takes over 200 bytes. So a state keeps up to two transitions
    in flat columns, and moves them to a dict when it gains a third, which at most n / 2 states do. Token ids are
    kept in lists, because an id may be any int.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._whole = 0  # the state of the whole text
        self._num_states = 1  # state 0 is the empty string, and links to itself
        # Each column has an entry for each state, and blank entries for states to come.
        self._link = array("I")
        self._length = array("I")
        self._end = array("I")
        self._first_target = array("I")
        self._second_target = array("I")
        self._first_token: list[int | None] = []
        self._second_token: list[int | None] = []
        self._targets: list[dict[int, int] | None] = []  # by token; overrides the first and second transitions
        self._grow()

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._append(token)

    @property
    def repeat(self) -> Match:
        """The longest suffix of the text itself that also occurs earlier in it."""
        state = self._link[self._whole]
        return Match(state, self._length[state])

    def advance(self, match: Match, tokens: Iterable[int]) -> Match:
        """The match after the sequence has grown by `tokens`."""
        state, length = match
        for token in tokens:
            while True:
                if (targets := self._targets[state]) is not None:
                    if token in targets:
                        state = targets[token]
                        length += 1
                        break
                elif self._first_token[state] == token:
                    state = self._first_target[state]
                    length += 1
                    break
                elif self._second_token[state] == token:
                    state = self._second_target[state]
                    length += 1
                    break
                if not state:
                    break
                state = self._link[state]
                length = self._length[state] if state else 0
        return Match(state, length)

    def known_start(self, tokens: Sequence[int], window: int) -> int:
        """Return the length of the longest prefix of `tokens` whose every run of `window` tokens occurs in the text."""
        match = Match()
        for count, token in enumerate(tokens):
            match = self.advance(match, (token,))
            if match.length < min(count + 1, window):
                return count
        return len(tokens)

    def end(self, match: Match) -> int:
        """Return the position in the text just after a recent occurrence of `match`."""
        return self._end[match.state]

    def _append(self, token: int) -> None:
        if self._num_states + 2 > len(self._link):  # a token adds a state, and may split another
            self._grow()
        state = self._whole
        whole = self._num_states
        size = len(self.tokens)
        self._end[self._link[state]] = size  # a recent occurrence is a better guide than the first
        self.tokens.append(token)
        self._whole = whole
        self._num_states = whole + 1
        self._length[whole] = self._end[whole] = size + 1
        while (target := self._add_transition(state, token, whole)) == whole:
            if not state:
                return
            state = self._link[state]
        self._link[whole] = self._split(state, token, target)

    def _add_transition(self, state: int, token: int, target: int) -> int:
        """Lead `token` from `state` to `target`, unless `state` has a transition on it. Return where `token` leads."""
        if (targets := self._targets[state]) is not None:
            return targets.setdefault(token, target)
        if (first := self._first_token[state]) is None:
            self._first_token[state] = token
            self._first_target[state] = target
        elif first == token:
            return self._first_target[state]
        elif (second := self._second_token[state]) is None:
            self._second_token[state] = token
            self._second_target[state] = target
        elif second == token:
            return self._second_target[state]
        else:
            self._targets[state] = {first: self._first_target[state], second: self._second_target[state], token: target}
        return target

    def _split(self, state: int, token: int, target: int) -> int:
        """The state whose longest string is that of `state` followed by `token`, split off `target` if need be."""
        length = self._length[state] + 1
        if self._length[target] == length:
            return target
        clone = self._clone(target, length)
        self._link[target] = clone
        shortest = self._length[self._link[clone]]  # from a shorter suffix, `token` does not lead to `target`
        while self._length[state] >= shortest:
            if (targets := self._targets[state]) is not None:
                targets[token] = clone
            elif self._first_token[state] == token:
                self._first_target[state] = clone
            else:
                self._second_target[state] = clone
            if not state:
                break
            state = self._link[state]
        return clone

    def _clone(self, state: int, length: int) -> int:
        """Add a copy of `state` whose longest string has `length` tokens."""
        clone = self._num_states
        self._num_states += 1
        self._link[clone] = self._link[state]
        self._length[clone] = length
        self._end[clone] = self._end[state]
        if (targets := self._targets[state]) is not None:
            self._targets[clone] = targets.copy()
        else:
            self._first_token[clone] = self._first_token[state]
            self._first_target[clone] = self._first_target[state]
            self._second_token[clone] = self._second_token[state]
            self._second_target[clone] = self._second_target[state]
        return clone

    def _grow(self) -> None:
        """Lengthen the columns by a block, which is faster than an append to each column for each state."""
        for numbers in (self._link, self._length, self._end, self._first_target, self._second_target):
            numbers.frombytes(bytes(_STATES_A_BLOCK * numbers.itemsize))
        for objects in (self._first_token, self._second_token, self._targets):
            objects.extend([None] * _STATES_A_BLOCK)


def lookup(index: SuffixIndex, tokens: Sequence[int], count: int) -> tuple[int, list[int]]:
    """Return the length of the longest suffix of `tokens` in `index`, and up to `count` tokens that followed it."""
    match = index.advance(Match(), tokens[-LOOKBACK:])
    end = index.end(match)
    continuation = [*index.tokens[end : end + count], BREAK]
    return match.length, continuation[: continuation.index(BREAK)]
