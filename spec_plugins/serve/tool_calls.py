"""Find the tool calls and the reasoning in an answer as it streams, with transformers' response parser."""

import json
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

# What the chat templates of SmolLM3, Hermes and many others teach, for those that bring no response template.
_TAGGED_JSON = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True},
    },
}


@dataclass
class Parts:
    """A piece of an answer."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


def response_template(tokenizer: Any, config: Any) -> Any:
    """Return the description of how the model writes a call, or None if that is unknown."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:  # an older transformers
        return None
    model = SimpleNamespace(config=config, model_type=config.model_type)  # some versions take a model, some its config
    return get_response_template(tokenizer, model) or (
        _TAGGED_JSON if "<tool_call>" in str(tokenizer.chat_template) else None
    )


class PlainText:
    keeps_special_tokens = False

    def feed(self, text: str, is_last: bool) -> Parts:
        return Parts(text)


class JsonCall(PlainText):
    """The whole answer is JSON that a schema has shaped. It stays text unless it calls one of the tools."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._text = names, ""

    def feed(self, text: str, is_last: bool) -> Parts:
        self._text += text
        if not is_last:
            return Parts()
        with suppress(TypeError, ValueError):
            if list(value := json.loads(self._text)) == ["name", "arguments"] and value["name"] in self._names:
                return Parts(tool_calls=[_call(value)])
        return Parts(self._text)


class FreeCalls(PlainText):
    """The model chooses. From a malformed call on, the answer is passed on as text."""

    keeps_special_tokens = True  # some models mark a call with them

    def __init__(self, template: Any, prompt: str, tools: list[Any]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        # The prompt may have opened a region, such as reasoning. Without its anchor the parser would read all of it.
        anchors = template.get("start_anchor", ())
        is_anchored = any(each in prompt for each in ([anchors] if isinstance(anchors, str) else anchors))
        self._parser = ResponseParser(template, prefix=prompt if is_anchored or not anchors else "", tools=tools)
        self._held = ""  # the text since the last piece that was passed on

    def feed(self, text: str, is_last: bool) -> Parts:
        if self._parser is None:
            return Parts(text)
        self._held, parts = self._held + text, Parts()
        try:
            for event in self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []):
                self._add(event, parts)
        except (KeyError, TypeError, ValueError):
            self._parser, parts.content = None, parts.content + self._held
        return parts

    def _add(self, event: dict[str, Any], parts: Parts) -> None:
        if event["type"] == "region_close" and event["field"] == "tool_calls":
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            parts.tool_calls += map(_call, values)
            self._held = ""
        elif event["type"] == "region_chunk" and not event.get("dirty"):
            self._held = self._held.partition(event["text"])[2] if event["text"] else self._held
            if event["field"] == "content":
                parts.content += event["text"]
            elif event["field"] in ("reasoning_content", "thinking"):
                parts.reasoning += event["text"]


def with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a chat template that would drop them, as SmolLM3's does. The model would then call its tool again."""
    calls = (
        json.dumps({key: each["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
        for each in message.get("tool_calls", ())
    )
    return message | {"content": message["content"] + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)}


def call_schema(tools: list[Any], otherwise: dict[str, Any] | None) -> dict[str, Any]:
    """Return the JSON schema of a call of any of `tools`, or of an answer that fits `otherwise`."""

    def one(index: int, function: Any) -> dict[str, Any]:
        # Its own `$id` keeps a reference such as "#/$defs/Item" within the tool's schema.
        parameters = {"type": "object", **function.get("parameters", {}), "$id": f"urn:tool:{index}"}
        properties = {"name": {"const": function["name"]}, "arguments": parameters}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    answers = [] if otherwise is None else [otherwise | {"$id": "urn:answer"}]
    return {"anyOf": [*(one(index, tool["function"]) for index, tool in enumerate(tools)), *answers]}


def _call(value: Any) -> dict[str, Any]:
    function = value["function"] if "function" in value else value  # noqa: SIM401, as it may be no dict
    name, arguments = function["name"], function["arguments"]
    if not isinstance(name, str):
        raise TypeError("A tool's name is text.")
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": arguments}}
