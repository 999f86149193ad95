"""Close the connections that hold the server's resources and do nothing: uvicorn lets them stay for good."""

import socket
import sys
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1024
REQUEST_SECONDS = 10.0  # to send a request, plus a second for each `REQUEST_BYTES_A_SECOND` received
REQUEST_BYTES_A_SECOND = 32 << 10
STALL_SECONDS = 30.0  # for which a client whose socket is full may read nothing

_CHECK_SECONDS = 1.0
_ACCEPTED_AT_ONCE = 16  # asyncio accepts this many before any protocol can refuse one
_SPARE_DESCRIPTORS = 128


class WatchedConnection(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.waiting_since = self._read_at = time.monotonic()
        self._request_bytes = 0
        self._unsent_bytes = 0
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        if len(self.connections) > _max_connections():
            self._close_longest_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._request_bytes += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.waiting_since = time.monotonic()
        self._request_bytes = 0
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    @property
    def awaits_request(self) -> bool:
        """Whether the next move is the client's: no request is whole, and no reply is on its way."""
        is_serving = self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)
        return not (is_serving or self.transport.get_write_buffer_size() or self.transport.is_closing())

    def _check(self) -> None:
        now = time.monotonic()
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes < self._unsent_bytes:
            self._read_at = now
        self._unsent_bytes = unsent_bytes
        deadline = self.waiting_since + REQUEST_SECONDS + self._request_bytes / REQUEST_BYTES_A_SECOND
        if now > self._read_at + STALL_SECONDS or (self.awaits_request and now > deadline):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)

    def _close_longest_waiting(self) -> None:
        """Close the connection that has awaited a request longest: this new one, if all others are being served."""
        waiting = [peer for peer in self.connections if isinstance(peer, WatchedConnection) and peer.awaits_request]
        min(waiting, key=lambda connection: connection.waiting_since, default=self).transport.abort()


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, grace_seconds: int) -> None:
        settings: dict[str, Any] = {"http": WatchedConnection, "ws": "none", "backlog": _ACCEPTED_AT_ONCE}
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=grace_seconds, **settings))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(MAX_CONNECTIONS)  # asyncio has cut the system's queue to what it accepts at once


def _max_connections() -> int:
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(descriptors // 4, descriptors - _SPARE_DESCRIPTORS))
