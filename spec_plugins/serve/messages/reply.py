"""The reply to a message: a list of blocks, which a stream starts, grows and stops one at a time."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from spec_plugins.serve.choice import Delta
from spec_plugins.serve.errors import CONTEXT_EXCEEDED, ApiError
from spec_plugins.serve.fields import Json
from spec_plugins.serve.messages.request import MessageRequest, signature_of
from spec_plugins.serve.parsing.turn import CallPart, Parts
from spec_plugins.serve.preparation import Job
from spec_plugins.serve.reply import Events, Reply, event, new_id
from spec_plugins.serve.usage import Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPTIONAL_USAGE = (
    *("cache_creation", "cache_creation_input_tokens", "cache_read_input_tokens"),
    *("inference_geo", "server_tool_use", "service_tier"),
)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: ApiError) -> Json:
    """Clients compact their history when an error starts as Anthropic's own does for a long prompt."""
    message = f"prompt is too long: {error}" if error.code == CONTEXT_EXCEEDED else str(error)
    details = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": details}


class MessageReply(Reply[MessageRequest]):
    """A call is sent once it is whole. The SDKs close the JSON of a cut one, which would then pass for a valid call."""

    def __init__(self, body: MessageRequest, job: Job, model: str, tokenizer: Any) -> None:
        super().__init__(body, job, model, tokenizer)
        self._blocks: list[Json] = []
        self._is_open = False  # whether the last block may still grow
        self._calls = Parts()
        self._omitted = ""  # the open block's thinking, if the client does not want to see it
        self._stop: Json = {"stop_reason": None, "stop_sequence": None, "stop_details": None, "container": None}
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        for delta in deltas:
            list(self._read(delta))
        return self._message(usage)

    def start(self) -> Events:
        return [event({"type": "message_start", "message": self._message(Usage(prompt=self._job.prompts[0].length))})]

    def add(self, delta: Delta) -> Events:
        return map(event, self._read(delta))

    def keep_alive(self) -> Events:
        return [event({"type": "ping"})]

    def finish(self, usage: Usage) -> Events:
        ending = {"type": "message_delta", "delta": self._stop, "usage": self._usage(usage)}
        return [event(ending), event({"type": "message_stop"})]

    def fail(self, error: ApiError) -> Events:
        return [event(error_body(error))]

    def _message(self, usage: Usage) -> Json:
        return self._head | self._stop | {"content": self._blocks, "usage": self._usage(usage)}

    def _usage(self, usage: Usage) -> Json:
        """As at Anthropic, only a request with `cache_control` has the cache's part taken out of its input tokens."""
        counts: Json = dict.fromkeys(_OPTIONAL_USAGE) | {"input_tokens": usage.prompt, "output_tokens": usage.output}
        if self._body.asks_for_caching:
            stored = self._job.num_stored(usage)
            counts["input_tokens"] -= usage.cached + stored
            counts |= {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": stored}
        return counts | {"output_tokens_details": {"thinking_tokens": usage.reasoning}} | usage.speculation()

    def _read(self, delta: Delta) -> Iterator[Json]:
        parts = delta.parts
        if parts.reasoning:
            yield from self._add_thinking(parts.reasoning)
        if parts.content:
            yield from self._open({"type": "text", "text": "", "citations": []})
            yield self._grow("text", parts.content)
        self._calls.extend(Parts(calls=parts.calls))
        for call in self._calls.calls:
            if call.index in parts.whole:
                yield from self._add_call(call)
        if delta.finish_reason:
            yield from self._close()
            stop = delta.stop if delta.finish_reason == "stop" else None
            reason = "stop_sequence" if stop else _STOP_REASONS[delta.finish_reason]
            self._stop |= {"stop_reason": reason, "stop_sequence": stop}

    def _add_thinking(self, text: str) -> Iterator[Json]:
        yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
        if self._body.thinking.display == "omitted":
            self._omitted += text
        else:
            yield self._grow("thinking", text)

    def _add_call(self, call: CallPart) -> Iterator[Json]:
        block = {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "caller": {"type": "direct"}}
        yield from self._open(block | {"input": {}})
        self._blocks[-1]["input"] = json.loads(call.arguments)
        yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
        yield from self._close()

    def _open(self, block: Json) -> Iterator[Json]:
        """Start `block`, unless one of its type is open."""
        if not (self._is_open and self._blocks[-1]["type"] == block["type"]):
            yield from self._close()
            self._blocks.append(block)
            self._is_open = True
            yield self._block_event("start", content_block=dict(block))

    def _grow(self, field: str, piece: str) -> Json:
        self._blocks[-1][field] += piece
        return self._block_event("delta", delta={"type": f"{field}_delta", field: piece})

    def _close(self) -> Iterator[Json]:
        if self._omitted:
            yield self._grow("signature", signature_of(self._omitted))
            self._omitted = ""
        if self._is_open:
            self._is_open = False
            yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}
