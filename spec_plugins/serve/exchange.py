"""One request, from its task to the last byte of its reply. Whatever it is doing stops as soon as its client leaves."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Hashable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from spec_plugins.serve.backend import Backend
from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.preparation import Job
from spec_plugins.serve.reply import Events, Reply
from spec_plugins.serve.request_log import Progress
from spec_plugins.serve.task import Body, Task
from spec_plugins.serve.usage import Usage

KEEP_ALIVE_SECONDS = 2.0  # a stream that has sent nothing for so long sends a keep-alive within as long again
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
            preparer.job, task, schemas, self._cache_scope, is_slow=is_slow or task.has_images
        )
        first_choices = await backend.in_thread(preparer.choices, job, 0)
        backend.worker.check_is_running()
        reply = self._form(self._body, job, self._body.model or backend.names[0], preparer.encoder.tokenizer)
        async with aclosing(self._deltas(job, first_choices)) as deltas:
            if self._body.stream:
                await self._stream(reply, deltas, send)
            else:
                await self._send_whole(reply, deltas, send)
        await send({"type": "http.response.body"})  # this waits until the client has read the rest

    async def _stream(self, reply: Reply[Any], deltas: AsyncIterator[Delta | None], send: Send) -> None:
        async def write(events: Events) -> bool:
            if text := "".join(events):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            return bool(text)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(reply.start())
        has_written = False  # since the last tick
        try:
            async for delta in deltas:
                if delta is None:
                    await write(() if has_written else reply.keep_alive())
                    has_written = False
                else:
                    has_written |= await write(reply.add(delta))
                await asyncio.sleep(0)  # a backlog of deltas must not keep the other clients waiting
            await write(reply.finish(self._progress.usage))
        except ApiError as error:
            self._progress.outcome = str(error.status)
            await write(reply.fail(error))

    async def _send_whole(self, reply: Reply[Any], deltas: AsyncIterator[Delta | None], send: Send) -> None:
        gathered = [delta async for delta in deltas if delta]
        text = await self._backend.in_thread(lambda: json.dumps(reply.whole(gathered, self._progress.usage)).encode())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text, "more_body": True})

    async def _deltas(self, job: Job, first_choices: list[Choice]) -> AsyncGenerator[Delta | None, None]:
        """Run the job. Yield its deltas, and None at each tick of the clock."""
        backend = self._backend
        progress = self._progress
        mailbox = _Mailbox()
        running: dict[int, Choice] = {}  # by index
        next_row = 0
        try:
            while running or next_row < len(job.prompts):
                if next_row < len(job.prompts) and len(running) + job.task.n <= self._window:
                    choices = (
                        await backend.in_thread(backend.preparer.choices, job, next_row) if next_row else first_choices
                    )
                    next_row += 1
                    running |= {choice.index: mailbox.subscribed(choice) for choice in choices}
                    backend.worker.submit(choices)
                    continue
                index, item = await mailbox.queue.get()
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, Usage):
                    progress.usage += item
                    del running[index]
                else:
                    if item and progress.first_token_at is None:
                        progress.first_token_at = time.monotonic()
                    yield item
            progress.outcome = "200"
        finally:
            mailbox.close()
            backend.worker.abort(list(running.values()))


class _Mailbox:
    """Brings what the engine's thread sends to the event loop. It is unbounded, so the engine waits for no reader."""

    def __init__(self) -> None:
        self.queue = asyncio.Queue[tuple[int, Delta | Usage | Exception | None]]()  # with its choice's index
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)

    def subscribed(self, choice: Choice) -> Choice:
        choice.send = partial(self._put, choice.index)
        return choice

    def close(self) -> None:
        self._timer.cancel()

    def _put(self, index: int, item: Delta | Usage | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.queue.put_nowait, (index, item))

    def _tick(self) -> None:
        self.queue.put_nowait((-1, None))
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
