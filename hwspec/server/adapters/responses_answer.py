"""The answer of `/v1/responses`."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence

from hwspec.engine.prompts import Prompt
from hwspec.server.adapters.body import Json
from hwspec.server.adapters.items import Item, ItemsAnswer
from hwspec.server.encoding import Pieces, encode
from hwspec.server.errors import MAX_MESSAGE_CHARS, ApiError

# By an item's kind: the start of its id, and of the names of the events for its text.
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesAnswer(ItemsAnswer):
    def __init__(self, model: str, repeated: Json) -> None:
        """`repeated` are the request's fields that a response repeats."""
        super().__init__()
        own = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()), "model": model}
        try:
            self._head = encode(own | {"store": False} | repeated)[:-1]
        except ValueError:
            raise ApiError(400, "the request has a number that is not finite") from None
        self._numbers = itertools.count()

    def add_prompts(self, prompts: Sequence[Prompt]) -> int:
        return super().add_prompts(prompts) + len(self._head)

    def whole(self) -> Pieces:
        return self._response(self._outcome())

    def _started(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": {"status": "in_progress", "output": []}}

    def _opened(self, item: Item) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": item.index, "item": _item(item, "in_progress")}
        if item.kind != "call":
            yield {"type": "response.content_part.added", **_place(item), "part": _part(item)}

    def _grew(self, item: Item, text: str) -> Iterator[Json]:
        yield _text_event(item, "delta") | {"delta": text}

    def _closed(self, item: Item) -> Iterator[Json]:
        if item.kind == "call":
            yield _text_event(item, "done") | {"name": item.name, "arguments": item.text}
        else:
            yield _text_event(item, "done") | {"text": item.text}
            yield {"type": "response.content_part.done", **_place(item), "part": _part(item)}
        yield {"type": "response.output_item.done", "output_index": item.index, "item": self._closed_item(item)}

    def _finished(self) -> Iterator[Json]:
        outcome = self._outcome()
        yield {"type": f"response.{outcome['status']}", "response": outcome}

    def _failed(self, error: ApiError) -> Iterator[Json]:
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message[:MAX_MESSAGE_CHARS],
        }
        yield {"type": "response.failed", "response": {"status": "failed", "output": [], "error": cause}}

    def _chunk(self, event: Json) -> Pieces:
        response = event.pop("response", None)
        name, data = super()._chunk(event | {"sequence_number": next(self._numbers)})
        return [name, data[:-1], b',"response":', *self._response(response), b"}"] if response else [name, data]

    def _response(self, fields: Json) -> Pieces:
        return [self._head, b",", encode({"error": None, "incomplete_details": None, "usage": None} | fields)[1:]]

    def _closed_item(self, item: Item) -> Json:
        is_cut = self._is_cut and item is self._items[-1] and item.kind != "call"
        return _item(item, "incomplete" if item.is_broken or is_cut else "completed")

    def _outcome(self) -> Json:
        return {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": [self._closed_item(item) for item in self._good_items],
            "usage": {
                "input_tokens": self.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._num_cached, "cache_write_tokens": 0},
                "output_tokens": self.num_new_tokens,
                "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
                "total_tokens": self.num_prompt_tokens + self.num_new_tokens,
            },
        }


def _id(item: Item) -> str:
    return f"{_PREFIXES[item.kind]}_{item.id}"


def _item(item: Item, status: str) -> Json:
    common = {"id": _id(item), "status": status}
    if item.kind == "call":
        return common | {"type": "function_call", "call_id": item.call_id, "name": item.name, "arguments": item.text}
    content = [] if status == "in_progress" else [_part(item)]
    if item.kind == "reasoning":
        return {**common, "type": "reasoning", "summary": [], "content": content}
    return {**common, "type": "message", "role": "assistant", "content": content}


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": []}


def _place(item: Item) -> Json:
    place = {"item_id": _id(item), "output_index": item.index}
    return place if item.kind == "call" else place | {"content_index": 0}


def _text_event(item: Item, stage: str) -> Json:
    event = {"type": f"response.{_TEXT_EVENTS[item.kind]}.{stage}", **_place(item)}
    return event | {"logprobs": []} if item.kind == "content" else event
