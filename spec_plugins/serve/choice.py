"""One choice of a reply: turns its request's tokens into text on the engine's thread, up to a stop string."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spec_plugins.request import Request
from spec_plugins.serve.tool_calls import Parts, PlainText
from spec_plugins.utils.detokenizer import Detokenizer

_CONTEXT = 4  # tokens
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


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
    parser: PlainText
    num_logprobs: int | None  # of the alternatives to each token; None for no logprobs
    single_call: bool  # whether it ends after its first tool call
    tokenizer: Any
    send: Callable[[Any], None] = field(init=False)  # takes each `Delta`, and at the end None or an error

    def __post_init__(self) -> None:
        self._detokenizer = Detokenizer(self.tokenizer, skip_special_tokens=not self.parser.keeps_special_tokens)
        self._held, self._has_called = "", False  # the text that may be the start of a stop string
        self.arrived_at, self.first_token_at = time.monotonic(), 0.0
        self.prompt_length, self.request.on_token = self.request.inputs.ids.shape[1], self._on_token

    def continue_text(self, prompt_ids: Sequence[int]) -> None:
        """Have the answer go on from the prompt. Some tokenizers drop the space before the first word of a text."""
        for token in prompt_ids[-_CONTEXT:]:
            self._detokenizer(token)

    def _on_token(self) -> None:
        request, token = self.request, self.request.output_ids[-1]
        self.first_token_at = self.first_token_at or time.monotonic()
        text = "" if token in request.params.stop_tokens else self._detokenizer(token)
        text = self._before_stops(text + (self._detokenizer.rest() if request.finish_reason else ""))
        parts = self.parser.feed(text, is_last=bool(request.finish_reason))
        if parts.tool_calls and self.single_call:
            request.finish_reason = "stop"
            del parts.tool_calls[1:]
        self._has_called |= bool(parts.tool_calls)
        reason = "tool_calls" if self._has_called and request.finish_reason == "stop" else request.finish_reason
        self.send(Delta(self.index, parts, self._logprobs(token), reason))

    def _before_stops(self, new: str) -> str:
        """Return the text that is now sure to come before any stop string."""
        text = self._held + new
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.request.finish_reason = "stop"
            return text[: min(found)]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self.stops))
        sure = len(text) if self.request.finish_reason else next(starts, len(text))
        self._held = text[sure:]
        return text[:sure]

    def _logprobs(self, token: int) -> list[Logprob]:
        """They are the model's own, before any temperature, penalty or constraint."""
        if self.num_logprobs is None or token in self.request.params.stop_tokens:
            return []
        logprobs = (
            self.request.outputs.pop().logits.log_softmax(-1).nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
        )
        values, ids = logprobs.topk(min(self.num_logprobs, len(logprobs)))
        return [Logprob(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))]
