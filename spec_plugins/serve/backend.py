"""What all requests share. Only the HTTP thread uses it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.preparation import Preparer
from spec_plugins.serve.request_log import RequestLog
from spec_plugins.serve.schema_trial import SchemaTrials
from spec_plugins.serve.worker import EngineWorker

T = TypeVar("T")

_THREADS = 4  # for parsing, rendering and tokenizing


class Quota:
    """Counts the use of a limited resource of the server."""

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
    names: Sequence[str]  # that the model answers to
    preparer: Preparer
    worker: EngineWorker
    max_num_seqs: int
    choices: Quota  # each counts from before it is prepared until its client has read it
    log: RequestLog = field(default_factory=RequestLog)
    trials: SchemaTrials = field(default_factory=SchemaTrials)
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_THREADS, "preparation"))
    slow_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "slow preparation"))

    async def in_thread(
        self, function: Callable[..., T], *arguments: Any, is_slow: bool = False, has_images: bool = False
    ) -> T:
        """What `is_slow` has a queue of its own, so that it holds up no other request."""
        threads = self.slow_thread if is_slow else self.threads
        work = partial(_in_passing_thread, function) if has_images else function
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def _in_passing_thread(function: Callable[..., T], *arguments: Any) -> T:
    """A thread that has run PyTorch keeps an OpenMP pool until it ends, and a second pool slows the engine's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
