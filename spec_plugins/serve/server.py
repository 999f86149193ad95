"""Put the server together: the engine on the calling thread, and HTTP on another."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from spec_plugins.engine.standalone import RequestFactory
from spec_plugins.serve.access import Access
from spec_plugins.serve.app import build_app
from spec_plugins.serve.backend import Backend, Quota
from spec_plugins.serve.connections import HttpServer
from spec_plugins.serve.encoding import Encoder
from spec_plugins.serve.images import ImageReader
from spec_plugins.serve.preparation import Preparer
from spec_plugins.serve.worker import EngineWorker, OpenEngine

GRACE_SECONDS = 600  # that running requests get once the server is to exit


@dataclass(frozen=True, kw_only=True)
class Service:
    names: Sequence[str]  # of the model
    tokenizer: Any
    processor: Any = None  # if the model takes images
    open_engine: OpenEngine
    max_num_seqs: int
    max_queue: int
    access: Access

    def run(self, listener: socket.socket, on_ready: Callable[[HttpServer, Backend], None]) -> None:
        """Serve on a bound socket until the `HttpServer` exits."""

        def start(make_request: RequestFactory) -> None:
            quota = Quota(self.max_num_seqs + self.max_queue, "choices")
            backend = Backend(self.names, self._preparer(make_request), worker, self.max_num_seqs, quota)
            server = HttpServer(build_app(backend, self.access), GRACE_SECONDS)
            listener.listen()
            http = stack.enter_context(ThreadPoolExecutor(1, "http")).submit(server.run, [listener])
            http.add_done_callback(lambda _: worker.stop())
            stack.callback(http.result)
            stack.callback(setattr, server, "should_exit", True)
            on_ready(server, backend)

        worker = EngineWorker(self.open_engine)
        with ExitStack() as stack:
            worker.run(start)

    def _preparer(self, make_request: RequestFactory) -> Preparer:
        traits = make_request.traits
        images = None if self.processor is None else ImageReader(self.processor, traits.placeholders)
        encoder = Encoder(self.tokenizer, traits.config.vocab_size, make_request.max_length, images)
        return Preparer(traits.model.generation_config, encoder, make_request)
