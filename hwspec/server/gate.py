"""Checks before every route: authentication and the body's size. It also ends a request that cannot go on."""

from __future__ import annotations

import asyncio
import hmac
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hwspec.server.errors import ApiError
from hwspec.server.exchange import Exchange
from hwspec.server.memory import MAX_HELD_ANSWER_BYTES, MAX_HELD_BODY_BYTES, Budget, Claim
from hwspec.server.options import ServerOptions

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 60
OPEN_PATHS = ("/health", "/metrics")
_LOCAL_HOST = re.compile(r"(([\w.-]+\.)?localhost|[\d.]+|\[[\da-f:.]+\])?(:\d*)?", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass
class Call:
    """A request that has passed the gate, with its shares of the server's memory."""

    exchange: Exchange
    body: bytearray  # empty on a route that takes none
    body_claim: Claim
    answer_claim: Claim

    @staticmethod
    def of(scope: Scope) -> Call:
        return scope["state"]["call"]

    def drop_body(self) -> None:
        self.body = bytearray()
        self.body_claim.release()


class Gate:
    """ASGI middleware. `check_open` raises if the server takes no request for a path at this time."""

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        *,
        is_loopback: bool,
        paths_with_body: Collection[str],
        check_open: Callable[[str], None],
    ) -> None:
        self._app, self._is_loopback, self._check_open = app, is_loopback, check_open
        self._api_key = options.api_key.encode() if options.api_key else None
        self._origins, self._paths_with_body = options.allowed_origins, paths_with_body
        self._bodies, self._answers = Budget(MAX_HELD_BODY_BYTES), Budget(MAX_HELD_ANSWER_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, refusals = Exchange.of(scope), list[ApiError]()

        def give_way(what: str) -> None:
            logger.warning("ended request %s, which held the most when %s filled their memory", exchange.id, what)
            message = f"the server's memory for {what} is full, and this request held the most; try again shortly"
            refusals.append(ApiError(429, message, code="server_full", headers={"Retry-After": "1"}))
            work.cancel()

        claims = Claim(self._bodies, partial(give_way, "bodies")), Claim(self._answers, partial(give_way, "answers"))
        call = scope["state"]["call"] = Call(exchange, bytearray(), *claims)
        work = asyncio.create_task(self._serve(call, scope, receive, send))
        try:
            await work
        except asyncio.CancelledError:
            pass  # It gave way; or the client has left or the server has ended, and there is nobody to answer.
        finally:
            call.drop_body()
            call.answer_claim.release()
        if refusals and exchange.status is None:
            await refusals[0].response(scope["path"])(scope, receive, send)
        elif not exchange.is_complete:
            exchange.connection.abort()
            await asyncio.sleep(0)  # Otherwise uvicorn would not know yet, and would log an unfinished response.

    async def _serve(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        try:
            self._check_caller(path, headers)
            self._check_open(path)
            if scope["method"] == "POST" and path in self._paths_with_body and not await _read(call, headers, receive):
                return
        except ApiError as error:
            await error.response(path)(scope, receive, send)
            return
        call.exchange.connection.request_arrived()
        watcher = asyncio.create_task(_cancel_when_gone(asyncio.current_task(), receive))
        try:
            await self._app(scope, receive, send)
        finally:
            watcher.cancel()

    def _check_caller(self, path: str, headers: Headers) -> None:
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = (key if scheme.lower() == "bearer" else ""), headers.get("x-api-key", "")  # Anthropic's header
            is_right = any(hmac.compare_digest(each.strip().encode("latin-1"), self._api_key) for each in given)
            if not is_right and path not in OPEN_PATHS:
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        # Without a key, any web page that the user opens could call the server, directly or by DNS rebinding.
        elif "origin" in headers and not (headers["origin"] in self._origins or "*" in self._origins):
            message = "a web page's request (it has an Origin) needs --api-key, or that origin in --allowed-origins"
            raise ApiError(403, message)
        elif self._is_loopback and not _LOCAL_HOST.fullmatch(headers.get("host", "")):
            raise ApiError(403, "a Host other than localhost or an IP address needs a server with --api-key")


async def _cancel_when_gone(work: asyncio.Task[None] | None, receive: Receive) -> None:
    """This also throws away the body of a request whose route takes none."""
    while (await receive())["type"] != "http.disconnect":
        pass
    if work:
        work.cancel()


async def _read(call: Call, headers: Headers, receive: Receive) -> bool:
    """Read the body into `call`. False if the client left."""
    _check_size(int(headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                call.body += message["body"]
                call.body_claim.add(len(message["body"]))
                _check_size(len(call.body))
                if not message["more_body"]:
                    break
            else:
                return False
    except TimeoutError:
        raise ApiError(408, f"the body took more than {BODY_SECONDS} s", headers={"Connection": "close"}) from None
    if call.body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body with the header 'Content-Type: application/json'")
    return True


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
