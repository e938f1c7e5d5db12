"""The answer of `/v1/messages`."""

from __future__ import annotations

import uuid
from collections.abc import Iterator

from hwspec.server.adapters.body import Json
from hwspec.server.adapters.items import Item, ItemsAnswer
from hwspec.server.encoding import Pieces, encode
from hwspec.server.errors import ApiError

# By an item's kind: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAnswer(ItemsAnswer):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Pieces:
        head = encode(self._head | self._stop() | {"usage": self._usage()})
        return [head[:-1], b',"content":[', b",".join(map(_whole_block, self._good_items)), b"]}"]

    def _started(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._head | empty}

    def _opened(self, item: Item) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": item.index, "content_block": _block(item)}

    def _grew(self, item: Item, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[item.kind]
        yield {"type": "content_block_delta", "index": item.index, "delta": {"type": kind, field: text}}

    def _closed(self, item: Item) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": item.index}

    def _finished(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _failed(self, error: ApiError) -> Iterator[Json]:
        yield error.for_anthropic()

    def _usage(self) -> Json:
        return {"input_tokens": self.num_prompt_tokens, "output_tokens": self.num_new_tokens}

    def _stop(self) -> Json:
        assert self._last is not None
        if self._is_cut:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(item.kind == "call" for item in self._good_items):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self._last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _block(item: Item) -> Json:
    """With its text so far, except for a call's."""
    if item.kind == "call":
        return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": {}}
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": ""}
    return {"type": "text", "text": item.text}


def _whole_block(item: Item) -> bytes:
    """A call's arguments are JSON already. Parsing and writing them again could change their numbers."""
    block = encode(_block(item))
    return block.removesuffix(b"{}}") + item.text.encode() + b"}" if item.kind == "call" else block
