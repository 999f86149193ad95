"""The body of a response. Its input items become messages, and its tools of any kind become functions."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from spec_plugins.serve.completions.request import OPENAI_IGNORED, ReasoningOptions, Verbosity
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import MAX_LOGPROBS, Items, Json, Strict
from spec_plugins.serve.grammar import styled
from spec_plugins.serve.task import (
    Body,
    Chat,
    Client,
    Content,
    Image,
    Message,
    Task,
    ToolCall,
    effort_options,
    function_tool,
    lines,
)

CUSTOM_KEY = "input"  # a custom tool is a function with this one argument
_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
_BUILT_IN_CLIENT_TOOLS = ("apply_patch", "shell", "local_shell", "computer")
_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_NO_STATE = "This server keeps no state. Send the whole conversation as input."


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "summary_text", "reasoning_text", "text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


Parts = str | Items[TextPart | RefusalPart | ImagePart]


class MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(BaseModel):
    summary: Items[TextPart] | None = None
    content: Items[TextPart] | None = None


class CallItem(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str | None = None  # of a custom tool


class OutputItem(BaseModel):
    call_id: str
    output: Parts


def _kind_of_item(item: Any) -> str | None:
    """A message may leave its type out."""
    kind = (item.get("type") or "message") if isinstance(item, dict) else None
    if kind == "item_reference":
        raise ApiError(f"item_reference: {_NO_STATE}", "input")
    return {
        "message": "Message",
        "reasoning": "Reasoning",
        "function_call": "Call",
        "custom_tool_call": "Call",
        "function_call_output": "Output",
        "custom_tool_call_output": "Output",
    }.get(str(kind))


Item = Annotated[
    Annotated[MessageItem, Tag("Message")]
    | Annotated[ReasoningItem, Tag("Reasoning")]
    | Annotated[CallItem, Tag("Call")]
    | Annotated[OutputItem, Tag("Output")],
    Discriminator(
        _kind_of_item,
        custom_error_type="item",
        custom_error_message="an item must be a message, reasoning, or a function's or custom tool's call or output",
    ),
]


class Tool(BaseModel):
    """A function, a custom tool, a namespace of those, or a tool that OpenAI's own servers run."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: Items["Tool"] = []

    @model_validator(mode="after")
    def _can_be_served(self) -> "Tool":
        if self.type.startswith(_BUILT_IN_CLIENT_TOOLS):
            raise ValueError("only OpenAI's models know this type of tool; describe it as a function")
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError("the tool needs a name")
        return self


class OfferedTool(NamedTuple):
    tool: Tool
    namespace: str | None

    @property
    def is_custom(self) -> bool:
        return self.tool.type == "custom"

    def function(self) -> Json:
        """The model reads a custom tool's grammar, and is not held to it."""
        tool = self.tool
        name = _full_name(self.namespace, tool.name)
        if not self.is_custom:
            return function_tool(name, tool.description, tool.parameters, tool.strict)
        grammar = (tool.format or {}).get("definition")
        hint = f"\n\nThe {CUSTOM_KEY} follows this grammar:\n{grammar}" if grammar else ""
        return function_tool(name, (tool.description or "") + hint, _CUSTOM_PARAMETERS)


class NamedChoice(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str | None = None
    json_schema: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class TextOptions(Strict):
    format: Format = Format()
    verbosity: Verbosity | None = None


class Reasoning(ReasoningOptions):
    ignored = frozenset({"generate_summary"})

    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "all_turns", "current_turn"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponseRequest(Body):
    # `max_tool_calls` counts only hosted tools. A prompt past the context is refused whatever `truncation` says.
    ignored = OPENAI_IGNORED - {"metadata"} | {"client_metadata", "stream_options", "max_tool_calls", "truncation"}
    own_names: ClassVar = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}

    model: str
    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: Json = {}
    metadata: Json = {}
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_state(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if name := next(filter(body.get, _STATEFUL), None):
            raise ApiError(f"{name}: {_NO_STATE}", name, code="unsupported_parameter")
        return {key: value for key, value in body.items() if key not in _STATEFUL}

    @cached_property
    def offered_tools(self) -> dict[str, OfferedTool]:
        """The tools that the client runs, by the name that the model calls."""
        offered = [OfferedTool(member, tool.name) for tool in self.tools for member in tool.tools]
        offered = [*(OfferedTool(tool, None) for tool in self.tools), *offered]
        callable_tools = [entry for entry in offered if entry.tool.type in ("function", "custom")]
        by_name = {_full_name(entry.namespace, entry.tool.name): entry for entry in callable_tools}
        if len(by_name) < len(callable_tools):
            raise ApiError("tools: two of them have the same name.", "tools")
        return by_name

    def task(self) -> Task:
        choice = self.tool_choice
        names = list(self.offered_tools) if choice != "none" else []
        required = set(names) if choice == "required" else None
        if isinstance(choice, NamedChoice):
            required = {_full_name(choice.namespace, choice.name)}
        elif isinstance(choice, AllowedChoice):
            allowed = {_full_name(tool.namespace, tool.name) for tool in choice.tools}
            names = [name for name in names if name in allowed]
            required = allowed if choice.mode == "required" else None
        options = effort_options(self.reasoning.effort)
        options |= {"verbosity": self.text.verbosity} if self.text.verbosity else {}
        chat = Chat(
            messages=self._messages(),
            tools=[self.offered_tools[name].function() for name in names],
            required_tools=required,
            may_call_several=not isinstance(choice, NamedChoice),
            single_call=not self.parallel_tool_calls,
            template_options=options | self.chat_template_kwargs,
        )
        wanted = self.text.format
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        has_hosted_tool = any(tool.type not in ("function", "custom", "namespace") for tool in self.tools)
        return Task(
            source=chat,
            sampling=self,
            max_tokens=self.max_output_tokens,
            num_logprobs=self.top_logprobs if has_logprobs else None,
            answer_schema=None if wanted.type == "text" else styled(wanted.json_schema, wanted.strict),
            client=Client(self.prompt_cache_key, self.user, self.safety_identifier),
            warnings=["The model is offered no hosted tool, such as web_search."] if has_hosted_tool else [],
        )

    def _messages(self) -> list[Message]:
        """One turn of the model is a run of items: its reasoning, its message and its calls."""
        messages = [Message("system", [self.instructions])] if self.instructions else []
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for message in map(_message_of, items):
            last = messages[-1] if messages else None
            if last and last.role == message.role == "assistant" and _goes_on(last, message):
                calls = [*last.tool_calls, *message.tool_calls]
                messages[-1] = replace(last, content=[*last.content, *message.content], tool_calls=calls)
            else:
                messages.append(message)
        if self.reasoning.context == "current_turn":
            start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
            messages[:start] = [replace(message, reasoning="") for message in messages[:start]]
        return messages


def _goes_on(turn: Message, item: Message) -> bool:
    """Text may come after calls, whose results must still follow them directly."""
    return not item.reasoning and bool(item.tool_calls or turn.tool_calls or not turn.content)


def _message_of(item: MessageItem | ReasoningItem | CallItem | OutputItem) -> Message:
    if isinstance(item, MessageItem):
        return Message("system" if item.role == "developer" else item.role, _content(item.content))
    if isinstance(item, ReasoningItem):
        return Message("assistant", reasoning="\n".join(part.text for part in item.content or item.summary or ()))
    if isinstance(item, OutputItem):
        return Message("tool", _content(item.output), tool_call_id=item.call_id)
    arguments = item.arguments if item.input is None else json.dumps({CUSTOM_KEY: item.input})
    return Message("assistant", tool_calls=[ToolCall(item.call_id, _full_name(item.namespace, item.name), arguments)])


def _content(parts: Parts) -> Content:
    if isinstance(parts, str):
        return [parts]
    return lines([Image.of_url(part.image_url) if isinstance(part, ImagePart) else part.text for part in parts])


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
