"""Write choices' deltas as OpenAI's replies: whole, or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.tool_calls import Parts
from spec_plugins.stats import Tally

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    objects: tuple[str, str]  # the names of a whole reply and of a chunk

    def __init__(self, model: str, tokenizer: Any, choices: Sequence[Choice], n: int) -> None:
        self._tokenizer, self._choices, self._n = tokenizer, choices, n
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent: Counter[Any] = Counter()  # what a stream's earlier chunks have had

    @abstractmethod
    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        """Return a choice's text and logprobs."""

    def chunk(self, delta: Delta) -> Json:
        return self._head | {"object": self.objects[1], "choices": [self._choice(delta, is_chunk=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.objects[1], "choices": [], "usage": self._usage()}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        joined = [_joined([each for each in deltas if each.index == choice.index]) for choice in self._choices]
        choices = [self._choice(each, is_chunk=False) for each in joined]
        return self._head | {"object": self.objects[0], "choices": choices, "usage": self._usage()}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        return {"index": delta.index, "finish_reason": delta.finish_reason, **self._fields(delta, is_chunk)}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts, requests = self._choices[:: self._n], [choice.request for choice in self._choices]
        prompt, new = sum(each.prompt_length for each in firsts), sum(len(each.output_ids) for each in requests)
        predicted = [request.by_drafter.get("prediction", Tally()) for request in requests]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(each.request.num_cached for each in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(each.accepted for each in predicted),
                "rejected_prediction_tokens": sum(each.drafted - each.accepted for each in predicted),
            },
        }

    def _text(self, token: int) -> str:
        """Decoders drop the space before a text's first word, so the token is decoded after a copy of itself."""
        once, twice = (self._tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
        return twice[len(once) :] or once


class ChatReply(Reply):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        parts, calls, sent = delta.parts, delta.parts.tool_calls, self._sent
        message: Json = {} if sent[delta.index] else {"role": "assistant"}
        message["content"] = None if calls and not parts.content.strip() else parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls:
            numbered = [call | {"index": index} for index, call in enumerate(calls, sent["calls", delta.index])]
            message["tool_calls"] = numbered if is_chunk else calls
        sent.update({delta.index: 1, ("calls", delta.index): len(calls)})
        entries = [
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
            for each in delta.logprobs
        ]
        return {"delta" if is_chunk else "message": message, "logprobs": {"content": entries} if entries else None}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._text(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


class CompletionReply(Reply):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _fields(self, delta: Delta, is_chunk: bool) -> Json:
        tokens, offsets = [self._text(each.token) for each in delta.logprobs], []
        for token in tokens:
            offsets.append(self._sent[delta.index])
            self._sent[delta.index] += len(token)
        logprobs = {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [each.logprob for each in delta.logprobs],
            "top_logprobs": [{self._text(token): value for token, value in each.top[::-1]} for each in delta.logprobs],
        }
        return {"text": delta.parts.content, "logprobs": logprobs if tokens else None}


def _joined(deltas: Sequence[Delta]) -> Delta:
    parts = [each.parts for each in deltas]
    content, reasoning = "".join(each.content for each in parts), "".join(each.reasoning for each in parts)
    whole = Parts(content, reasoning, [call for each in parts for call in each.tool_calls])
    return Delta(
        deltas[0].index, whole, [entry for each in deltas for entry in each.logprobs], deltas[-1].finish_reason
    )
