"""Read a text that is still arriving.

A parser on top of this is a generator that reads like an ordinary recursive-descent one, and yields whenever the text
so far leaves its next step open. So its result does not depend on how the text was split into tokens.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]
Match = regex.Match[str]

SPACE = r"\s{0,16}"  # bounded, so that a search through a long run of whitespace takes linear time
END = r"(?P<end>\Z)"  # matches only once the whole text has arrived
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class MalformedError(Exception):
    """The text does not go on as a tool call must."""


class Reader:
    """No pattern may end in an optional or repeated part, since a match counts as soon as it is complete."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.opened_at = 0  # the position of the markup that opened the latest call
        self.has_ended = False
        self.was_cut = False  # by a length limit or a stop string, and not ended by the model

    def match(self, pattern: str) -> Reading[Match | None]:
        """Read `pattern` if it comes next."""
        while True:
            match = _compiled(pattern).match(self.text, self.position, partial=not self.has_ended)
            if match is None:
                return None
            if self._is_final(match):
                self.position = match.end()
                return match
            yield

    def expect(self, pattern: str) -> Reading[Match]:
        match = yield from self.match(pattern)
        if match is None:
            raise MalformedError
        return match

    def until(self, pattern: str, sink: Sink) -> Reading[Match | None]:
        """Pass on the text before `pattern` as it comes, and read the pattern. Return None if the text ends first."""
        while True:
            match = _compiled(pattern).search(self.text, self.position, partial=not self.has_ended)
            stop = match.start() if match else len(self.text)
            if stop > self.position:
                sink(self.text[self.position : stop])
                self.position = stop
            if match and self._is_final(match):
                self.position = match.end()
                return match
            if self.has_ended:
                return None
            yield

    def expect_later(self, pattern: str, sink: Sink) -> Reading[Match]:
        match = yield from self.until(pattern, sink)
        if match is None:
            raise MalformedError
        return match

    def skip_whitespace(self) -> Reading[None]:
        match = yield from self.until(r"\S", lambda whitespace: None)
        if match:
            self.position = match.start()

    def _is_final(self, match: Match) -> bool:
        return self.has_ended or not (match.partial or match.groupdict().get("end") is not None)


def units(markup: str) -> list[str]:
    """Split `markup` into whole tags, words and single characters."""
    return regex.findall(rf"(?s){TAG}|\w+|.", markup)


@lru_cache(maxsize=256)
def pattern_of(markup: str) -> str:
    """Return a pattern for `markup` with any whitespace before and between its units."""
    return "".join(SPACE + regex.escape(unit) for unit in units(markup) if not unit.isspace())


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)
