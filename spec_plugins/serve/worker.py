"""The engine's loop. The HTTP thread sends it choices and aborts, and it never waits for a client."""

import logging
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from spec_plugins.engine.core import Engine
from spec_plugins.engine.standalone import RequestFactory
from spec_plugins.errors import describe
from spec_plugins.request import Request
from spec_plugins.serve.choice import Choice
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.metrics import Metrics
from spec_plugins.target.sharded import ShardedTarget

OpenEngine = Callable[[], AbstractContextManager[tuple[Engine, RequestFactory]]]

_IDLE_SECONDS = 10.0  # between two signs of life to a sharded target's workers
_logger = logging.getLogger("spec_plugins.serve")


class EngineWorker:
    def __init__(self, open_engine: OpenEngine) -> None:
        self.metrics = Metrics()
        self._open_engine = open_engine
        self._inbox: queue.SimpleQueue[Callable[[Engine], None] | None] = queue.SimpleQueue()
        self._choices: dict[Request, Choice] = {}  # from their submission to their end
        self._lock = threading.Lock()
        self._has_stopped = False

    def check_is_running(self) -> None:
        if self._has_stopped:
            raise ApiError("The engine has stopped.", status=503)

    def submit(self, choices: Sequence[Choice]) -> None:
        with self._lock:
            self.check_is_running()
            self._choices |= {choice.request: choice for choice in choices}
        self._inbox.put(partial(self._add, choices))

    def abort(self, choices: Sequence[Choice]) -> None:
        self._inbox.put(partial(self._abort, choices))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, on_ready: Callable[[RequestFactory], None]) -> None:
        """Serve until `stop`. Call it on the thread that loaded the model: another would get a second OpenMP pool."""
        try:
            goes_on = self._serve(on_ready)
            while goes_on:
                goes_on = self._serve(None)
        finally:
            with self._lock:
                self._has_stopped = True
            for request in list(self._choices):
                self._end(request, ApiError("The engine has stopped.", status=503))

    def _serve(self, on_ready: Callable[[RequestFactory], None] | None) -> bool:
        """Run one engine. Return True if a round has failed, and a new engine is to take the waiting requests."""
        with self._open_engine() as (engine, make_request):
            self.metrics.stats = engine.stats
            reported = set[str]()
            if on_ready:
                on_ready(make_request)
            try:
                while self._read_inbox(engine):
                    for request in engine.step():
                        self._end(request, request.error)
                    for failure in set(engine.proposer.failures) - reported:
                        _logger.warning(failure)
                        reported.add(failure)
                return False
            except Exception as error:
                if isinstance(engine.target, ShardedTarget):
                    raise
                waiting = [self._choices[request] for request in engine.scheduler.waiting]
                engine.scheduler.waiting.clear()
                self._inbox.put(partial(self._add, waiting))
                for request in [request for request in list(self._choices) if request.slot >= 0]:
                    self._end(request, error)
                return True

    def _read_inbox(self, engine: Engine) -> bool:
        """Carry out what has come, and wait while there is no work. Return False once the worker is closed."""
        while not (self._inbox.empty() and engine.has_unfinished_requests):
            self._note_load(engine)
            try:
                if (command := self._inbox.get(timeout=_IDLE_SECONDS)) is None:
                    return False
                command(engine)
            except queue.Empty:
                if isinstance(engine.target, ShardedTarget):
                    engine.target.flush()
        self._note_load(engine)
        return True

    def _note_load(self, engine: Engine) -> None:
        self.metrics.running.set(len(engine.scheduler.admitted))
        self.metrics.waiting.set(len(engine.scheduler.waiting))
        self.metrics.num_preemptions = engine.scheduler.num_preemptions
        pool = engine.pool
        for state, nbytes in (("used", pool.used_bytes), ("cached", pool.idle_bytes), ("limit", pool.capacity)):
            self.metrics.kv_cache.labels(state).set(nbytes)

    def _add(self, choices: Sequence[Choice], engine: Engine) -> None:
        for choice in choices:
            if choice.request in self._choices:
                engine.add(choice.request)

    def _abort(self, choices: Sequence[Choice], engine: Engine) -> None:
        for choice in choices:
            if choice.request in self._choices:
                engine.abort(choice.request)
                self._end(choice.request, None)

    def _end(self, request: Request, error: Exception | None) -> None:
        if error is not None:
            request.finish_reason = "error"
            _logger.error("A request failed.", exc_info=error)
            traceback.clear_frames(error.__traceback__)  # they may hold a pass's tensors
            error = (
                error if isinstance(error, ApiError) else ApiError(f"Decoding failed ({describe(error)}).", status=500)
            )
        with self._lock:
            choice = self._choices.pop(request)
        request.on_token = None  # it refers back to the choice, and a cycle would wait for the garbage collector
        self.metrics.note_end(choice)
        choice.send(error or choice.usage())
