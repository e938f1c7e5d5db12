"""Running the server: it answers 503 while the model loads, serves, and lets open requests finish at shutdown."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from hwspec.server.app import Status, make_app
from hwspec.server.model import ServedLLM
from hwspec.server.service import Service

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they are the ones to close it
FLUSH_SECONDS = 3  # for the last responses to reach their clients

logger = logging.getLogger(__name__)


def run_server(
    listener: socket.socket,
    load: Callable[[], ServedLLM],
    *,
    names: Sequence[str],
    api_key: str | None,
    chat_template: str | None,
    max_queued: int,
    shutdown_timeout: float,
) -> None:
    """Serve until SIGTERM, or raise `KeyboardInterrupt` after Ctrl-C, or `EngineDeadError`. For the main thread."""
    host, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(host).is_loopback
    if not is_loopback and not api_key:
        logger.warning("anyone who can reach %s may use the model; set --api-key or HWSPEC_API_KEY", host)
    status = Status()
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        if status.service is None:  # still loading: raising releases what was taken so far, such as a private Ray
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(0)
        status.deadline = time.monotonic() + (0 if signals else shutdown_timeout)
        signals.append(number)

    app = make_app(status, api_key=api_key, is_loopback=is_loopback)
    with _handling(stop), _serving(app, listener, status) as loop:
        llm = load()
        try:
            gc.freeze()  # a garbage collection that scans all that was imported would stall every stream
            status.service = Service(llm, names, max_queued, chat_template)
            logger.info("serving %s at http://%s:%d/v1", names[0], f"[{host}]" if ":" in host else host, port)
            asyncio.run_coroutine_threadsafe(status.service.watch(lambda: status.deadline), loop).result()
        finally:
            with _handling(signal.SIG_DFL):  # closing waits for the current step; another signal kills the process
                llm.close()
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


@contextmanager
def _handling(handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def _serving(app: ASGIApp, listener: socket.socket, status: Status) -> Iterator[asyncio.AbstractEventLoop]:
    """Run uvicorn on a thread of its own, where it leaves signals alone."""
    config = uvicorn.Config(
        app,
        http="h11",  # which limits the size of headers
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server, loop = uvicorn.Server(config), asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.serve([listener]))

    thread = threading.Thread(target=run, name="hwspec-http", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        # An answer that is complete may still be on its way to a slow client.
        config.timeout_graceful_shutdown = max(FLUSH_SECONDS, int((status.deadline or 0) - time.monotonic()))
        server.should_exit = True
        thread.join()
