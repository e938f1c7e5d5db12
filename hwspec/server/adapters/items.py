"""An answer as a list of items, each of which is opened, grows and is closed. Both adapted APIs work so."""

from __future__ import annotations

import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from hwspec.engine.outputs import Delta
from hwspec.server.adapters.body import Json
from hwspec.server.answers import Answer
from hwspec.server.encoding import Pieces, encode
from hwspec.server.errors import ApiError
from hwspec.text.answers.parts import Part


@dataclass
class Item:
    """A run of reasoning or of content, or one call."""

    index: int
    kind: str  # "reasoning", "content" or "call"
    name: str = ""  # of a call's tool
    call_id: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_broken: bool = False  # A malformed call is left out of the finished answer, in which it follows as content.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ItemsAnswer(Answer):
    """A subclass gives the events of each change. A whole answer goes through the same ones, and drops the events."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Item] = []
        self._open: Item | None = None
        self._last: Delta | None = None

    def add_delta(self, prompt: int, delta: Delta) -> int:
        for _ in self._events(delta):
            pass
        return len(delta.text)

    def chunks(self, prompt: int, delta: Delta) -> list[Pieces]:
        return [self._chunk(event) for event in self._events(delta)]

    def last_chunks(self, error: ApiError | None) -> list[Pieces]:
        if error is None:
            return [self._chunk(event) for event in self._finished()]
        return [self._chunk(event) for event in (*(() if self._last else self._started()), *self._failed(error))]

    @abstractmethod
    def _started(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, item: Item) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, item: Item, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, item: Item) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self) -> Iterator[Json]: ...

    @abstractmethod
    def _failed(self, error: ApiError) -> Iterator[Json]: ...

    @property
    def _good_items(self) -> list[Item]:
        return [item for item in self._items if not item.is_broken]

    @property
    def _is_cut(self) -> bool:
        return self._last is not None and self._last.finish_reason == "length"

    def _chunk(self, event: Json) -> Pieces:
        return [b"event: %b\ndata: " % event["type"].encode(), encode(event)]

    def _events(self, delta: Delta) -> Iterator[Json]:
        if self._last is None:
            yield from self._started()
        self._last = delta
        self.num_new_tokens += len(delta.token_ids)
        unsplit = [Part("content", delta.text)] if delta.text else []
        for part in unsplit if delta.parts is None else delta.parts:
            yield from self._take(part)
        if delta.finish_reason:
            if not self._items:  # Clients expect at least one.
                yield from self._open_item("content")
            yield from self._close_item()

    def _take(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            yield from self._open_item("call", part.text, part.call_id)
        elif part.kind in ("call_end", "call_broken"):
            self._items[-1].is_broken = part.kind == "call_broken"
            yield from self._close_item()
        else:
            if not self._open or part.kind not in (self._open.kind, "arguments"):
                yield from self._open_item(part.kind)
            self._items[-1].pieces.append(part.text)
            yield from self._grew(self._items[-1], part.text)

    def _open_item(self, kind: str, name: str = "", call_id: str | None = None) -> Iterator[Json]:
        yield from self._close_item()
        self._open = Item(len(self._items), kind, name, call_id)
        self._items.append(self._open)
        yield from self._opened(self._open)

    def _close_item(self) -> Iterator[Json]:
        if self._open:
            yield from self._closed(self._open)
        self._open = None
