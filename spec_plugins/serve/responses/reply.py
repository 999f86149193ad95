"""The reply to a response: a list of items, which a stream opens, grows and closes one at a time."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from spec_plugins.serve.choice import Delta
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import Json
from spec_plugins.serve.parsing.turn import CallPart, Parts
from spec_plugins.serve.preparation import Job
from spec_plugins.serve.reply import DONE, Events, Reply, event, new_id
from spec_plugins.serve.responses.items import (
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    SummarizedReasoningItem,
)
from spec_plugins.serve.responses.request import ResponseRequest
from spec_plugins.serve.usage import Usage

_OWN_EFFORTS = {"minimal": "low", "max": "xhigh"}  # Open Responses has no others


class ResponseReply(Reply[ResponseRequest]):
    def __init__(self, body: ResponseRequest, job: Job, model: str, tokenizer: Any) -> None:
        super().__init__(body, job, model, tokenizer)
        self._items: list[Item] = []
        self._open: Item | None = None
        self._calls: dict[int, FunctionCallItem] = {}  # by their index
        self._malformed: list[Item] = []  # a stream has begun them, and no final response has them
        self._logprobs: list[Json] = []  # of the tokens whose text the parser still holds
        self._was_cut = False
        self._numbers = count()
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        for delta in deltas:
            list(self._read(delta))
        return self._ended(usage)

    def start(self) -> Events:
        return [self._event({"type": "created", "response": self._response("in_progress")}), *self.keep_alive()]

    def add(self, delta: Delta) -> Events:
        return map(self._event, self._read(delta))

    def keep_alive(self) -> Events:
        """Codex's timeout counts events, and not comments."""
        return [self._event({"type": "in_progress", "response": self._response("in_progress")})]

    def finish(self, usage: Usage) -> Events:
        response = self._ended(usage)
        return [self._event({"type": response["status"], "response": response}), DONE]

    def fail(self, error: ApiError) -> Events:
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return [self._event({"type": "failed", "response": response}), DONE]

    def _event(self, data: Json) -> str:
        return event(data | {"type": f"response.{data['type']}", "sequence_number": next(self._numbers)})

    def _read(self, delta: Delta) -> Iterator[Json]:
        parts = delta.parts
        self._logprobs += [self._logprob_entry(placed.logprob) for placed in delta.logprobs]
        if parts.reasoning:
            kind = SummarizedReasoningItem if self._body.reasoning.summary else ReasoningItem
            yield from self._grow(self._open_or_new(kind), parts.reasoning)
        # A call that was open has ended before any content, and a new one begins after it.
        yield from self._add_calls([call for call in parts.calls if call.index in self._calls], parts)
        if parts.content:
            yield from self._grow(self._open_or_new(MessageItem), parts.content)
        yield from self._add_calls([call for call in parts.calls if call.index not in self._calls], parts)
        self._malformed += [self._calls[index] for index in parts.malformed]
        if delta.finish_reason:
            self._was_cut = delta.finish_reason == "length"
            if not self._items:
                yield from self._grow(MessageItem(), "")
            yield from self._close("incomplete" if self._was_cut else "completed")

    def _add_calls(self, calls: Sequence[CallPart], parts: Parts) -> Iterator[Json]:
        for call in calls:
            if call.name is not None:
                self._calls[call.index] = self._new_call(call.name)
            yield from self._grow(self._calls[call.index], call.arguments)
            if call.index in parts.whole:
                self._calls[call.index].is_whole = True
                yield from self._close("completed")

    def _open_or_new(self, kind: type[Item]) -> Item:
        return self._open if isinstance(self._open, kind) else kind()

    def _new_call(self, name: str) -> FunctionCallItem:
        offered = self._body.offered_tools.get(name)
        return (CustomCallItem if offered and offered.is_custom else FunctionCallItem)(name, offered)

    def _grow(self, item: Item, piece: str) -> Iterator[Json]:
        if item is not self._open:
            yield from self._close("completed")
            self._open = item
            self._items.append(item)
            yield {"type": "output_item.added", "output_index": len(self._items) - 1, "item": item.json()}
            yield from map(self._placed, item.opening())
        if isinstance(item, MessageItem):
            item.logprobs += self._logprobs
        self._logprobs = []
        item.text += piece
        yield from map(self._placed, item.growth(piece) if piece else ())

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        is_cut_call = isinstance(item, FunctionCallItem) and not item.is_whole
        item.status = "incomplete" if is_cut_call else status
        yield from map(self._placed, item.closing())
        yield {"type": "output_item.done", "output_index": len(self._items) - 1, "item": item.json()}
        self._open = None

    def _placed(self, data: Json) -> Json:
        return data | {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}

    def _ended(self, usage: Usage) -> Json:
        self._items = [item for item in self._items if item not in self._malformed]
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": self._job.num_stored(usage)},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
            **usage.speculation(),
        }
        if self._was_cut:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"incomplete_details": details, "usage": counts}
        return self._response("completed") | {"completed_at": int(time.time()), "usage": counts}

    def _response(self, status: str) -> Json:
        output = [item.json() for item in self._items if status != "in_progress" or item is not self._open]
        unset = dict.fromkeys(["completed_at", "incomplete_details", "error", "usage"])
        return self._head | unset | {"status": status, "output": output} | self._settings()

    def _settings(self) -> Json:
        """Return the request's settings, as the server applies them."""
        body = self._body
        given = {"instructions", "max_output_tokens", "parallel_tool_calls", "top_logprobs", "metadata"}
        given |= {"presence_penalty", "frequency_penalty", "prompt_cache_key", "safety_identifier"}
        choice = body.tool_choice
        wanted = body.text.format
        text: Json = {
            "format": wanted.model_dump(by_alias=True) if wanted.type == "json_schema" else {"type": wanted.type}
        }
        effort = body.reasoning.effort
        return body.model_dump(include=given) | {
            "tools": [
                {"type": "function", "description": None, "parameters": None, "strict": False}
                | offered.function()["function"]
                for offered in body.offered_tools.values()
            ],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "text": text | ({"verbosity": body.text.verbosity} if body.text.verbosity else {}),
            "reasoning": {"effort": _OWN_EFFORTS.get(str(effort), effort), "summary": body.reasoning.summary},
            "temperature": self._job.settings.get("temperature", 0.0),
            "top_p": self._job.settings.get("top_p", 1.0),
            "previous_response_id": None,
            "max_tool_calls": None,
            "store": False,
            "background": False,
            "truncation": "disabled",
            "service_tier": "default",
        }
