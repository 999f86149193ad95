"""The items of a response's output, each with the events that stream it."""

import json
from abc import ABC, abstractmethod

from spec_plugins.serve.fields import Json
from spec_plugins.serve.reply import new_id
from spec_plugins.serve.responses.request import CUSTOM_KEY, OfferedTool


class Item(ABC):
    """Its events lack the item's place, their number, and the "response." before their type."""

    id_prefix: str

    def __init__(self) -> None:
        self.id = new_id(self.id_prefix)
        self.status = "in_progress"
        self.text = ""

    def json(self) -> Json:
        return {"id": self.id, "status": self.status, **self._fields()}

    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    def growth(self, piece: str) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class ReasoningItem(Item):
    """It comes whole at its end, since OpenAI and Open Responses give the events of its content different names."""

    id_prefix = "rs_"

    def growth(self, piece: str) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def _fields(self) -> Json:
        content = [{"type": "reasoning_text", "text": self.text}] if self.text else []
        return {"type": "reasoning", "summary": [], "content": content}


class SummarizedReasoningItem(ReasoningItem):
    """For a client that asks for a summary. That is the whole reasoning, and it streams."""

    def opening(self) -> list[Json]:
        return [{"type": "reasoning_summary_part.added", "summary_index": 0, "part": self._summary()}]

    def growth(self, piece: str) -> list[Json]:
        return [{"type": "reasoning_summary_text.delta", "summary_index": 0, "delta": piece}]

    def closing(self) -> list[Json]:
        return [
            {"type": "reasoning_summary_text.done", "summary_index": 0, "text": self.text},
            {"type": "reasoning_summary_part.done", "summary_index": 0, "part": self._summary()},
        ]

    def _fields(self) -> Json:
        return super()._fields() | {"summary": [self._summary()] if self.text else []}

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class MessageItem(Item):
    id_prefix = "msg_"

    def __init__(self) -> None:
        super().__init__()
        self.logprobs: list[Json] = []
        self._num_sent = 0  # of the logprobs

    def opening(self) -> list[Json]:
        return [{"type": "content_part.added", "content_index": 0, "part": self._part()}]

    def growth(self, piece: str) -> list[Json]:
        logprobs = self.logprobs[self._num_sent :]
        self._num_sent = len(self.logprobs)
        return [{"type": "output_text.delta", "content_index": 0, "delta": piece, "logprobs": logprobs}]

    def closing(self) -> list[Json]:
        return [
            {"type": "output_text.done", "content_index": 0, "text": self.text, "logprobs": self.logprobs},
            {"type": "content_part.done", "content_index": 0, "part": self._part()},
        ]

    def _fields(self) -> Json:
        has_part = self.text or self.status != "in_progress"
        return {"type": "message", "role": "assistant", "content": [self._part()] if has_part else []}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}


class FunctionCallItem(Item):
    id_prefix = "fc_"

    def __init__(self, name: str, offered: OfferedTool | None) -> None:
        """`offered` is None if the model has made the name up."""
        super().__init__()
        self.is_whole = False
        self._callee = {"call_id": new_id("call_"), "name": offered.tool.name if offered else name}
        if offered and offered.namespace:
            self._callee["namespace"] = offered.namespace

    def growth(self, piece: str) -> list[Json]:
        return [{"type": "function_call_arguments.delta", "delta": piece}]

    def closing(self) -> list[Json]:
        return [{"type": "function_call_arguments.done", "name": self._callee["name"], "arguments": self.text}]

    def _fields(self) -> Json:
        return {"type": "function_call", **self._callee, "arguments": self.text}


class CustomCallItem(FunctionCallItem):
    """Its input comes at its end. A call that was cut has none, since a part of one could pass for the whole."""

    id_prefix = "ctc_"

    def growth(self, piece: str) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return [
            {"type": "custom_tool_call_input.delta", "delta": self._input()},
            {"type": "custom_tool_call_input.done", "input": self._input()},
        ]

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._callee, "input": self._input()}

    def _input(self) -> str:
        given = json.loads(self.text).get(CUSTOM_KEY) if self.is_whole else ""
        return given if isinstance(given, str) else self.text
