"""Render a request's messages and tools in the form that the model's chat template takes, so that none is lost."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from typing import Any

from spec_plugins.errors import describe
from spec_plugins.prompts.control_tokens import ControlTokens
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import Json
from spec_plugins.serve.parsing.calls import JsonCalls
from spec_plugins.serve.parsing.derivation import Call
from spec_plugins.serve.parsing.dialect import Dialect
from spec_plugins.serve.task import Chat, Image, Message, ToolCall
from spec_plugins.serve.template_traits import HERMES, IMAGE, TemplateTraits


class ChatTemplate:
    def __init__(self, tokenizer: Any, control_tokens: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._escaped = control_tokens.escaped
        self._traits = TemplateTraits(tokenizer)
        self.dialect = self._traits.dialect
        # The arguments of transformers' own functions, which a client's variables must not reach.
        own_arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own_arguments, "self", "messages", "conversations"} - {"documents"}

    def prompt(self, chat: Chat) -> str:
        """Return the prompt, for `ControlTokens.encode`."""
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        conversation = self._conversation(chat.messages)
        tools = [self._tool(tool) for tool in chat.tools]
        if tools and not self._traits.shows_tools:
            index = 1 if conversation[0]["role"] == "system" else 0
            conversation.insert(index, self._message_about(tools))
        options: Json = self._variables(chat.template_options) | {"tools": tools or None}
        options |= {"add_generation_prompt": chat.ending == "new turn"}
        options |= {"continue_final_message": chat.ending == "same turn"}
        rendered: Callable[[list[Json]], str] = partial(self._traits.render, **options)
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

    def written_call(self, dialect: Dialect, call: Call) -> str:
        """Return a call as the model would write it, or an empty text."""
        syntax = dialect.calls
        return syntax.written([call]) if isinstance(syntax, JsonCalls) else self._traits.written_call(call)

    def _variables(self, options: Mapping[str, Any]) -> Json:
        """One that the template does not read cannot change the answer, and is dropped."""
        if reserved := self._reserved & options.keys():
            param = f"chat_template_kwargs.{min(reserved)}"
            raise ApiError(f"{param}: the server sets that itself.", param)
        try:
            return {name: self._escaped(value) for name, value in options.items() if self._traits.reads(name)}
        except RecursionError:
            raise ApiError("chat_template_kwargs is nested too deeply.", "chat_template_kwargs") from None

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
        text = "".join(IMAGE if isinstance(part, Image) else part for part in message.content)
        is_own = message.role in ("system", "assistant")
        if is_own and IMAGE in text:
            raise ApiError("Only the user and tools can give images.", "messages")
        fields = {"role": message.role, "content": self._escaped(text, self.dialect.markup if is_own else "")}
        if message.name is not None:
            fields["name"] = self._escaped(message.name)
        if message.reasoning:
            fields[self._traits.reasoning_key] = self._escaped(message.reasoning)
        if message.tool_call_id is not None:
            call_format = self._traits.call_format
            call_id = self._escaped(message.tool_call_id)
            fields["tool_call_id"] = call_format.call_id(call_id) if call_format else call_id
        return fields

    def _messages_with_calls(self, message: Message) -> tuple[list[Json], list[Json]]:
        """Return a message for the content if it needs its own, and then one message with all calls or one per call."""
        fields = self._message(message)
        call_format = self._traits.call_format
        calls = [(self._escaped(call.id), self._call(call)) for call in message.tool_calls]
        if call_format is None:  # the template would drop them, and the model would call its tool again
            return [], [fields | {"content": fields["content"] + self._as_text([call for _, call in calls])}]
        key = self._traits.reasoning_key
        if self._traits.calls_take_no_content and fields["content"]:  # the content goes before the calls, as reasoning
            fields |= {key: "\n".join(filter(None, [fields.get(key), fields["content"]])), "content": ""}
        preamble = [fields] if call_format.has_null_content and fields["content"] else []
        groups = [calls] if call_format.max_calls > 1 else [[call] for call in calls]
        first = fields | call_format.message(groups[0], fields["content"])
        return preamble, [first, *map(call_format.message, groups[1:])]

    def _call(self, function: ToolCall) -> Call:
        """A template may take only an object, and a client may send back a call that was cut or malformed."""
        arguments = None
        with suppress(RecursionError, ValueError):
            arguments = self._escaped(json.loads(function.arguments.strip() or "{}"))
        if not isinstance(arguments, dict):
            arguments = {"arguments": self._escaped(function.arguments)}
        return self._escaped(function.name), arguments

    def _as_text(self, calls: Sequence[Call]) -> str:
        syntax = self.dialect.calls if isinstance(self.dialect.calls, JsonCalls) else HERMES
        return syntax.written(calls)


def _placements_of_instructions(conversation: list[Json]) -> Iterator[list[Json]]:
    """Yield the system messages as they are, then the first ones as one, and then within the user's first message.

    A later one becomes the user's. At the start, it would void all that the prefix cache has of the conversation.
    """
    yield conversation
    instructions = [message["content"] for message in takewhile(_is_system, conversation)]
    turns = [turn | {"role": "user"} if _is_system(turn) else turn for turn in conversation[len(instructions) :]]
    if any(map(_is_system, conversation)):
        yield [{"role": "system", "content": "\n\n".join(instructions)}, *turns] if instructions else turns
    if instructions and turns and turns[0]["role"] == "user":
        yield [turns[0] | {"content": "\n\n".join([*instructions, turns[0]["content"]])}, *turns[1:]]


def _is_system(message: Json) -> bool:
    return message["role"] == "system"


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
