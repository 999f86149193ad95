"""Remember the texts of a target's latest calls, for `ngram` to look in."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from ._suffixes import BREAK, LOOKBACK, SuffixIndex, lookup


@dataclass(eq=False)
class CallTexts:
    """One call's texts by row. The call lets them grow until it sets `finished`."""

    texts: dict[int, Sequence[int]] = field(default_factory=dict)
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
            running = [call for call in self._calls if not call.finished]  # first, or a last write is missed
            for call in self._calls:
                self._index_new_tokens(call)
            self._calls = [*running, CallTexts()]
            return self._calls[-1]

    def lookup(self, tokens: Sequence[int], count: int) -> list[tuple[int, list[int]]]:
        with self._lock:
            return [lookup(half, tokens, count) for half in self._halves]

    def _index_new_tokens(self, call: CallTexts) -> None:
        """Add what each text has gained, after enough of its indexed tokens for a match to span the join."""
        for row, text in call.texts.copy().items():  # the call's thread may be adding rows and tokens
            start, stop = call.num_indexed.get(row, 0), len(text)
            if stop > start:
                self._add(list(text[max(0, start - LOOKBACK, stop - self._half + 1) : stop]))
                call.num_indexed[row] = stop

    def _add(self, text: list[int]) -> None:
        """A chat repeats its earlier turns, so a start that is known already is left out, but for its end."""
        text = text[max(0, self._halves[0].known_start(text, LOOKBACK) - LOOKBACK) :]
        if len(self._halves[0].tokens) + len(text) >= self._half:
            self._halves = [SuffixIndex(), self._halves[0]]
        try:
            self._halves[0].extend([*text, BREAK])
        except BaseException:  # Ctrl-C can leave the index's columns with different lengths
            self._halves[0] = SuffixIndex()
            raise
