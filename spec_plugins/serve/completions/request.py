"""The bodies of a chat completion and of a completion."""

from typing import Annotated, Any, Literal

from openai.types.chat import (
    ChatCompletionFunctionTool,
    ChatCompletionMessageFunctionToolCall,
    ChatCompletionNamedToolChoiceParam,
)
from openai.types.chat.completion_create_params import ResponseFormat
from pydantic import AfterValidator, AliasChoices, BaseModel, Field

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_N,
    Items,
    Json,
    Stop,
    Stops,
    Strict,
    TokenId,
)
from spec_plugins.serve.grammar import styled
from spec_plugins.serve.task import Body, Chat, Client, Image, Message, Task, Texts, ToolCall, effort_options

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
OPENAI_IGNORED = frozenset({"metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options"})

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


def _checked_tool(tool: Json) -> Json:
    """Keep the client's own object, since the model sees the order of its keys."""
    ChatCompletionFunctionTool.model_validate(tool)
    return tool


Tool = Annotated[Json, AfterValidator(_checked_tool)]


class ChatMessage(BaseModel):
    """Clients send an earlier reply back whole, so its other fields are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as vLLM and OpenRouter name it
    tool_calls: Items[ChatCompletionMessageFunctionToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def message(self) -> Message:
        parts = [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=[part.text if isinstance(part, TextPart) else Image.of_url(part.image_url.url) for part in parts],
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=[
                ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()
            ],
            tool_call_id=self.tool_call_id,
        )


class Prediction(Strict):
    type: Literal["content"]
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Strict):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ReasoningOptions(Strict):
    """The reasoning always comes whole, so no summary is made of it."""

    ignored = frozenset({"summary", "generate_summary"})

    effort: Effort | None = None


class CompletionBody(Body):
    """What both routes take."""

    ignored = OPENAI_IGNORED | {"request_id", "priority", "cache_prompt", "usage"}  # with those of other servers

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_N)
    stop: Stop | Stops = []
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    prompt_cache_key: str | None = Field(None, validation_alias=AliasChoices("prompt_cache_key", "promptCacheKey"))
    user: str | int | None = None
    safety_identifier: str | None = None
    skip_special_tokens: Literal[True] = True
    include_stop_str_in_output: Literal[False] = False

    def _task(self, source: Chat | Texts, max_tokens: int | None, num_logprobs: int | None) -> Task:
        wanted: Any = self.response_format or {"type": "text"}
        details = wanted.get("json_schema", {})
        schema = styled(details.get("schema", {"type": "object"}), is_strict=bool(details.get("strict")))
        return Task(
            source=source,
            sampling=self,
            max_tokens=max_tokens,
            n=self.n,
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            num_logprobs=num_logprobs,
            answer_schema=None if wanted["type"] == "text" else schema,
            prediction=self.prediction.text if self.prediction else None,
            client=Client(self.prompt_cache_key, self.user, self.safety_identifier),
        )


class ChatRequest(CompletionBody):
    model: str
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ChatCompletionNamedToolChoiceParam = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()  # as OpenRouter takes the effort
    verbosity: Verbosity | None = None
    modalities: Items[Literal["text"]] = []
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] = False
    echo: Literal[False] = False

    def task(self) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError("continue_final_message excludes add_generation_prompt.", "add_generation_prompt")
        options = effort_options(self.reasoning_effort or self.reasoning.effort)
        options |= {"verbosity": self.verbosity} if self.verbosity else {}
        chat = Chat(
            messages=[message.message() for message in self.messages],
            tools=[] if self.tool_choice == "none" else self.tools,
            required_tools=self._required_tools(),
            may_call_several=self.tool_choice == "required" and "parallel_tool_calls" in self.model_fields_set,
            single_call=not self.parallel_tool_calls,
            template_options=options | self.chat_template_kwargs,
            ending=self._ending(),
        )
        num_logprobs = self.top_logprobs if self.logprobs else None
        return self._task(chat, self.max_completion_tokens or self.max_tokens, num_logprobs)

    def _required_tools(self) -> set[str] | None:
        if isinstance(self.tool_choice, dict):
            return {self.tool_choice["function"]["name"]}
        return {tool["function"]["name"] for tool in self.tools} if self.tool_choice == "required" else None

    def _ending(self) -> Literal["new turn", "same turn", "none"]:
        if self.continue_final_message:
            return "same turn"
        return "none" if self.add_generation_prompt is False else "new turn"


class CompletionRequest(CompletionBody):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    max_tokens: int = Field(_COMPLETION_TOKENS, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: Literal[1] = 1
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    def task(self) -> Task:
        given: Any = self.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if self.n * len(prompts) > MAX_CHOICES:
            raise ApiError(f"n times the number of prompts may be at most {MAX_CHOICES}.", "prompt")
        if not (self.max_tokens or self.echo):
            raise ApiError("max_tokens may be 0 only with echo.", "max_tokens")
        if self.suffix and self.echo:
            raise ApiError("suffix excludes echo.", "suffix")
        texts = Texts(prompts=prompts, suffix=self.suffix, echo=self.echo, add_special_tokens=self.add_special_tokens)
        return self._task(texts, self.max_tokens, self.logprobs)
