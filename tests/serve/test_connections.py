"""Clients that send nothing or read nothing, against the real HTTP server on a loopback port, with short limits."""

import json
import socket
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest
from helpers import tiny
from serving import byte_tokenizer, local_server

from spec_plugins.serve import connections

pytestmark = pytest.mark.slow

LARGE = {
    "model": "m",
    "messages": [{"role": "user", "content": "a"}],
    "max_tokens": 120,
    "n": 2,
    "logprobs": True,
    "top_logprobs": 20,
}
LARGE["logit_bias"] = {"0": -100}


@pytest.fixture
def address(monkeypatch):
    """The server has room for two choices, and small socket buffers."""
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.02)
    with local_server(tiny(vocab_size=257), byte_tokenizer(), max_queue=0) as server:
        yield server.address


def post(address, body, route="chat/completions"):
    connection = HTTPConnection(*address, timeout=60)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(address)
    connection.request("POST", f"/v1/{route}", json.dumps(body))
    return closing(connection)


def status(address):
    with post(address, {"prompt": "a", "max_tokens": 1}, "completions") as connection:
        return connection.getresponse().status


def wait_until_closed(client):
    """Raises TimeoutError if the server keeps the connection."""
    client.settimeout(60)
    with suppress(ConnectionResetError):
        while client.recv(1 << 16):
            pass


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"]
)
def test_a_request_that_never_becomes_whole_is_closed_and_a_long_answer_is_not(address, monkeypatch, sent):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.3)
    with socket.create_connection(address) as client, post(address, LARGE | {"max_tokens": 300}) as served:
        client.sendall(sent)
        wait_until_closed(client)
        assert len(json.load(served.getresponse())["choices"]) == 2


def test_past_the_limit_the_connection_that_has_idled_longest_gives_way(address, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 600)
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(address)) for _ in range(12)]
        assert status(address) == 200
        for client in clients[:9]:
            wait_until_closed(client)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_counts_against_the_queue_until_it_is_dropped(address, monkeypatch, stream):
    def num_finished():
        with closing(HTTPConnection(*address)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().count(b'finished_total{reason="length"} 2')

    with post(address, LARGE | {"stream": stream}) as unread:
        unread.sock.recv(1)
        while not num_finished():
            time.sleep(0.02)
        assert status(address) == 429
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
        assert any(time.sleep(0.05) or status(address) == 200 for _ in range(1000))
