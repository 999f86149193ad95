"""Draft from a text that the answer will probably resemble, such as the file that it is to edit."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from spec_plugins import Call, ConfigError, Draft, Drafter, DraftRequest, DraftState, Features

from ._documents import MAX_TOKENS
from ._shared import load_tokenizer

_LOOKBACK = 32  # tokens of the answer that are compared with a place in the prediction
_NEIGHBOURS = 32  # occurrences of the last token that are tried, on each side of the last sure place
_SURE = 4  # a match of this many tokens makes a place in the prediction sure
_DOUBT = 0.5  # after a run of n tokens, the next differs with a probability of about this over n


@dataclass(frozen=True)
class PredictionDrafter(Drafter):
    """Follows a text that the answer will resemble, and finds its place again after an edit."""

    prediction: Any = None  # text, ids or a tensor, or a list with one for each row; by default each request's own

    def __post_init__(self) -> None:
        _by_row(self.prediction)

    def start(self, call: Call) -> DraftState:
        rows = _by_row(self.prediction)
        if call.rows % len(rows):
            raise ConfigError(f"The option 'prediction' has {len(rows)} rows, and the call has {call.rows}.")
        return PredictionState(call, [prediction for prediction in rows for _ in range(call.rows // len(rows))])


class PredictionState(DraftState):
    supports_batches = True
    looks_ahead = True

    def __init__(self, call: Call, rows: Sequence[str | list[int]]) -> None:
        texts = {prediction for prediction in rows if isinstance(prediction, str)}
        encoded = {text: _tokenizer(call).encode(text, add_special_tokens=False, verbose=False) for text in texts}
        self._given = [encoded[prediction] if isinstance(prediction, str) else prediction for prediction in rows]
        self._starts: dict[int, int] = {}  # by row, where the answer begins
        self._followers: dict[int, _Follower] = {}

    def on_prefill(self, features: Features) -> None:
        self._starts[features.row] = len(features.tokens)
        self._followers.pop(features.row, None)

    def propose(self, request: DraftRequest) -> Draft:
        if request.row not in self._followers:
            self._followers[request.row] = _Follower(self._given[request.row] or request.prediction)
        follower = self._followers[request.row]
        start = self._starts[request.row]
        place, run = follower.find(request.tokens, start, final=len(request.tokens) - request.ahead)
        tokens = follower.tokens[place : place + request.max_tokens]
        return Draft(tokens, [(run + step + 0.25) / (run + step + 0.25 + _DOUBT) for step in range(len(tokens))])


class _Follower:
    """Tracks the place in one row's prediction that the answer has reached."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self._after: dict[int, list[int]] = defaultdict(list)  # by token, the places that follow it
        for place, token in enumerate(tokens, 1):
            self._after[token].append(place)
        self._place = 0  # the present place
        self._run = 0  # how many tokens before `_place` match the answer
        self._sure = 0  # the last place with a run of at least `_SURE`
        self._length = 0  # of the text, when it was at `_place`

    def find(self, text: Sequence[int], start: int, final: int) -> tuple[int, int]:
        """Return the place in the prediction that follows `text`, and how many tokens before that place match.

        The answer begins at `start`. The tokens from `final` on are a draft, so they do not move the saved place.
        """
        place = self._place
        run = self._run
        for end in range(max(start, self._length) + 1, len(text) + 1):
            if place < len(self.tokens) and self.tokens[place] == text[end - 1]:
                place += 1
                run += 1
            else:
                run = 0
            if run < _SURE:
                place, run = self._search(text[max(start, end - _LOOKBACK) : end])
            if end <= final:
                self._place = place
                self._run = run
                self._length = end
                if run >= _SURE:
                    self._sure = place
        return place, run

    def _search(self, recent: Sequence[int]) -> tuple[int, int]:
        """Return the best place for the `recent` tokens, and the length of its match.

        A longer match wins, less a penalty for distance: an edit seldom skips far, and goes back even more seldom.
        """

        def matched(place: int) -> int:
            most = min(len(recent), place)
            return next((count for count in range(most) if self.tokens[place - 1 - count] != recent[-1 - count]), most)

        def score(place: int) -> float:
            return matched(place) - math.log2(1 + abs(place - self._sure)) / (4 if place >= self._sure else 2)

        places = self._after.get(recent[-1], [])
        middle = bisect(places, self._sure)
        best = max([self._sure, *places[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]], key=score)
        return best, matched(best)


def _by_row(prediction: Any) -> list[str | list[int]]:
    """Return the text or the ids for each row, or one for all."""
    value = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    is_list = isinstance(value, list | tuple) and len(value) and not isinstance(value[0], Integral)
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in value] if is_list else [value]
    for row in rows:
        is_ids = isinstance(row, list | tuple) and all(isinstance(token, Integral) for token in row)
        if not (is_ids or isinstance(row, str | None)):
            raise ConfigError("The option 'prediction' must be text, token ids or a tensor, or a list of those by row.")
        if row and len(row) > MAX_TOKENS:
            raise ConfigError(f"The option 'prediction' takes up to {MAX_TOKENS:,} tokens or characters for a row.")
    return [row if isinstance(row, str) else list(row or ()) for row in rows]


def _tokenizer(call: Call) -> Any:
    name = call.target.name_or_path
    tokenizer = call.tokenizer or call.cached("tokenizer", lambda: load_tokenizer(name, call.target), name)
    if tokenizer is None:
        raise ConfigError("A prediction that is text needs the target's tokenizer. Pass tokenizer= to generate.")
    return tokenizer
