"""One request, from its task to the last byte of its reply. Whatever it is doing stops as soon as its client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Hashable
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from spec_plugins.serve.backend import Backend
from spec_plugins.serve.choice import Delta
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.reply import Events, Reply
from spec_plugins.serve.request_log import Progress
from spec_plugins.serve.running import Tick, run_job
from spec_plugins.serve.task import Body, Task

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    def __init__(
        self, backend: Backend, body: Body, task: Task, form: type[Reply[Any]], scope: Hashable, progress: Progress
    ) -> None:
        super().__init__()
        self._backend = backend
        self._body = body
        self._task = task
        self._form = form
        self._cache_scope = scope
        self._progress = progress
        # The engine has so many of its choices at a time. Further prompts wait for those to end.
        self._window = min(task.num_choices, max(task.n, backend.max_num_seqs))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        quota = self._backend.choices
        if self._window > quota.limit:
            raise ApiError(f"The server takes {quota.limit} choices at a time, and this asks for {self._window}.", "n")
        with quota.held(self._window):
            answering = asyncio.create_task(self._answer(send))
            leaving = asyncio.create_task(_disconnection(receive))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
        with suppress(asyncio.CancelledError):
            await answering
        self._backend.log.note(self._progress)

    async def _answer(self, send: Send) -> None:
        backend = self._backend
        preparer = backend.preparer
        task = self._task
        schemas = preparer.schemas(task)
        is_slow = schemas is not None and await backend.trials.check(schemas, self._cache_scope)
        job = await backend.in_thread(
            preparer.job, task, schemas, self._cache_scope, is_slow=is_slow, has_images=task.has_images
        )
        first_choices = await backend.in_thread(preparer.choices, job, 0)
        backend.worker.check_is_running()
        reply = self._form(self._body, job, self._body.model or backend.names[0], preparer.encoder.tokenizer)
        async with aclosing(run_job(backend, job, first_choices, self._window, self._progress)) as deltas:
            if self._body.stream:
                await self._stream(reply, deltas, send)
            else:
                await self._send_whole(reply, deltas, send)
        await send({"type": "http.response.body"})  # this waits until the client has read the rest

    async def _stream(self, reply: Reply[Any], deltas: AsyncIterator[Delta | Tick], send: Send) -> None:
        async def write(events: Events) -> bool:
            if text := "".join(events):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            return bool(text)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(reply.start())
        has_written = False  # since the last tick
        try:
            async for delta in deltas:
                if isinstance(delta, Tick):
                    await write(() if has_written else reply.keep_alive())
                    has_written = False
                else:
                    has_written |= await write(reply.add(delta))
                await asyncio.sleep(0)  # a backlog of deltas must not keep the other clients waiting
            await write(reply.finish(self._progress.usage))
        except ApiError as error:
            self._progress.outcome = str(error.status)
            await write(reply.fail(error))

    async def _send_whole(self, reply: Reply[Any], deltas: AsyncIterator[Delta | Tick], send: Send) -> None:
        gathered = [delta async for delta in deltas if isinstance(delta, Delta)]
        text = await self._backend.in_thread(lambda: json.dumps(reply.whole(gathered, self._progress.usage)).encode())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text, "more_body": True})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
