"""Remember the texts of a target's latest calls, for `ngram` to look in.

All scopes share one index and its size limit. Each scope has its own range of token ids in the index, so no text
matches another scope's.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ._suffixes import BREAK, LOOKBACK, SuffixIndex, lookup


@dataclass(eq=False)
class CallTexts:
    """One call's texts by row, each with its scope. The texts may grow until the call sets `finished`."""

    texts: dict[int, tuple[Sequence[int], Hashable]] = field(default_factory=dict)
    num_indexed: dict[int, int] = field(default_factory=dict)
    finished: bool = False


class Memory:
    """Holds up to `size` tokens in two halves, and drops the older half when the newer is full."""

    def __init__(self, size: int) -> None:
        self._half = max(1, size // 2)
        self._halves = [SuffixIndex()]
        self._calls: list[CallTexts] = []
        self._lock = threading.Lock()

    def open(self) -> CallTexts:
        """Index what other calls have written so far, and return this call's record."""
        with self._lock:
            # Read `finished` before indexing, or the last tokens of a call that finishes meanwhile are missed.
            running = [call for call in self._calls if not call.finished]
            for call in self._calls:
                self._index_new_tokens(call)
            self._calls = [*running, CallTexts()]
            return self._calls[-1]

    def lookup(self, tokens: Sequence[int], count: int, scope: Hashable = None) -> list[tuple[int, list[int]]]:
        first_id = _first_id(scope)
        suffix = [first_id + token for token in tokens[-LOOKBACK:]]
        with self._lock:
            matches = [lookup(half, suffix, count) for half in self._halves]
        return [(length, [token - first_id for token in continuation]) for length, continuation in matches if length]

    def _index_new_tokens(self, call: CallTexts) -> None:
        """Index each text's new tokens, with enough of the tokens before them for a match to span old and new."""
        for row, (text, scope) in call.texts.copy().items():  # the call's thread may be adding rows and tokens
            start = call.num_indexed.get(row, 0)
            stop = len(text)
            if stop > start:
                first_id = _first_id(scope)
                tokens = text[max(0, start - LOOKBACK, stop - self._half + 1) : stop]
                self._add([first_id + token for token in tokens] if first_id else list(tokens))
                call.num_indexed[row] = stop

    def _add(self, text: list[int]) -> None:
        """Index `text`. A chat repeats its earlier turns, so of a known prefix only the last `LOOKBACK` tokens stay."""
        text = text[max(0, self._halves[0].known_start(text, LOOKBACK) - LOOKBACK) :]
        if len(self._halves[0].tokens) + len(text) >= self._half:
            self._halves = [SuffixIndex(), self._halves[0]]
        try:
            self._halves[0].extend([*text, BREAK])
        except BaseException:  # Ctrl-C can leave the index's columns with different lengths
            self._halves[0] = SuffixIndex()
            raise


def _first_id(scope: Hashable) -> int:
    return 0 if scope is None else (hash(scope) % 2**64 + 1) << 32
