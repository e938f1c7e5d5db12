"""Checks before every route: authentication and the body's size. It also cancels a request whose client has left."""

from __future__ import annotations

import asyncio
import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hwspec.server.errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
OPEN_PATHS = ("/health", "/metrics")
_LOCAL_HOST = re.compile(r"(([\w.-]+\.)?localhost|[\d.]+|\[[\da-f:.]+\])?(:\d*)?", re.IGNORECASE)


class Gate:
    """ASGI middleware. `check_open` raises if the server takes no request for a path at this time."""

    def __init__(
        self, app: ASGIApp, *, api_key: str | None, is_loopback: bool, check_open: Callable[[str], None]
    ) -> None:
        self._app, self._is_loopback, self._check_open = app, is_loopback, check_open
        self._api_key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_caller(scope["path"], headers)
            self._check_open(scope["path"])
            body = await _read_body(headers, receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        if body is None:
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def answer() -> None:
            await self._app(scope, replay, send)

        async def cancel_when_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work, watcher = asyncio.create_task(answer()), asyncio.create_task(cancel_when_gone())
        try:
            await work
        except asyncio.CancelledError:
            pass  # the client has left, or the server has ended: either way there is nobody to answer
        finally:
            watcher.cancel()

    def _check_caller(self, path: str, headers: Headers) -> None:
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._api_key)
            if not is_right and path not in OPEN_PATHS:
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        # Without a key, any web page that the user opens could call the server, directly or by DNS rebinding.
        elif "origin" in headers:
            raise ApiError(403, "a request with an Origin header, as from a web page, needs a server with --api-key")
        elif self._is_loopback and not _LOCAL_HOST.fullmatch(headers.get("host", "")):
            raise ApiError(403, "a Host other than localhost or an IP address needs a server with --api-key")


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client left."""
    too_large = ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
                if not message.get("more_body"):
                    break
            else:
                return None
    except TimeoutError:
        raise ApiError(408, f"the body took more than {BODY_SECONDS} s", headers={"Connection": "close"}) from None
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body with the header 'Content-Type: application/json'")
    return bytes(body)
