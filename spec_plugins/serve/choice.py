"""One choice of a reply: turns its request's tokens into text on the engine's thread, up to a stop string."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spec_plugins.request import Request
from spec_plugins.serve.parsing.parser import OutputParser
from spec_plugins.serve.parsing.turn import Parts
from spec_plugins.serve.stops import StopFilter
from spec_plugins.serve.usage import Usage
from spec_plugins.stats import Tally
from spec_plugins.target.logprobs import Logprob, logprobs_of
from spec_plugins.utils.detokenizer import Detokenizer


class PlacedLogprob(NamedTuple):
    logprob: Logprob
    text_offset: int  # the characters of the choice's text before the token
    is_scored: bool = True


class Echo(NamedTuple):
    """A prompt that comes back before its output."""

    text: str
    offsets: Sequence[int]  # of its tokens in the text


@dataclass
class Delta:
    """What one token adds to a choice."""

    index: int
    parts: Parts
    num_tokens: int  # of the choice so far
    logprobs: list[PlacedLogprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop: str | None = None  # the stop string that has ended the choice


@dataclass(eq=False)
class Choice:
    index: int
    request: Request
    parser: OutputParser
    detokenizer: Detokenizer  # one that keeps special tokens
    hidden_tokens: Collection[int] = ()  # special tokens that only a stop string can see
    stops: Sequence[str] = ()
    min_tokens: int = 0  # in which no stop string counts
    num_logprobs: int | None = None  # of the alternatives to each token; None for no logprobs
    echo: Echo | None = None
    has_output: bool = True  # if not, the prompt is only read, and the request's one token is dropped
    owns_prompt: bool = True  # of a prompt's choices, only the first counts it
    send: Callable[[Any], None] = field(init=False)  # takes each `Delta`, and at the end its `Usage` or an error

    def __post_init__(self) -> None:
        self._filters = StopFilter(()), StopFilter(())
        self._text_length = len(self.echo.text) if self.echo else 0
        self._num_reasoning = 0  # tokens
        self.arrived_at = time.monotonic()
        self.first_token_at = 0.0
        self.request.on_token = self._on_token

    def usage(self) -> Usage:
        request = self.request
        predicted = request.usage.by_drafter.get("prediction", Tally())
        return Usage(
            prompt=request.prompt.length if self.owns_prompt else 0,
            cached=request.usage.num_cached if self.owns_prompt else 0,
            output=len(request.output_ids) if self.has_output else 0,
            reasoning=self._num_reasoning,
            passes=request.usage.num_passes,
            drafted=request.usage.num_drafted,
            accepted=request.origins.count("accepted"),
            prediction_drafted=predicted.drafted,
            prediction_accepted=predicted.accepted,
        )

    def _on_token(self) -> None:
        delta = self._new_delta() if self.has_output else Delta(self.index, Parts(), 0, finish_reason="length")
        if self.echo and not self.first_token_at:
            self._put_first(self.echo, delta)
        self.first_token_at = self.first_token_at or time.monotonic()
        self.send(delta)

    def _put_first(self, echo: Echo, delta: Delta) -> None:
        request = self.request
        delta.parts.content = echo.text + delta.parts.content
        if self.num_logprobs is not None:
            first = PlacedLogprob(Logprob(request.prompt_ids[0], 0.0, []), 0, is_scored=False)
            delta.logprobs[:0] = [first, *map(PlacedLogprob, request.prompt_logprobs, echo.offsets[1:])]

    def _new_delta(self) -> Delta:
        request = self.request
        token = request.output_ids[-1]
        num_tokens = len(request.output_ids)
        if num_tokens == self.min_tokens + 1:
            # The second filter finds a stop string that the removal of a hidden token has put together.
            self._filters = StopFilter(self.stops), StopFilter(self.stops)
        logprobs = self._logprobs(token)
        was_reasoning = self.parser.is_reasoning
        parts = self.parser.feed(self._new_text(token))
        self._num_reasoning += was_reasoning or self.parser.is_reasoning
        stop = self._filters[1].found or self._filters[0].found
        if stop or self.parser.is_done:
            request.finish_reason = "stop"
        reason: str | None = request.finish_reason
        if reason:
            parts.extend(self.parser.end(was_cut=not self.parser.is_closing_tag(stop) if stop else reason == "length"))
        if reason == "stop" and self.parser.has_calls_to_run:
            reason = "tool_calls"
        return Delta(self.index, parts, num_tokens, logprobs, reason, stop)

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

    def _logprobs(self, token: int) -> list[PlacedLogprob]:
        """With `echo`, a stop token has one too: a harness that scores a prompt drops the last entry unseen."""
        if self.num_logprobs is None or (token in self.request.params.stop_tokens and not self.echo):
            return []
        (logprob,) = logprobs_of([token], self.request.outputs.pop().logits[None], self.num_logprobs)
        return [PlacedLogprob(logprob, self._text_length)]
