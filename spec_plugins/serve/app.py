"""The HTTP routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spec_plugins.serve import protocol
from spec_plugins.serve.choice import Choice, Delta
from spec_plugins.serve.preparation import Preparer
from spec_plugins.serve.protocol import MAX_BODY_BYTES, ApiError, ChatRequest, CompletionRequest
from spec_plugins.serve.replies import ChatReply, CompletionReply, Reply
from spec_plugins.serve.worker import EngineWorker

_CLIENT_LEFT = 499


def build_app(name: str, tokenizer: Any, preparer: Preparer, worker: EngineWorker, api_key: str | None) -> FastAPI:
    """`name` is the model's. Every route but /health needs the `api_key`, if there is one."""
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "spec-plugins"}

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")

    def check_model(model: str | None) -> None:
        if model not in (None, name):
            raise ApiError(f"This server has only the model {name!r}.", "model", 404, "model_not_found")

    async def answer(
        request: Request, kind: Any, prepare: Callable[[Any], list[Choice]], form: type[Reply]
    ) -> Response:
        body = await run_in_threadpool(protocol.parse, kind, await _body(request))
        check_model(body.model)
        worker.check_capacity(body.n)  # before the work of preparing it
        choices = await run_in_threadpool(prepare, body)
        reply, exchange = form(name, tokenizer, choices, body.n), _Exchange(request, worker, choices)
        if body.stream:
            events = _events(exchange.deltas(), reply, bool(body.stream_options.include_usage))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        return _json(await run_in_threadpool(reply.whole, [delta async for delta in exchange.deltas()]))

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_key)])

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatRequest, preparer.chat, ChatReply)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionRequest, preparer.completion, CompletionReply)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return _json(card)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        worker.check_capacity(0)
        return _json({"status": "ok"})

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Exchange:
    """Runs a request's choices, and aborts them as soon as its client leaves."""

    def __init__(self, request: Request, worker: EngineWorker, choices: Sequence[Choice]) -> None:
        self._worker, self._choices = worker, choices
        # It has no bound but the answer's length, so a slow reader never holds the engine up. None ends a choice.
        self._queue = queue = asyncio.Queue[Delta | Exception | None]()
        loop = asyncio.get_running_loop()

        def send(item: Delta | Exception | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, item)

        for choice in choices:
            choice.send = send
        worker.submit(choices)
        self._watcher = asyncio.create_task(self._watch(request))

    async def deltas(self) -> AsyncIterator[Delta]:
        try:
            for _ in self._choices:
                while (item := await self._queue.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            self._watcher.cancel()
            self._worker.abort(self._choices)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._queue.put_nowait(ApiError("The client has left.", status=_CLIENT_LEFT))
        self._worker.abort(self._choices)


async def _events(deltas: AsyncIterator[Delta], reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for delta in deltas:
            yield _event(reply.chunk(delta))
        if with_usage:
            yield _event(reply.usage_chunk())
    except ApiError as error:
        yield _event(error.body())
    yield "data: [DONE]\n\n"


async def _body(request: Request) -> bytes:
    too_large = ApiError(f"The body may have at most {MAX_BODY_BYTES} bytes.", status=413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed.", status=_CLIENT_LEFT if isinstance(error, ClientDisconnect) else 500)
    return _json(error.body(), error.status)


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, {"Retry-After": "1"} if status == 429 else None, "application/json")
