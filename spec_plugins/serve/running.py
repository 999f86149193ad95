"""Run a job on the engine's thread, and bring what it makes to the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from spec_plugins.serve.backend import Backend
from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.preparation import Job
from spec_plugins.serve.request_log import Progress
from spec_plugins.serve.usage import Usage

TICK_SECONDS = 2.0


class Tick:
    """Comes at a steady rate. A stream that has sent nothing between two of them sends a keep-alive."""


class _Ended(NamedTuple):
    choice_index: int
    usage: Usage


async def run_job(
    backend: Backend, job: Job, first_choices: list[Choice], window: int, progress: Progress
) -> AsyncGenerator[Delta | Tick, None]:
    """The engine has `window` choices at a time. The next prompt's are made once there is room for them."""
    preparer = backend.preparer
    if job.task.has_images:
        encoding = asyncio.create_task(
            backend.in_thread(preparer.encode_images, job, first_choices, is_slow=True, has_images=True)
        )
        try:
            while not (await asyncio.wait([encoding], timeout=TICK_SECONDS))[0]:
                yield Tick()
        finally:
            encoding.cancel()
        encoding.result()

    running: dict[int, Choice] = {}  # by index
    next_row = 0
    try:
        with closing(_Mailbox()) as mailbox:
            while running or next_row < len(job.prompts):
                if next_row < len(job.prompts) and len(running) + job.task.n <= window:
                    choices = await backend.in_thread(preparer.choices, job, next_row) if next_row else first_choices
                    next_row += 1
                    running |= {choice.index: mailbox.subscribed(choice) for choice in choices}
                    backend.worker.submit(choices)
                elif isinstance(item := await mailbox.get(), _Ended):
                    progress.usage += item.usage
                    del running[item.choice_index]
                else:
                    if isinstance(item, Delta) and progress.first_token_at is None:
                        progress.first_token_at = time.monotonic()
                    yield item
        progress.outcome = "200"
    finally:
        backend.worker.abort(list(running.values()))


class _Mailbox:
    """It is unbounded, so that the engine waits for no reader."""

    def __init__(self) -> None:
        self._queue = asyncio.Queue[Delta | Tick | _Ended | Exception]()
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)

    def subscribed(self, choice: Choice) -> Choice:
        choice.send = partial(self._put, choice.index)
        return choice

    async def get(self) -> Delta | Tick | _Ended:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self._timer.cancel()

    def _put(self, index: int, item: Delta | Usage | Exception) -> None:
        message = _Ended(index, item) if isinstance(item, Usage) else item
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, message)

    def _tick(self) -> None:
        self._queue.put_nowait(Tick())
        self._timer = self._loop.call_later(TICK_SECONDS, self._tick)
