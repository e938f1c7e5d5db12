"""The routes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hwspec import __version__
from hwspec.errors import EngineDeadError, InvalidInputError
from hwspec.server.errors import ApiError
from hwspec.server.gate import Gate
from hwspec.server.protocol import ChatRequest, CompletionRequest, Generation, explain
from hwspec.server.service import Service

CHAT_PATH = "/v1/chat/completions"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the format that every Prometheus reads


@dataclass
class Status:
    """Where the server is in its life. The main thread sets it, and the event loop reads it."""

    service: Service | None = None  # None while the model loads
    deadline: float | None = None  # by `time.monotonic`, for the open requests, once the server is told to stop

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


class _Generated(Response):
    """Generates while it is sent, so that one `finally` covers a request from its place in the queue to its end."""

    def __init__(self, service: Service, body: Generation, size: int) -> None:
        super().__init__()
        self._service, self._body, self._size = service, body, size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := await self._service.respond(self._body, self._size, send):
            await response(scope, receive, send)


def make_app(status: Status, *, api_key: str | None, is_loopback: bool) -> FastAPI:
    app = FastAPI(
        title="hwspec",
        version=__version__,
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
        exception_handlers=dict.fromkeys(
            (ApiError, InvalidInputError, EngineDeadError, RequestValidationError, HTTPException, Exception), _refuse
        ),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},  # it can carry prompts
    )
    app.add_middleware(Gate, api_key=api_key, is_loopback=is_loopback, check_open=status.check_open)
    streamable: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

    def service() -> Service:
        assert status.service is not None  # or the gate would have answered
        return status.service

    def card(name: str) -> dict[str, Any]:
        length, created = service().llm.describe().max_model_len, service().created
        return {"id": name, "object": "model", "created": created, "owned_by": "hwspec", "max_model_len": length}

    @app.post("/v1/completions", responses=streamable)
    async def completions(body: CompletionRequest, request: Request) -> Response:
        """Continue one prompt or several."""
        return _Generated(service(), body, len(await request.body()))

    @app.post(CHAT_PATH, responses=streamable)
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        """Answer a conversation."""
        return _Generated(service(), body, len(await request.body()))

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
        return Response(generate_latest(service().metrics.registry), media_type=CONTENT_TYPE)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        kind = ChatRequest if request.scope["path"] == CHAT_PATH else CompletionRequest
        error = explain(kind, error.body, error.errors()[0])
    elif isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']}"
        message = f"the body is not valid JSON: {error.__cause__}" if error.status_code == 400 else error.detail
        error = ApiError(error.status_code, f"{route}: {message}", headers=error.headers)
    return ApiError.of(error).response()
