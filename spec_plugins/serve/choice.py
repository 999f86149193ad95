"""One choice of a reply: turns its request's tokens into text on the engine's thread, up to a stop string."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spec_plugins.request import Request
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.turn import Parts
from spec_plugins.serve.stops import StopFilter
from spec_plugins.utils.detokenizer import Detokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    text_offset: int  # the characters of the output before the token


@dataclass
class Delta:
    """What one token adds to a choice."""

    index: int
    parts: Parts
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(eq=False)
class Choice:
    index: int
    request: Request
    stops: Sequence[str]
    parser: OutputParser
    num_logprobs: int | None  # of the alternatives to each token; None for no logprobs
    detokenizer: Detokenizer  # one that keeps special tokens
    hidden_tokens: Collection[int]  # special tokens that only a stop string can see
    send: Callable[[Any], None] = field(init=False)  # takes each `Delta`, and at the end None or an error

    def __post_init__(self) -> None:
        # The second filter finds a stop string that the removal of a hidden token has put together.
        self._filters = StopFilter(self.stops), StopFilter(self.stops)
        self._text_length = 0
        self.arrived_at = time.monotonic()
        self.first_token_at = 0.0
        self.prompt_length = self.request.prompt.length
        self.request.on_token = self._on_token

    def _on_token(self) -> None:
        request = self.request
        token = request.output_ids[-1]
        self.first_token_at = self.first_token_at or time.monotonic()
        logprobs = self._logprobs(token)
        parts = self.parser.feed(self._new_text(token))
        stop = self._filters[1].found or self._filters[0].found
        if stop or self.parser.is_done:
            request.finish_reason = "stop"
        reason: str | None = request.finish_reason
        if reason:
            parts.extend(self.parser.end(was_cut=not self.parser.is_closing_tag(stop) if stop else reason == "length"))
        if reason == "stop" and self.parser.has_calls_to_run:
            reason = "tool_calls"
        self.send(Delta(self.index, parts, logprobs, reason))

    def _new_text(self, token: int) -> str:
        """Return what the parser may see, now that the output has gained `token`."""
        with_hidden, without_hidden = self._filters
        is_last = self.request.finish_reason is not None
        text = "" if token in self.request.params.stop_tokens else self.detokenizer(token)
        text += self.detokenizer.rest() if is_last else ""
        name = self.detokenizer.name_of(token) if token in self.hidden_tokens else ""
        shown = text.removesuffix(name)
        self._text_length += len(shown)
        sure = with_hidden.feed(shown, is_last=False)
        if not with_hidden.found:
            sure += with_hidden.feed(text[len(shown) :], is_last, is_hidden=True)
        return without_hidden.feed(sure, is_last or bool(with_hidden.found))

    def _logprobs(self, token: int) -> list[Logprob]:
        """They are the model's own, before any temperature, penalty or constraint."""
        if self.num_logprobs is None or token in self.request.params.stop_tokens:
            return []
        logits = self.request.outputs.pop().logits
        logprobs = logits.log_softmax(-1).nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
        values, ids = logprobs.topk(min(self.num_logprobs, len(logprobs)))
        top = list(zip(ids.tolist(), values.tolist(), strict=True))
        return [Logprob(token, float(logprobs[token]), top, self._text_length)]
