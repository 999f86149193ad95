"""What a protocol implements to write its reply: whole, or as the events of a stream."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeVar

from spec_plugins.serve.choice import Delta
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.fields import Json
from spec_plugins.serve.preparation import Job
from spec_plugins.serve.task import Body
from spec_plugins.serve.usage import Usage
from spec_plugins.target.logprobs import Logprob
from spec_plugins.utils.detokenizer import token_bytes

OwnBody = TypeVar("OwnBody", bound=Body)
Events = Iterable[str]  # each as it goes on the wire

DONE = "data: [DONE]\n\n"


class Reply(ABC, Generic[OwnBody]):
    """It is either streamed, from `start` to `finish` or `fail`, or written `whole`."""

    def __init__(self, body: OwnBody, job: Job, model: str, tokenizer: Any) -> None:
        self._body = body
        self._job = job
        self._model = model
        self._bytes_of = cache(partial(token_bytes, tokenizer))

    @abstractmethod
    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json: ...

    def start(self) -> Events:
        return ()

    @abstractmethod
    def add(self, delta: Delta) -> Events: ...

    @abstractmethod
    def keep_alive(self) -> Events:
        """Return something that clients skip, and that resets their timeouts."""

    @abstractmethod
    def finish(self, usage: Usage) -> Events: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Events: ...

    def _token_text(self, token: int) -> str:
        """A token that holds a part of a character is named by its bytes, as OpenAI does."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))

    def _logprob_entry(self, chosen: Logprob) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._token_text(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        return entry(chosen.token, chosen.logprob) | {"top_logprobs": [entry(*pair) for pair in chosen.top]}


def event(data: Json) -> str:
    """Return a server-sent event, named by its type if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
