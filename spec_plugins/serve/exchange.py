"""One request, from its body to the last byte of its reply. Whatever it is doing stops as soon as its client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.preparation import Preparer
from spec_plugins.serve.protocol import ApiError, ChatRequest, CompletionRequest
from spec_plugins.serve.replies import ChatReply, CompletionReply, Reply
from spec_plugins.serve.schema_trial import SchemaTrials
from spec_plugins.serve.worker import EngineWorker

T = TypeVar("T")

_THREADS = 4  # for parsing, rendering and tokenizing
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Quota:
    """Counts the use of a limited resource of the server. Only the HTTP thread uses it."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self._unit = unit
        self._used = 0

    @contextmanager
    def held(self, count: int) -> Iterator[None]:
        if self._used + count > self.limit:
            message = f"The server takes {self.limit} {self._unit} at a time, and has {self._used}. Try again."
            raise ApiError(message, status=429, code="queue_full")
        self._used += count
        try:
            yield
        finally:
            self._used -= count


@dataclass(frozen=True)
class Backend:
    """What all exchanges share."""

    name: str  # of the model
    tokenizer: Any
    preparer: Preparer
    worker: EngineWorker
    choices: Quota  # each counts from before it is prepared until its client has read it
    trials: SchemaTrials = field(default_factory=SchemaTrials)
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_THREADS, "preparation"))
    slow_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "slow schemas"))

    async def in_thread(self, function: Callable[..., T], *arguments: Any, is_slow: bool = False) -> T:
        threads = self.slow_thread if is_slow else self.threads
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)


class Exchange(Response):
    def __init__(self, backend: Backend, body: ChatRequest | CompletionRequest, cache_scope: Hashable) -> None:
        super().__init__()
        self._backend = backend
        self._body = body
        self._cache_scope = cache_scope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        count = self._body.num_choices
        quota = self._backend.choices
        if count > quota.limit:
            raise ApiError(f"The server takes {quota.limit} choices at a time, and this asks for {count}.", "n")
        with quota.held(count):
            answering = asyncio.create_task(self._answer(send))
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
        with suppress(asyncio.CancelledError):
            await answering

    async def _answer(self, send: Send) -> None:
        backend = self._backend
        body = self._body
        schemas = backend.preparer.schemas(body)
        is_slow = schemas is not None and await backend.trials.check(schemas, self._cache_scope)
        choices = await backend.in_thread(backend.preparer.choices, body, schemas, self._cache_scope, is_slow=is_slow)
        form = ChatReply if isinstance(body, ChatRequest) else CompletionReply
        reply = form(backend.name, backend.tokenizer, choices, body.n)
        with _running(backend.worker, choices) as deltas:
            if body.stream:
                await self._stream(reply, deltas, send)
            else:
                await self._send_whole(reply, deltas, send)
        await send({"type": "http.response.body"})  # this waits until the client has read the rest

    async def _stream(self, reply: Reply, deltas: AsyncIterator[Delta], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for delta in deltas:
                await send(_event(json.dumps(reply.chunk(delta))))
                await asyncio.sleep(0)  # a backlog of deltas must not keep the other clients waiting
            if self._body.stream_options.include_usage:
                await send(_event(json.dumps(reply.usage_chunk())))
        except ApiError as error:
            await send(_event(json.dumps(error.body())))
        await send(_event("[DONE]"))

    async def _send_whole(self, reply: Reply, deltas: AsyncIterator[Delta], send: Send) -> None:
        gathered = [delta async for delta in deltas]
        text = await self._backend.in_thread(lambda: json.dumps(reply.whole(gathered)).encode())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text, "more_body": True})


@contextmanager
def _running(worker: EngineWorker, choices: Sequence[Choice]) -> Iterator[AsyncIterator[Delta]]:
    """Run `choices`, and yield their deltas. The queue is unbounded, so a slow reader never holds the engine up."""
    queue = asyncio.Queue[Delta | Exception | None]()  # None ends a choice
    loop = asyncio.get_running_loop()

    def put(item: Delta | Exception | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(queue.put_nowait, item)

    async def deltas() -> AsyncIterator[Delta]:
        for _ in choices:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item

    for choice in choices:
        choice.send = put
    worker.submit(choices)
    try:
        yield deltas()
    finally:
        worker.abort(choices)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: str) -> dict[str, Any]:
    return {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True}
