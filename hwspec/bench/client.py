"""Load on an OpenAI-compatible server: streamed requests from a fixed number of clients.

It uses threads and the standard library's HTTP client, which take little CPU time per token. That matters when the
server runs on the same cores.
"""

from __future__ import annotations

import http.client
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from hwspec.bench.prompt_files import Prompt, as_conversation
from hwspec.errors import InvalidInputError

SILENCE_SECONDS = 600
MAX_LINE_BYTES = 16 * 2**20


class RequestError(OSError):
    """The server refused a request or answered it wrongly."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Exchange:
    """One request, with times from `time.perf_counter`."""

    start: float
    end: float = 0.0
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that brought output
    usage: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""
    error: str | None = None

    @property
    def num_tokens(self) -> int:
        """A server that reports no usage is taken to send a token in each chunk."""
        return self.usage.get("completion_tokens") or len(self.chunk_times)


class Endpoint:
    """A server's address, with or without its `/v1`. It is reached directly: no proxy, and no redirect."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
                raise ValueError
            self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            self._address = parts.hostname, parts.port or self._kind.default_port
            self.connect()
        except (ValueError, http.client.InvalidURL):
            raise InvalidInputError("--url must look like http://127.0.0.1:8000 or https://HOST/v1") from None
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = path if "/v1" in path else f"{path}/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._base}"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )

    def connect(self) -> http.client.HTTPConnection:
        """A connection, which opens at its first request and reopens after it is closed."""
        return self._kind(*self._address, timeout=SILENCE_SECONDS)

    def first_model(self) -> str:
        with closing(self.connect()) as connection:
            try:
                return str(json.loads(self._ask(connection, "/models").read(MAX_LINE_BYTES))["data"][0]["id"])
            except (ValueError, LookupError, TypeError, http.client.HTTPException):
                raise RequestError(f"{self.url}/models lists no model; name one") from None

    def stream(self, connection: http.client.HTTPConnection, body: Mapping[str, Any]) -> Exchange:
        exchange, finished, pieces = Exchange(time.perf_counter()), False, []
        try:
            response = self._ask(connection, "/chat/completions" if "messages" in body else "/completions", body)
            for chunk in _chunks(response):
                if chunk.get("error"):
                    raise RequestError(f"the stream failed: {_message(chunk)}")
                exchange.usage = dict(chunk.get("usage") or exchange.usage)
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    text = choice.get("text") or delta.get("content") or ""
                    # Chunks that hold only a role or only a finish reason bring no token, and would distort the
                    # latencies.
                    if text or not ("role" in delta or choice.get("finish_reason")):
                        exchange.chunk_times.append(time.perf_counter())
                    pieces.append(text)
                    finished |= bool(choice.get("finish_reason"))
            exchange.text = "".join(pieces)
        except (ValueError, AttributeError, TypeError, http.client.HTTPException) as error:
            raise RequestError(f"the answer is no stream of OpenAI's chunks: {error!r}") from None
        if not finished:
            raise RequestError("the answer is no stream of OpenAI's chunks, or it ended with no finish reason")
        exchange.end = time.perf_counter()
        return exchange

    def _ask(
        self, connection: http.client.HTTPConnection, path: str, body: Mapping[str, Any] | None = None
    ) -> http.client.HTTPResponse:
        data = body and json.dumps(body).encode()
        try:
            connection.request("POST" if data else "GET", self._base + path, data or None, self._headers)
            response = connection.getresponse()
        except OSError as error:
            raise RequestError(f"cannot reach {self.url}: {error}") from None
        if response.status != 200:
            text = response.read(4096).decode(errors="replace")
            try:
                text = _message(json.loads(text))
            except ValueError:
                text = text[:200]
            raise RequestError(f"{self.url}{path} answered {response.status}: {text}", response.status)
        return response


def request_body(model: str, prompt: Prompt | list[int], chat: bool, sampling: Mapping[str, Any]) -> dict[str, Any]:
    body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **sampling}
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        return body | {"prompt": prompt}
    if chat or not isinstance(prompt, str):
        return body | {"messages": as_conversation(prompt)}
    return body | {"prompt": prompt}


def run_load(
    endpoint: Endpoint,
    bodies: Sequence[Mapping[str, Any]],
    concurrency: int,
    on_done: Callable[[], object] = lambda: None,
) -> list[Exchange]:
    """Each client sends its next request as soon as its last one ends. Exchanges are in the order of `bodies`."""
    pending, exchanges = deque(enumerate(bodies)), {}

    def client() -> None:
        with closing(endpoint.connect()) as connection:
            while True:
                try:
                    index, body = pending.popleft()
                except IndexError:
                    return
                start = time.perf_counter()
                try:
                    exchanges[index] = endpoint.stream(connection, body)
                except OSError as error:
                    exchanges[index] = Exchange(start, time.perf_counter(), error=str(error))
                    connection.close()
                on_done()

    clients = [threading.Thread(target=client, daemon=True) for _ in range(min(concurrency, len(bodies)))]
    try:
        for thread in clients:
            thread.start()
        for thread in clients:
            thread.join()
    finally:
        pending.clear()  # after Ctrl-C, this keeps the clients from sending more requests
    return [exchanges[index] for index in range(len(bodies))]


def _chunks(response: http.client.HTTPResponse) -> Iterator[Any]:
    rest = b""
    while data := response.read1():
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise RequestError(f"a line of the answer is longer than {MAX_LINE_BYTES // 2**20} MiB")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield json.loads(payload)
    response.close()  # which frees the connection for the next request


def _message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)
