"""The replies to a chat completion and to a completion."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from spec_plugins.serve.choice import Delta
from spec_plugins.serve.completions.request import CompletionBody
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import Json
from spec_plugins.serve.parsing.turn import CallPart, Parts
from spec_plugins.serve.reply import DONE, Events, Reply, event, new_id
from spec_plugins.serve.usage import Usage


class _Choices(Reply[CompletionBody]):
    id_prefix: str
    objects: tuple[str, str]  # the names of a whole reply and of a chunk

    @abstractmethod
    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        """Return a choice's text and logprobs."""

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        index_of = attrgetter("index")
        joined = [_joined(list(own)) for _, own in groupby(sorted(deltas, key=index_of), index_of)]
        choices = [self._choice(delta, is_chunk=False) for delta in joined]
        return self._head | {"object": self.objects[0], "choices": choices, "usage": _usage(usage)}

    def add(self, delta: Delta) -> Events:
        chunk = self._head | {"object": self.objects[1], "choices": [self._choice(delta, is_chunk=True)]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = _counts(self._job.prompts[delta.index // self._body.n].length, delta.num_tokens)
        return [event(chunk)]

    def keep_alive(self) -> Events:
        return [": keep-alive\n\n"]

    def finish(self, usage: Usage) -> Events:
        if self._body.stream_options.include_usage:
            yield event(self._head | {"object": self.objects[1], "choices": [], "usage": _usage(usage)})
        yield DONE

    def fail(self, error: ApiError) -> Events:
        return [event(error.body()), DONE]

    @cached_property
    def _head(self) -> Json:
        return {"id": new_id(self.id_prefix), "created": int(time.time()), "model": self._model}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        return {"index": delta.index, "finish_reason": delta.finish_reason, **self._fields(delta, is_chunk)}


class ChatReply(_Choices):
    id_prefix = "chatcmpl-"
    objects = ("chat.completion", "chat.completion.chunk")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        parts = delta.parts
        # A stream cannot take back the start of a call that turned out to be malformed.
        calls = [part for part in parts.calls if is_chunk or part.index not in parts.malformed]
        message: Json = {"role": "assistant"} if delta.num_tokens == 1 or not is_chunk else {}
        message["content"] = None if calls and not parts.content else parts.content
        if not is_chunk:
            message |= {"refusal": None, "annotations": []}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls:
            message["tool_calls"] = [_call(part, is_chunk) for part in calls]
        entries = [self._logprob_entry(placed.logprob) for placed in delta.logprobs]
        logprobs = {"content": entries, "refusal": None} if entries else None
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}


class CompletionReply(_Choices):
    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        """An echoed prompt's first token follows none, and so has no logprob."""
        columns: dict[str, list[object]] = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for (token, logprob, top), text_offset, is_scored in delta.logprobs:
            by_text = {self._token_text(other): value for other, value in reversed(top)}
            columns["tokens"].append(self._token_text(token))
            columns["text_offset"].append(text_offset)
            columns["token_logprobs"].append(logprob if is_scored else None)
            columns["top_logprobs"].append(by_text if is_scored else None)
        return {"text": delta.parts.content, "logprobs": columns if delta.logprobs else None}


def _counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _usage(usage: Usage) -> Json:
    return _counts(usage.prompt, usage.output) | {
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": usage.prediction_accepted,
            "rejected_prediction_tokens": usage.prediction_drafted - usage.prediction_accepted,
        },
        **usage.speculation(),
    }


def _call(part: CallPart, is_chunk: bool) -> Json:
    call: Json = {"index": part.index} if is_chunk else {}
    if part.name is None:
        return call | {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return call | {"id": new_id("call_"), "type": "function", "function": function}


def _joined(deltas: Sequence[Delta]) -> Delta:
    whole = Delta(deltas[0].index, Parts(), deltas[-1].num_tokens, finish_reason=deltas[-1].finish_reason)
    for delta in deltas:
        whole.parts.extend(delta.parts)
        whole.logprobs += delta.logprobs
    return whole
