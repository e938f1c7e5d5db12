"""Sending a response in writes of bounded size: whole, or as server-sent events that a client may fall behind on."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing

from starlette.types import Send

from hwspec.errors import EngineDeadError
from hwspec.server.encoding import Pieces, num_own_bytes
from hwspec.server.errors import ApiError
from hwspec.server.gate import Call

MAX_UNREAD_EVENTS = 8192
WRITE_BYTES = 2**17  # A write waits until the one before it has left, so a connection buffers little more than this.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]

Ending = Callable[[ApiError | None], list[Pieces]]  # the last events of a stream, which failed or did not

logger = logging.getLogger(__name__)


async def send_whole(pieces: Pieces, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _write(pieces, send, is_end=True)


async def send_events(events: AsyncGenerator[Pieces, None], ending: Ending, call: Call, send: Send) -> None:
    """`events` is read as fast as it yields, and closed if too many wait for the client."""
    unsent = _Unsent(call)
    reader = asyncio.create_task(unsent.fill(events, ending))
    try:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not unsent.is_exhausted:
            pieces = await unsent.take()
            await _write(pieces, send, is_end=unsent.is_exhausted)
    finally:
        if reader.cancel():
            await asyncio.wait([reader])


class _Unsent:
    """The events between the engine and the socket."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._events: deque[Pieces] = deque()
        self._has_news = asyncio.Event()
        self._has_ended = False

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended and not self._events

    async def fill(self, events: AsyncGenerator[Pieces, None], ending: Ending) -> None:
        failure = None
        try:
            async with aclosing(events):
                async for event in events:
                    # Unless the socket is full, a long queue is only a burst, and no fault of the client's.
                    if len(self._events) >= MAX_UNREAD_EVENTS and self._call.exchange.connection.is_blocked:
                        while self._events:
                            self._pop()
                        raise ApiError(400, f"the client fell {MAX_UNREAD_EVENTS} events behind", code="slow_client")
                    self._put(event)
        except Exception as error:
            if not isinstance(error, ApiError | EngineDeadError):
                logger.exception("request %s failed", self._call.exchange.id)
            failure = ApiError.of(error).with_traceback(None)
        for event in ending(failure):
            self._put(event)
        self._has_ended = True

    async def take(self) -> Pieces:
        """Whole events for about one write, as soon as there are any."""
        if not self._events:
            self._has_news.clear()
            await self._has_news.wait()
        pieces: Pieces = []
        size = 0
        while self._events and size < WRITE_BYTES:
            event = self._pop()
            pieces += [*event, b"\n\n"]
            size += sum(map(len, event))
        return pieces

    def _put(self, event: Pieces) -> None:
        self._events.append(event)
        self._call.answer_claim.add(num_own_bytes(event))
        self._has_news.set()

    def _pop(self) -> Pieces:
        event = self._events.popleft()
        self._call.answer_claim.add(-num_own_bytes(event))
        return event


async def _write(pieces: Pieces, send: Send, *, is_end: bool) -> None:
    remaining = sum(map(len, pieces))
    for data in _writes(pieces) if remaining > WRITE_BYTES else [b"".join(pieces)]:
        remaining -= len(data)
        await send({"type": "http.response.body", "body": data, "more_body": bool(remaining) or not is_end})
        if remaining:
            await asyncio.sleep(0)  # `send` does not wait for a client that keeps up, and others need their turn.


def _writes(pieces: Iterable[bytes | bytearray]) -> Iterator[bytes]:
    """The same bytes in parts of `WRITE_BYTES`."""
    part = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            room = WRITE_BYTES - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == WRITE_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)
