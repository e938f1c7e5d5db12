"""The routes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hwspec import __version__
from hwspec.errors import EngineDeadError, InvalidInputError
from hwspec.server.errors import ApiError
from hwspec.server.gate import Gate
from hwspec.server.protocol import ChatRequest, CompletionRequest, Generation
from hwspec.server.service import Service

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


class _Generated(Response):
    """A response that generates while it is sent, so that one `finally` covers a request from queueing to its end."""

    def __init__(self, service: Service, kind: type[Generation], data: bytes) -> None:
        super().__init__()
        self._service, self._kind, self._data = service, kind, data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := await self._service.respond(self._kind, self._data, send):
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
            (ApiError, InvalidInputError, EngineDeadError, HTTPException, Exception), _refuse
        ),
        # Telemetry can leak prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Gate, api_key=api_key, is_loopback=is_loopback, check_open=status.check_open)

    def service() -> Service:
        assert status.service is not None  # otherwise `Gate` would have answered 503
        return status.service

    def card(name: str) -> dict[str, Any]:
        length, created = service().llm.describe().max_model_len, service().created
        return {"id": name, "object": "model", "created": created, "owned_by": "hwspec", "max_model_len": length}

    @app.post("/v1/completions", openapi_extra=_schema_of_route(CompletionRequest))
    async def completions(request: Request) -> Response:
        """Continue one prompt or several."""
        return _Generated(service(), CompletionRequest, await request.body())

    @app.post("/v1/chat/completions", openapi_extra=_schema_of_route(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation."""
        return _Generated(service(), ChatRequest, await request.body())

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

    _, schemas = models_json_schema(
        [(CompletionRequest, "validation"), (ChatRequest, "validation")], ref_template=SCHEMA_REFERENCE
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]  # FastAPI keeps this dict, and serves it
    return app


def _schema_of_route(kind: type[Generation]) -> dict[str, Any]:
    """The body's schema, given by hand: as a route parameter, FastAPI would parse the body on the event loop."""
    body = {"schema": {"$ref": SCHEMA_REFERENCE.format(model=kind.__name__)}}
    return {
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {"200": {"content": {"text/event-stream": {}}}},
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.of(error).response()
