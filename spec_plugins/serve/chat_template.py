"""Render a request's messages and tools in the form that the model's chat template takes, so that none is lost."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from spec_plugins.errors import describe
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.serve.parsing.calls import JsonCalls
from spec_plugins.serve.parsing.derivation import Call
from spec_plugins.serve.protocol import ApiError, Json, Message, text_of
from spec_plugins.serve.template_traits import HERMES, TemplateTraits, render


class ChatTemplate:
    def __init__(self, tokenizer: Any, control_tokens: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._escaped = control_tokens.escaped
        self._traits = TemplateTraits(tokenizer)
        self.dialect = self._traits.dialect

    def prompt(self, messages: Sequence[Message], tools: Sequence[Json], options: Mapping[str, Any]) -> str:
        """Return the prompt, for `ControlTokens.encode`."""
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        conversation = self._conversation(messages)
        tools = [self._tool(tool) for tool in tools]
        if tools and not self._traits.shows_tools:
            index = 1 if conversation[0]["role"] == "system" else 0
            conversation.insert(index, self._message_about(tools))
        options = {"tools": tools or None, "add_generation_prompt": True, **options}
        rendered: Callable[[list[Json]], str] = partial(render, self._tokenizer, **options)
        prompts = []
        errors = []
        placements = list(_placements_of_instructions(conversation))
        for variant in chain(placements, map(_alternating, placements)):
            try:
                prompts.append(rendered(variant))
                if not _drops_instructions(rendered, variant, prompts[-1]):
                    return prompts[-1]
            except Exception as error:  # a template may raise anything
                errors.append(error)
        if prompts:
            return prompts[0]
        raise ApiError(f"The model's chat template refuses the messages ({describe(errors[0])}).", "messages")

    def _tool(self, tool: Json) -> Json:
        """The keys keep the client's order, which the model sees."""
        function = {key: value for key, value in tool["function"].items() if value is not None}
        if self._traits.needs_full_tools:
            function.setdefault("description", "")
            function.setdefault("parameters", {"type": "object", "properties": {}})
        if self._traits.needs_text_defaults:
            function = _with_text_defaults(function)
        return self._escaped(tool | {"function": function})

    def _message_about(self, tools: Sequence[Json]) -> Json:
        """DeepSeek's templates render calls, and leave it to the system prompt to list the tools."""
        if self._traits.example_call is None:
            raise ApiError("tools: this model's chat template does not show it any.", "tools")
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = f"You can call these tools:\n{listed}\n\nWrite a call in this form:\n{self._traits.example_call}"
        return {"role": "system", "content": text}

    def _conversation(self, messages: Sequence[Message]) -> list[Json]:
        conversation: list[Json] = []
        unplaced: dict[str | None, Json] = {}  # calls that each go before their own result, by their id
        for message in messages:
            if message.role != "tool":
                conversation += unplaced.values()
                unplaced.clear()
            elif message.tool_call_id in unplaced:
                conversation.append(unplaced.pop(message.tool_call_id))
            if not message.tool_calls:
                conversation.append(self._message(message))
                continue
            preamble, with_calls = self._messages_with_calls(message)
            conversation += preamble
            ids = [call.id for call in message.tool_calls]
            if len(with_calls) == len(set(ids)) > 1:
                unplaced = dict(zip(ids, with_calls, strict=True))
            else:
                conversation += with_calls
        return [*conversation, *unplaced.values()]

    def _message(self, message: Message) -> Json:
        """Instructions and earlier answers may hold the model's own tags, such as those around its reasoning."""
        role = "system" if message.role == "developer" else message.role
        markup = self.dialect.markup if role in ("system", "assistant") else ""
        fields = {"role": role, "content": self._escaped(text_of(message.content), markup)}
        if message.name is not None:
            fields["name"] = self._escaped(message.name)
        if reasoning := message.reasoning_content or message.reasoning:
            fields[self._traits.reasoning_key] = self._escaped(reasoning)
        if message.tool_call_id is not None:
            call_format = self._traits.call_format
            call_id = self._escaped(message.tool_call_id)
            fields["tool_call_id"] = call_format.call_id(call_id) if call_format else call_id
        return fields

    def _messages_with_calls(self, message: Message) -> tuple[list[Json], list[Json]]:
        """Return a message for the content if it needs its own, and then one message with all calls or one per call."""
        fields = self._message(message)
        call_format = self._traits.call_format
        calls = [(self._escaped(call.id), self._call(call.function)) for call in message.tool_calls or ()]
        if call_format is None:  # the template would drop them, and the model would call its tool again
            return [], [fields | {"content": fields["content"] + self._as_text([call for _, call in calls])}]
        key = self._traits.reasoning_key
        if self._traits.calls_take_no_content and fields["content"]:  # the content goes before the calls, as reasoning
            fields |= {key: "\n".join(filter(None, [fields.get(key), fields["content"]])), "content": ""}
        preamble = [fields] if call_format.has_null_content and fields["content"] else []
        groups = [calls] if call_format.max_calls > 1 else [[call] for call in calls]
        first = fields | call_format.message(groups[0], fields["content"])
        return preamble, [first, *map(call_format.message, groups[1:])]

    def _call(self, function: Any) -> Call:
        """A template may take only an object, and a client may send back a call that was cut or malformed."""
        arguments = None
        with suppress(RecursionError, ValueError):
            arguments = json.loads(function.arguments.strip() or "{}")
        if not isinstance(arguments, dict):
            arguments = {"arguments": function.arguments}
        return self._escaped(function.name), self._escaped(arguments)

    def _as_text(self, calls: Sequence[Call]) -> str:
        syntax = self.dialect.calls if isinstance(self.dialect.calls, JsonCalls) else HERMES
        bodies = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
        written = syntax.separator.join(syntax.call_open + body + syntax.call_close for body in bodies)
        return syntax.section_open + written + syntax.section_close


def _placements_of_instructions(conversation: list[Json]) -> Iterator[list[Json]]:
    """Yield the system messages as they are, then as one at the start, and then within the user's first message."""
    yield conversation
    instructions = [message["content"] for message in conversation if message["role"] == "system"]
    turns = [message for message in conversation if message["role"] != "system"]
    if instructions:
        yield [{"role": "system", "content": "\n\n".join(instructions)}, *turns]
    if instructions and turns and turns[0]["role"] == "user":
        yield [turns[0] | {"content": "\n\n".join([*instructions, turns[0]["content"]])}, *turns[1:]]


def _alternating(conversation: list[Json]) -> list[Json]:
    """Join a role's successive texts, and let the assistant answer a tool before the user goes on, as Mistral asks."""
    joined: list[Json] = []
    for message in conversation:
        last = joined[-1] if joined else {"role": None}
        if message["role"] == last["role"] != "tool" and "tool_calls" not in message | last:
            joined[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
            continue
        if (last["role"], message["role"]) == ("tool", "user"):
            joined.append({"role": "assistant", "content": ""})
        joined.append(message)
    return joined


def _with_text_defaults(schema: Any) -> Any:
    """gpt-oss's template joins the default of a choice to a text, and fails on any other value."""
    if isinstance(schema, list):
        return list(map(_with_text_defaults, schema))
    if not isinstance(schema, dict):
        return schema
    changed = {key: _with_text_defaults(value) for key, value in schema.items()}
    is_choice = isinstance(schema.get("enum") or schema.get("oneOf"), list)
    if is_choice and not isinstance(schema.get("default", ""), str):
        changed["default"] = json.dumps(schema["default"])
    return changed


def _drops_instructions(rendered: Callable[[list[Json]], str], conversation: list[Json], prompt: str) -> bool:
    """A template may edit a system message. It has dropped one only if another text there gives the same prompt."""
    missing = [
        index
        for index, message in enumerate(conversation)
        if message["role"] == "system" and message["content"].strip() not in prompt
    ]
    return any(
        rendered([*conversation[:index], {"role": "system", "content": "Other."}, *conversation[index + 1 :]]) == prompt
        for index in {*missing[:1], *missing[-1:]}
    )
