"""The request bodies, their limits, and OpenAI's shape of an error. A field that is not listed here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from openai.types.chat import (
    ChatCompletionFunctionTool,
    ChatCompletionMessageFunctionToolCall,
    ChatCompletionNamedToolChoiceParam,
)
from openai.types.chat.completion_create_params import ResponseFormat
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

MAX_BODY_BYTES = 4 << 20
MAX_CHOICES = 16  # `n`, times the number of prompts
MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_MESSAGES = 2048  # and as many calls in them: some templates take a time that grows with the square of that
_MAX_FAULTS = 1000
_MAX_MESSAGE = 500  # characters of an error, which may quote the request

# These fields cannot change the answer, so they are dropped.
_IGNORED = {"metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options"}

Json = dict[str, Any]
Body = TypeVar("Body", bound="Sampling")
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[int, Field(strict=True)]


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.param = param and param[:_MAX_MESSAGE]
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keep the client's own object, since the model sees the order of its keys."""
    ChatCompletionFunctionTool.model_validate(tool)
    return tool


Text = str | Items[TextPart]
Tool = Annotated[dict[str, Any], AfterValidator(_checked_tool)]


class Message(BaseModel):
    """Clients send an earlier reply back whole, so its other fields are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as vLLM and OpenRouter name it
    tool_calls: Items[ChatCompletionMessageFunctionToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Prediction(_Strict):
    type: Literal["content"]
    content: Text


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which cannot change the answer


class Sampling(_Strict):
    """What both routes take. A setting that is not given is the model's own, or else OpenAI's default."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[Items[Stop], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    # Requests share the prefix cache only if they agree in these four.
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | int | None = None
    safety_identifier: str | None = None

    @property
    def num_choices(self) -> int:
        return self.n

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            key: value for key, value in body.items() if key == "assistant" or not (value is None or key in _IGNORED)
        }


class ChatRequest(Sampling):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ChatCompletionNamedToolChoiceParam = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking"], bool] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    modalities: Items[Literal["text"]] = []

    @field_validator("messages")
    @classmethod
    def _with_few_calls(cls, messages: list[Message]) -> list[Message]:
        if sum(len(message.tool_calls or ()) for message in messages) > MAX_MESSAGES:
            raise ValueError(f"they may hold at most {MAX_MESSAGES} tool calls")
        return messages

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def template_options(self) -> dict[str, Any]:
        """Return the variables for the chat template, which ignores those that it does not know."""
        hints = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        options: dict[str, Any] = {name: value for name, value in hints.items() if value is not None}
        if self.reasoning_effort == "none":
            options["enable_thinking"] = False
        return options | dict[str, Any](self.chat_template_kwargs.items())


class CompletionRequest(Sampling):
    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given

    @property
    def num_choices(self) -> int:
        count = self.n * len(self.prompts)
        if count > MAX_CHOICES:
            raise ApiError(f"n times the number of prompts may be at most {MAX_CHOICES}.", "n")
        return count


def parse(kind: type[Body], body: bytes | bytearray) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        if invalid.error_count() > _MAX_FAULTS:  # listing them would take seconds
            raise ApiError(f"The body has {invalid.error_count()} unknown fields or wrong values.") from None
        errors = invalid.errors(include_input=False, include_url=False)
        in_first_field = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
        error = max(in_first_field, key=lambda error: len(error["loc"]))
        # A member of a union is named in the location too, and is no part of the body.
        path = [str(part) for part in error["loc"] if isinstance(part, int) or (part.islower() and "[" not in part)]
        param = ".".join(path) or "".join(map(str, error["loc"][:1])) or None
        cause = "this server does not take that field" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{param or 'The body'}: {cause}.", param) from invalid


def text_of(content: Text | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())
