"""The body of a message. Its blocks become the messages of a chat."""

import base64
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, model_validator

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import Items, Json, Stops, Strict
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
    function_tool,
    lines,
    thinking_options,
)

# Claude Code starts its system prompt with this header. It is no instruction, and its changes would void the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_BUILT_IN_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "memory_")
_SIGNATURE_PREFIX = "text:"


class Block(BaseModel):
    cache_control: Json | None = None


class TextBlock(Block):
    type: Literal["text"]
    text: str


class ImageSource(BaseModel):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Block):
    type: Literal["image"]
    source: ImageSource


class TextSource(BaseModel):
    type: Literal["text"]
    data: str


class DocumentBlock(Block):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None


class ToolReference(Block):
    type: Literal["tool_reference"]
    tool_name: str


ResultBlock = TextBlock | ImageBlock | DocumentBlock | ToolReference


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ResultBlock, Field(discriminator="type")]] = ""
    is_error: bool | None = None


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        """Thinking that this server has left out of a reply comes back in its signature."""
        if self.thinking or not self.signature.startswith(_SIGNATURE_PREFIX):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
        except ValueError:
            raise ApiError("messages: the signature of a thinking block is damaged.", "messages") from None


def signature_of(thinking: str) -> str:
    return _SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()


AnyBlock = ResultBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[AnyBlock, Field(discriminator="type")]]

    @property
    def blocks(self) -> list[Any]:
        return _blocks(self.content)

    def messages(self) -> Iterator[Message]:
        """The results of tools come first, each as a message of its own."""
        results = [block for block in self.blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            content = _content(_blocks(result.content))
            yield Message(
                "tool", ["Error: ", *content] if result.is_error else content, tool_call_id=result.tool_use_id
            )
        uses = [block for block in self.blocks if isinstance(block, ToolUseBlock)]
        if len(results) < len(self.blocks) or not results:
            yield Message(
                self.role,
                _content(self.blocks),
                reasoning="\n".join(block.text for block in self.blocks if isinstance(block, ThinkingBlock)),
                tool_calls=[ToolCall(use.id, use.name, json.dumps(use.input)) for use in uses],
            )


class Tool(Block):
    """One of the client's own, or else one that Anthropic's servers run."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # the model sees it only once a tool's result has referred to it

    @property
    def is_own(self) -> bool:
        return self.type in (None, "custom")

    @model_validator(mode="after")
    def _can_be_served(self) -> "Tool":
        if (self.type or "").startswith(_BUILT_IN_CLIENT_TOOLS):
            raise ValueError("only Anthropic's models know this type of tool; give it an input_schema instead")
        if self.is_own and not (self.name and self.input_schema is not None):
            raise ValueError("the tool needs a name and an input_schema")
        return self


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=1)
    display: str = "summarized"  # any but "omitted" shows it whole


class Format(Strict):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class ContextEdit(Strict):
    """The only edit that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class ContextManagement(Strict):
    edits: Items[ContextEdit] = []


class Metadata(BaseModel):
    user_id: str | None = None


class CountRequest(Body):
    """The body of /v1/messages/count_tokens."""

    ignored = frozenset({"service_tier", "speed", "inference_geo", "diagnostics", "workspace_id", "user_profile_id"})
    own_names: ClassVar = {"response_format": "output_config.format"}

    model: str
    messages: Items[Turn]
    system: str | Items[TextBlock] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = []
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the earlier place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    mcp_servers: list[Json] = Field([], max_length=0)
    cache_control: Json | None = None
    chat_template_kwargs: Json = {}
    metadata: Metadata = Metadata()

    @property
    def asks_for_caching(self) -> bool:
        blocks = [*self.tools, *_blocks(self.system), *(block for turn in self.messages for block in turn.blocks)]
        return bool(self.cache_control) or any(block.cache_control for block in blocks)

    def task(self) -> Task:
        messages = self._messages()
        choice = self.tool_choice
        tools = self._shown_tools()
        effort = self.output_config.effort
        options = thinking_options(self.thinking.type != "disabled") | ({"reasoning_effort": effort} if effort else {})
        is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        chat = Chat(
            messages=messages,
            tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
            required_tools={"any": {tool.name for tool in tools}, "tool": {choice.name}}.get(choice.type),
            may_call_several=choice.type == "any",
            single_call=choice.disable_parallel_tool_use,
            template_options=options | self.chat_template_kwargs,
            ending="same turn" if is_prefill else "new turn",
            reasoning_budget=self.thinking.budget_tokens,
        )
        wanted = self.output_config.format or self.output_format
        has_hosted_tool = not all(tool.is_own for tool in self.tools)
        return Task(
            source=chat,
            sampling=self,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            answer_schema=styled(wanted.json_schema, is_strict=False) if wanted else None,
            client=Client(user=self.metadata.user_id),
            warnings=["The model is offered no hosted tool, such as web_search."] if has_hosted_tool else [],
        )

    def _messages(self) -> list[Message]:
        instructions = [block for block in _blocks(self.system) if not block.text.startswith(_BILLING_HEADER)]
        messages = [message for turn in self.messages for message in turn.messages()]
        if messages and messages[-1].role == "assistant" and not (messages[-1].text or messages[-1].tool_calls):
            messages.pop()  # an empty prefill
        return [Message("system", _content(instructions)), *messages] if instructions and messages else messages

    def _shown_tools(self) -> list[Tool]:
        results = [block for turn in self.messages for block in turn.blocks if isinstance(block, ToolResultBlock)]
        contents = [block for result in results for block in _blocks(result.content)]
        loaded = {self.tool_choice.name, *(block.tool_name for block in contents if isinstance(block, ToolReference))}
        shown = [tool for tool in self.tools if tool.is_own and (not tool.defer_loading or tool.name in loaded)]
        return [] if self.tool_choice.type == "none" else shown


class MessageRequest(CountRequest):
    max_tokens: int = Field(ge=0)


def _blocks(content: str | list[Any]) -> list[Any]:
    if isinstance(content, str):
        return [TextBlock(type="text", text=content)] if content else []
    return content


def _content(blocks: list[Any]) -> Content:
    parts: list[str | Image] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            parts.append(Image(block.source.data) if block.source.type == "base64" else Image.of_url(block.source.url))
        elif isinstance(block, DocumentBlock):
            parts += filter(None, [block.title, block.context, block.source.data])
        elif isinstance(block, ToolReference):
            parts.append(f"The tool {block.tool_name} is now available.")
    return lines(parts)
