"""The routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hwspec import __version__
from hwspec.errors import EngineDeadError, InvalidInputError
from hwspec.server.adapters.messages_request import CountTokensRequest, MessagesRequest
from hwspec.server.adapters.responses_request import ResponsesRequest
from hwspec.server.body import Body
from hwspec.server.errors import ANTHROPIC_PATH, ApiError
from hwspec.server.exchange import Recorder
from hwspec.server.gate import Call, Gate
from hwspec.server.metrics import ResponseCounts, Scraper
from hwspec.server.options import ServerOptions
from hwspec.server.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, Generation, TokenizeRequest
from hwspec.server.service import Service

UNKNOWN_ROUTE = "other"
SCHEMA_REFERENCE = "#/components/schemas/{model}"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the format that every Prometheus reads


@dataclass
class Status:
    """Whether the server is loading, serving or stopping. The main thread sets it, and the event loop reads it."""

    service: Service | None = None  # None while the model loads
    deadline: float | None = None  # by `time.monotonic`, for open requests to end; set at shutdown

    def check_open(self, path: str) -> None:
        if self.service is None:
            raise ApiError(503, "the model is loading", code="loading", headers={"Retry-After": "5"})
        if self.deadline is not None and path != "/metrics":
            raise ApiError(503, "the server is shutting down", code="shutting_down", headers={"Connection": "close"})


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Error


class AnthropicError(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: str
    error: AnthropicError


_ANTHROPIC_ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": AnthropicErrorBody} for status in ("4XX", "5XX")
}


class _Sent(Response):
    """A response that is made while it is sent, so that one `finally` covers a request from queueing to its end."""

    def __init__(self, respond: Callable[[Call, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(Call.of(scope), send)


def make_app(status: Status, options: ServerOptions, *, is_loopback: bool) -> ASGIApp:
    """A request passes `Recorder`, CORS and `Gate`, in this order, before it reaches its route."""
    counts = ResponseCounts(options.names[0])
    api = _make_api(status, counts)
    routes = [route for route in api.routes if isinstance(route, Route)]
    counts.start_at_zero([*(route.path_format for route in routes), UNKNOWN_ROUTE])

    def route_of(path: str) -> str:
        return next((route.path_format for route in routes if route.path_regex.match(path)), UNKNOWN_ROUTE)

    with_body = {route.path for route in routes if "POST" in (route.methods or ())}
    app: ASGIApp = Gate(api, options, is_loopback=is_loopback, paths_with_body=with_body, check_open=status.check_open)
    if options.allowed_origins:  # outside the gate, since a browser's preflight request has no key
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return Recorder(app, route_of, counts, options.access_log)


def _make_api(status: Status, counts: ResponseCounts) -> FastAPI:
    app = FastAPI(
        title="hwspec",
        version=__version__,
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
        exception_handlers=dict.fromkeys(
            (ApiError, InvalidInputError, EngineDeadError, HTTPException, Exception), _refuse
        ),
        # Telemetry can leak prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    scraper = Scraper()

    def service() -> Service:
        assert status.service is not None  # otherwise `Gate` would have answered 503
        return status.service

    def card(name: str) -> dict[str, Any]:
        length, created = service().llm.describe().max_model_len, service().created
        return {"id": name, "object": "model", "created": created, "owned_by": "hwspec", "max_model_len": length}

    @app.post("/v1/completions", openapi_extra=_schema_of_route(CompletionRequest))
    async def completions() -> Response:
        """Continue one prompt or several."""
        return _Sent(partial(service().generate, CompletionRequest))

    @app.post("/v1/chat/completions", openapi_extra=_schema_of_route(ChatRequest))
    async def chat_completions() -> Response:
        """Answer a conversation."""
        return _Sent(partial(service().generate, ChatRequest))

    @app.post("/v1/responses", openapi_extra=_schema_of_route(ResponsesRequest))
    async def responses() -> Response:
        """Answer a conversation, in OpenAI's Responses API. Nothing is stored."""
        return _Sent(partial(service().generate, ResponsesRequest))

    @app.post(ANTHROPIC_PATH, openapi_extra=_schema_of_route(MessagesRequest), responses=_ANTHROPIC_ERRORS)
    async def messages() -> Response:
        """Answer a conversation, in Anthropic's Messages API."""
        return _Sent(partial(service().generate, MessagesRequest))

    @app.post(
        f"{ANTHROPIC_PATH}/count_tokens",
        openapi_extra=_schema_of_route(CountTokensRequest),
        responses=_ANTHROPIC_ERRORS,
    )
    async def count_tokens() -> Response:
        """The number of tokens that a conversation has as a prompt."""
        return _Sent(partial(service().convert, CountTokensRequest))

    @app.post("/tokenize", openapi_extra=_schema_of_route(TokenizeRequest))
    async def tokenize() -> Response:
        """The token ids of a prompt or a conversation."""
        return _Sent(partial(service().convert, TokenizeRequest))

    @app.post("/detokenize", openapi_extra=_schema_of_route(DetokenizeRequest))
    async def detokenize() -> Response:
        """The text of token ids."""
        return _Sent(partial(service().convert, DetokenizeRequest))

    @app.get("/version")
    async def version() -> dict[str, str]:
        """hwspec's version."""
        return {"version": __version__}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """List the names of the served model."""
        return {"object": "list", "data": [card(name) for name in service().names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        """Describe the served model."""
        return card(service().check_model(name))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_class=Response)
    async def health() -> Response:
        """200 if every rank can take a step, and otherwise 503."""
        await service().check_health()
        return Response()

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Metrics for Prometheus."""
        text = await scraper.scrape(service().metrics.registry, counts.counter)
        return Response(text, media_type=CONTENT_TYPE)

    kinds = (
        CompletionRequest,
        ChatRequest,
        ResponsesRequest,
        MessagesRequest,
        CountTokensRequest,
        TokenizeRequest,
        DetokenizeRequest,
    )
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=SCHEMA_REFERENCE)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]  # FastAPI keeps this dict, and serves it
    return app


def _schema_of_route(kind: type[Body]) -> dict[str, Any]:
    """The body's schema, given by hand: as a route parameter, FastAPI would parse the body on the event loop."""
    body = {"schema": {"$ref": SCHEMA_REFERENCE.format(model=kind.__name__)}}
    return {
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {"200": {"content": {"text/event-stream": {}}}}
        if issubclass(kind, Generation | ResponsesRequest | MessagesRequest)
        else {},
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response(request.scope["path"])
