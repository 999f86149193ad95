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

from spec_plugins.serve import fields, tokens
from spec_plugins.serve.access import Access
from spec_plugins.serve.backend import Backend, Quota
from spec_plugins.serve.completions.reply import ChatReply, CompletionReply
from spec_plugins.serve.completions.request import ChatRequest, CompletionRequest
from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.exchange import Exchange
from spec_plugins.serve.fields import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, Json, Parsed
from spec_plugins.serve.messages.reply import MessageReply, error_body
from spec_plugins.serve.messages.request import CountRequest, MessageRequest
from spec_plugins.serve.reply import Reply
from spec_plugins.serve.request_log import Progress
from spec_plugins.serve.responses.reply import ResponseReply
from spec_plugins.serve.responses.request import ResponseRequest
from spec_plugins.serve.task import Body, Chat

PROTOCOLS: dict[str, tuple[type[Body], type[Reply[Any]]]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/responses": (ResponseRequest, ResponseReply),
    "/v1/messages": (MessageRequest, MessageReply),
}
_CLIENT_LEFT = 499
_MAX_UNPARSED_BYTES = 64 * MAX_BODY_BYTES  # of all the bodies that are arriving


def build_app(backend: Backend, access: Access) -> FastAPI:
    """Every route but /health needs an API key, if there are any."""

    async def check_client(request: Request) -> None:
        if request.method == "POST":
            request.state.progress = Progress(request.url.path)
        access.check_browser(request.headers)
        request.state.api_key = access.key_of(request.headers)

    async def health(request: Request) -> Response:
        access.check_browser(request.headers)
        backend.worker.check_is_running()
        return _json({"status": "ok"})

    routes = _Routes(backend, access)
    guarded = APIRouter(dependencies=[Depends(check_client)])
    for path in PROTOCOLS:
        guarded.post(path)(routes.answer)
    guarded.post("/v1/messages/count_tokens")(routes.count_tokens)
    guarded.post("/tokenize")(routes.tokenize)
    guarded.post("/detokenize")(routes.detokenize)
    guarded.get("/tokenizer_info")(routes.tokenizer_info)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{model:path}")(routes.one_model)
    guarded.get("/metrics")(routes.metrics)

    app = FastAPI(openapi_url=None)
    app.get("/health")(health)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.error)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _Routes:
    def __init__(self, backend: Backend, access: Access) -> None:
        self._backend = backend
        self._access = access
        self._encoder = encoder = backend.preparer.encoder
        self._max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if encoder.images else MAX_BODY_BYTES
        self._unparsed_bytes = Quota(_MAX_UNPARSED_BYTES, "bytes of requests")
        self._started_at = int(time.time())

    async def answer(self, request: Request) -> Response:
        kind, form = PROTOCOLS[request.url.path]
        body = await self._read(request, kind)
        task = await self._backend.in_thread(body.task)
        for warning in task.warnings:
            self._backend.log.warn_once(warning)
        scope = self._access.scope_of(request.state.api_key, body.cache_salt, task.client)
        return Exchange(self._backend, body, task, form, scope, request.state.progress)

    async def count_tokens(self, request: Request) -> Response:
        task = await self._backend.in_thread((await self._read(request, CountRequest)).task)
        assert isinstance(task.source, Chat)
        encoded = await self._backend.in_thread(self._encoder.chat, task.source, has_images=task.has_images)
        return self._logged(request, {"input_tokens": len(encoded.token_ids)})

    async def tokenize(self, request: Request) -> Response:
        body = await self._read(request, tokens.TokenizeRequest)
        has_images = bool(self._encoder.images and body.messages)
        return self._logged(request, await self._backend.in_thread(body.answer, self._encoder, has_images=has_images))

    async def detokenize(self, request: Request) -> Response:
        body = await self._read(request, tokens.DetokenizeRequest)
        return self._logged(request, await self._backend.in_thread(body.answer, self._encoder))

    async def tokenizer_info(self) -> Response:
        return _json(tokens.tokenizer_info(self._encoder))

    async def models(self) -> Response:
        return _json({"object": "list", "data": list(map(self._card, self._backend.names))})

    async def one_model(self, model: str) -> Response:
        self._check_model(model)
        return _json(self._card(model))

    async def metrics(self) -> Response:
        return Response(self._backend.worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def error(self, request: Request, error: Exception) -> Response:
        """Answer in the shape of the route's protocol."""
        if isinstance(error, HTTPException):
            error = ApiError(error.detail, status=error.status_code)
        elif not isinstance(error, ApiError):
            error = ApiError("The server failed.", status=_CLIENT_LEFT if isinstance(error, ClientDisconnect) else 500)
        path = request.url.path
        if path in PROTOCOLS and error.param:
            error.param = PROTOCOLS[path][0].own_names.get(error.param, error.param)
        return self._logged(
            request, error_body(error) if path.startswith("/v1/messages") else error.body(), error.status
        )

    async def _read(self, request: Request, kind: type[Parsed]) -> Parsed:
        limit = self._max_body_bytes
        too_large = ApiError(f"The body may have at most {limit} bytes.", status=413, code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        text = bytearray()
        with ExitStack() as stack:
            async for part in request.stream():
                stack.enter_context(self._unparsed_bytes.held(max(len(part), 1024)))  # the count itself takes memory
                text += part
                if len(text) > limit:
                    raise too_large
            body = await self._backend.in_thread(fields.parse, kind, text)
        self._check_model(getattr(body, "model", None))
        return body

    def _check_model(self, model: str | None) -> None:
        names = self._backend.names
        if model is not None and model not in names:
            message = f"This server has only the model {names[0]!r}. Its flag --served-model-name gives it other names."
            raise ApiError(message, "model", 404, "model_not_found")

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started_at, "owned_by": "spec-plugins"}
        return card | {"max_model_len": self._encoder.max_length}

    def _logged(self, request: Request, value: Json, status: int = 200) -> Response:
        if progress := getattr(request.state, "progress", None):
            progress.outcome = str(status)
            self._backend.log.note(progress)
        return _json(value, status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, {"Retry-After": "1"} if status == 429 else None, "application/json")
