"""Failures in the shapes that OpenAI's and Anthropic's clients read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from hwspec.errors import EngineDeadError, InvalidInputError, PromptTooLongError
from hwspec.options import refusal

MAX_MESSAGE_CHARS = 2000  # a message may quote the request
ANTHROPIC_PATH = "/v1/messages"
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large"}


@dataclass(eq=False)
class ApiError(Exception):
    """Ends one request. It is not a `ValueError`, which pydantic would wrap when a validator raises it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @staticmethod
    def of(error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLongError):  # clients look for these words
            message = f"the request exceeds the model's maximum context length: {error}"
            return ApiError(400, message, code="context_length_exceeded")
        if isinstance(error, InvalidInputError):
            return ApiError(400, str(error))
        if isinstance(error, EngineDeadError):
            return ApiError(503, str(error), code="engine_dead")
        return ApiError(500, "the server failed on this request; its log has the cause")

    def body(self) -> bytes:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": self.message[:MAX_MESSAGE_CHARS], "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        error: dict[str, Any] = {"type": kind, "message": self.message[:MAX_MESSAGE_CHARS]}
        if self.param == "thread":  # On this code, the client's tool runner goes on without a thread on the server.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        body = json.dumps(self.for_anthropic()).encode() if path.startswith(ANTHROPIC_PATH) else self.body()
        return Response(body, self.status, self.headers, "application/json")


def wrong(field: str, expected: str, value: object) -> ApiError:
    return ApiError(400, str(refusal(field, expected, value)), field)
