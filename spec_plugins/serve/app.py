"""The HTTP routes."""

import json
import time
from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from spec_plugins.serve import protocol
from spec_plugins.serve.access import Access, scope_of
from spec_plugins.serve.exchange import Backend, Exchange, Quota
from spec_plugins.serve.protocol import MAX_BODY_BYTES, ApiError, ChatRequest, CompletionRequest

_CLIENT_LEFT = 499
_MAX_UNPARSED_BYTES = 64 * MAX_BODY_BYTES  # of all the bodies that are arriving


def build_app(backend: Backend, access: Access) -> FastAPI:
    """Every route but /health needs an API key, if there are any."""
    card = {"id": backend.name, "object": "model", "created": int(time.time()), "owned_by": "spec-plugins"}
    unparsed_bytes = Quota(_MAX_UNPARSED_BYTES, "bytes of requests")

    async def check_client(request: Request) -> None:
        access.check_browser(request.headers)
        request.state.key_number = access.key_number(request.headers)

    def check_model(model: str | None) -> None:
        if model not in (None, backend.name):
            raise ApiError(f"This server has only the model {backend.name!r}.", "model", 404, "model_not_found")

    async def answer(request: Request, kind: Any) -> Response:
        too_large = ApiError(f"The body may have at most {MAX_BODY_BYTES} bytes.", status=413, code="request_too_large")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        text = bytearray()
        with ExitStack() as stack:
            async for part in request.stream():
                stack.enter_context(unparsed_bytes.held(max(len(part), 1024)))  # the count itself takes memory
                text += part
                if len(text) > MAX_BODY_BYTES:
                    raise too_large
            body = await backend.in_thread(protocol.parse, kind, text)
        check_model(body.model)
        return Exchange(backend, body, scope_of(request.state.key_number, body))

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(check_client)])

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatRequest)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionRequest)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return _json(card)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(backend.worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health(request: Request) -> Response:
        access.check_browser(request.headers)
        backend.worker.check_is_running()
        return _json({"status": "ok"})

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed.", status=_CLIENT_LEFT if isinstance(error, ClientDisconnect) else 500)
    return _json(error.body(), error.status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, {"Retry-After": "1"} if status == 429 else None, "application/json")
