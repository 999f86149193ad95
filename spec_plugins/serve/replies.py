"""Write choices' deltas as OpenAI's replies: whole, or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.parsing.turn import CallPart, Parts
from spec_plugins.serve.protocol import Json
from spec_plugins.stats import Tally
from spec_plugins.utils.detokenizer import token_bytes


class Reply(ABC):
    id_prefix: str
    objects: tuple[str, str]  # the names of a whole reply and of a chunk

    def __init__(self, model: str, tokenizer: Any, choices: Sequence[Choice], n: int) -> None:
        self._choices = choices
        self._n = n
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._bytes_of = cache(partial(token_bytes, tokenizer))
        self._begun: set[int] = set()  # the choices that have had a chunk

    @abstractmethod
    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        """Return a choice's text and logprobs."""

    def chunk(self, delta: Delta) -> Json:
        return self._head | {"object": self.objects[1], "choices": [self._choice(delta, is_chunk=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.objects[1], "choices": [], "usage": self._usage()}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        joined = [_joined([delta for delta in deltas if delta.index == choice.index]) for choice in self._choices]
        choices = [self._choice(delta, is_chunk=False) for delta in joined]
        return self._head | {"object": self.objects[0], "choices": choices, "usage": self._usage()}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        return {"index": delta.index, "finish_reason": delta.finish_reason, **self._fields(delta, is_chunk)}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._choices[:: self._n]
        requests = [choice.request for choice in self._choices]
        prompt = sum(choice.prompt_length for choice in firsts)
        new = sum(len(request.output_ids) for request in requests)
        predicted = [request.usage.by_drafter.get("prediction", Tally()) for request in requests]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(choice.request.usage.num_cached for choice in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(tally.accepted for tally in predicted),
                "rejected_prediction_tokens": sum(tally.drafted - tally.accepted for tally in predicted),
            },
        }

    def _text(self, token: int) -> str:
        """A token that holds a part of a character is named by its bytes, as OpenAI does."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        parts = delta.parts
        # A stream cannot take back the start of a call that turned out to be malformed.
        calls = [part for part in parts.calls if is_chunk or part.index not in parts.malformed]
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message["content"] = None if calls and not parts.content else parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls:
            message["tool_calls"] = [_call(part, is_chunk) for part in calls]
        entries = [
            self._entry(chosen.token, chosen.logprob) | {"top_logprobs": [self._entry(*pair) for pair in chosen.top]}
            for chosen in delta.logprobs
        ]
        return {"delta" if is_chunk else "message": message, "logprobs": {"content": entries} if entries else None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        entries = delta.logprobs
        logprobs = {
            "tokens": [self._text(entry.token) for entry in entries],
            "text_offset": [entry.text_offset for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._text(token): value for token, value in entry.top[::-1]} for entry in entries],
        }
        return {"text": delta.parts.content, "logprobs": logprobs if entries else None}


def _call(part: CallPart, is_chunk: bool) -> Json:
    call: Json = {"index": part.index} if is_chunk else {}
    if part.name is None:
        return call | {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return call | {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


def _joined(deltas: Sequence[Delta]) -> Delta:
    whole = Delta(deltas[0].index, Parts(), finish_reason=deltas[-1].finish_reason)
    for delta in deltas:
        whole.parts.extend(delta.parts)
        whole.logprobs += delta.logprobs
    return whole
