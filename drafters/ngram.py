"""Draft by copying what followed the longest earlier occurrence of the sequence's end."""

from dataclasses import dataclass

from spec_plugins import Call, ConfigError, Draft, Drafter, DraftRequest, DraftState

_EVEN_ODDS_MATCH = 3  # the first guess: a match of this length continues half the time. The planner corrects it.


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Longest-suffix lookup in the prompt and the output. It needs no model."""

    min_match: int = 1

    def __post_init__(self) -> None:
        if self.min_match < 1:
            raise ConfigError(f"The option 'min_match' must be 1 or more, not {self.min_match}.")

    def start(self, call: Call) -> DraftState:
        return NgramState(self.min_match)


class NgramState(DraftState):
    def __init__(self, min_match: int) -> None:
        self._min_match = min_match
        self._index = SuffixIndex()
        self._text: list[int] = []  # an encoder's input, then the tokens

    def propose(self, request: DraftRequest) -> Draft:
        tokens = self._text
        if not tokens:
            tokens += request.source
        tokens += request.tokens[len(tokens) - len(request.source) :]
        for token in tokens[self._index.size :]:
            self._index.append(token)
        length, end = self._index.match
        if length < self._min_match:
            return Draft([])
        period = len(tokens) - end  # a copy that reaches the present goes on with what it has just copied
        steps = range(request.max_tokens)
        return Draft(
            [tokens[end + step % period] for step in steps],
            confidence=[(length + step) / (length + step + _EVEN_ODDS_MATCH) for step in steps],
        )


class SuffixIndex:
    """A suffix automaton: appending takes amortised constant time, however long the text.

    A state is a set of substrings that end at the same places. Its link leads to the state of the longest
    suffix that ends at more places, so the link of the whole text is its longest repeated suffix.
    """

    def __init__(self) -> None:
        self.size = 0
        self.match = (0, 0)  # the length of the longest suffix that occurred before, and where it ended then
        self._next: list[dict[int, int]] = [{}]
        self._link, self._length, self._end = [-1], [0], [0]
        self._whole = 0

    def append(self, token: int) -> None:
        self.size += 1
        state, self._whole = self._whole, self._add_state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = self._whole
            state = self._link[state]
        suffix = 0 if state < 0 else self._split(state, token)
        self._link[self._whole] = suffix
        self.match = (self._length[suffix], self._end[suffix])
        self._end[suffix] = self.size  # a recent occurrence is a better guide than the first

    def _split(self, state: int, token: int) -> int:
        """The state whose longest string is that of `state` followed by `token`, split off if need be."""
        target, length = self._next[state][token], self._length[state] + 1
        if self._length[target] == length:
            return target
        clone = self._add_state(dict(self._next[target]), self._link[target], length, self._end[target])
        self._link[target] = clone
        while state >= 0 and self._next[state].get(token) == target:
            self._next[state][token] = clone
            state = self._link[state]
        return clone

    def _add_state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        self._next.append(transitions)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._next) - 1
