"""Cut a streamed text before its first stop string."""

from collections.abc import Sequence
from itertools import compress


class StopFilter:
    """Holds back what may be the start of a stop string. A hidden piece can be part of one, and is never passed on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None  # the stop string that has ended the text
        self._stops = stops
        self._held = ""
        self._is_shown: list[bool] = []  # for each held character

    def feed(self, piece: str, is_last: bool, is_hidden: bool = False) -> str:
        """Return the text that is now sure to come before any stop string."""
        text = self._held + piece
        is_shown = self._is_shown + [not is_hidden] * len(piece)
        matches = [(text.index(stop), stop) for stop in self._stops if stop in text]
        if matches:
            num_sure, self.found = min(matches)
        elif is_last:
            num_sure = len(text)
        else:
            starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
            num_sure = next(starts, len(text))
        self._held = text[num_sure:]
        self._is_shown = is_shown[num_sure:]
        return "".join(compress(text[:num_sure], is_shown))
