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
_SURE = 4  # a match of so many tokens shows where the answer is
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
        return PredictionState(call, [each for each in rows for _ in range(call.rows // len(rows))])


class PredictionState(DraftState):
    supports_batches = looks_ahead = True

    def __init__(self, call: Call, rows: Sequence[str | list[int]]) -> None:
        texts = {each for each in rows if isinstance(each, str)}
        encoded = {text: _tokenizer(call).encode(text, add_special_tokens=False, verbose=False) for text in texts}
        self._given = [encoded[each] if isinstance(each, str) else each for each in rows]
        self._starts: dict[int, int] = {}  # by row, where the answer begins
        self._followers: dict[int, _Follower] = {}

    def on_prefill(self, features: Features) -> None:
        self._starts[features.row] = len(features.tokens)
        self._followers.pop(features.row, None)

    def propose(self, request: DraftRequest) -> Draft:
        if request.row not in self._followers:
            self._followers[request.row] = _Follower(self._given[request.row] or request.prediction)
        follower, start = self._followers[request.row], self._starts[request.row]
        place, run = follower.find(request.tokens, start, final=len(request.tokens) - request.ahead)
        tokens = follower.tokens[place : place + request.max_tokens]
        return Draft(tokens, [(run + step + 0.25) / (run + step + 0.25 + _DOUBT) for step in range(len(tokens))])


class _Follower:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens, self._after = tokens, defaultdict[int, list[int]](list)  # the places that follow each token
        for place, token in enumerate(tokens, 1):
            self._after[token].append(place)
        self._sure = self._place = self._run = 0  # the last place that was sure; the present one, and its match
        self._length = 0  # of the text, when it was at `_place`

    def find(self, text: Sequence[int], start: int, final: int) -> tuple[int, int]:
        """Return the place that follows `text`, and how many tokens have led up to it. Past `final` is a draft."""
        place, run = self._place, self._run
        for end in range(max(start, self._length) + 1, len(text) + 1):
            if place < len(self.tokens) and self.tokens[place] == text[end - 1]:
                place, run = place + 1, run + 1
            else:
                run = 0
            if run < _SURE:
                place, run = self._search(text[max(start, end - _LOOKBACK) : end])
            if end <= final:
                self._place, self._run, self._length = place, run, end
                self._sure = place if run >= _SURE else self._sure
        return place, run

    def _search(self, recent: Sequence[int]) -> tuple[int, int]:
        """A longer match wins, but an edit seldom skips far, and more seldom goes back."""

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
    rows = [each.tolist() if hasattr(each, "tolist") else each for each in value] if is_list else [value]
    for each in rows:
        is_ids = isinstance(each, list | tuple) and all(isinstance(token, Integral) for token in each)
        if not (is_ids or isinstance(each, str | None)):
            raise ConfigError("The option 'prediction' must be text, token ids or a tensor, or a list of those by row.")
        if each and len(each) > MAX_TOKENS:
            raise ConfigError(f"The option 'prediction' takes up to {MAX_TOKENS:,} tokens or characters for a row.")
    return [each if isinstance(each, str) else list(each or ()) for each in rows]


def _tokenizer(call: Call) -> Any:
    name = call.target.name_or_path
    if (found := call.tokenizer or call.cached("tokenizer", lambda: load_tokenizer(name, call.target), name)) is None:
        raise ConfigError("A prediction that is text needs the target's tokenizer. Pass tokenizer= to generate.")
    return found
