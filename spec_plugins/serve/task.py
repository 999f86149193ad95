"""The server's own form of a request, which each protocol makes of its body."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import MAX_MESSAGES, Json, Sampling


class Image(NamedTuple):
    base64: str

    @classmethod
    def of_url(cls, url: str) -> "Image":
        header, _, data = url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ApiError("This server fetches no URL. Send the image as a data URL in base64.", "messages")
        return cls(data)


Content = Sequence[str | Image]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut or malformed


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ()
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.content if isinstance(part, str))


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # those that the model sees, in the form of /v1/chat/completions
    required_tools: Collection[str] | None = None  # if given, the answer is a call of one of these
    may_call_several: bool = False  # of those
    single_call: bool = False
    template_options: Json = field(default_factory=dict)  # variables for the chat template
    ending: Literal["new turn", "same turn", "none"] = "new turn"  # what the model writes after the messages
    reasoning_budget: int | None = None  # tokens after which the reasoning is closed

    def __post_init__(self) -> None:
        num_calls = sum(len(message.tool_calls) for message in self.messages)
        if not 0 < len(self.messages) <= MAX_MESSAGES or num_calls > MAX_MESSAGES:
            raise ApiError(f"A chat has 1 to {MAX_MESSAGES} messages, and at most as many tool calls.", "messages")

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.content if isinstance(part, Image)]

    @property
    def functions(self) -> list[Json]:
        return [tool["function"] for tool in self.tools]


@dataclass(frozen=True, kw_only=True)
class Texts:
    """Prompts that the model continues as they are."""

    prompts: Sequence[str | list[int]]
    suffix: str = ""  # what comes after the output
    echo: bool = False
    add_special_tokens: bool = True


class Client(NamedTuple):
    """Who a request says that it is from."""

    prompt_cache_key: str | None = None
    user: str | int | None = None
    safety_identifier: str | None = None


@dataclass(frozen=True, kw_only=True)
class Task:
    source: Chat | Texts
    sampling: Sampling
    max_tokens: int | None = None  # a ceiling, by default the rest of the context; with 0, the prompt is only read
    n: int = 1  # choices for each prompt
    stops: Sequence[str] = ()
    num_logprobs: int | None = None  # of the alternatives to each token; None for no logprobs
    answer_schema: Json | None = None
    prediction: str | None = None
    client: Client = field(default_factory=Client)
    warnings: Sequence[str] = ()  # for the server's log, with no text of the client's

    @property
    def has_images(self) -> bool:
        return isinstance(self.source, Chat) and bool(self.source.images)

    @property
    def num_choices(self) -> int:
        return self.n * (len(self.source.prompts) if isinstance(self.source, Texts) else 1)


class Body(Sampling):
    """The body of a request for an answer."""

    own_names: ClassVar[Mapping[str, str]] = {}  # of the fields that an error names as /v1/chat/completions does

    model: str | None = None
    stream: bool = False
    cache_salt: str | None = None

    @abstractmethod
    def task(self) -> Task: ...


def lines(content: Content) -> Content:
    """Return `content` with a line break between any two texts, for protocols in which each text stands alone."""
    parts: list[str | Image] = []
    for part in content:
        is_next_text = isinstance(part, str) and parts and isinstance(parts[-1], str)
        parts += ["\n", part] if is_next_text else [part]
    return parts


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def effort_options(effort: str | None) -> Json:
    """Return a reasoning effort as variables for the chat template. Families differ in the name of their switch."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, **thinking_options(effort != "none")}


def thinking_options(is_on: bool) -> Json:
    return {"enable_thinking": is_on, "thinking": is_on}
