"""A chat completion's message, when it can have reasoning or tool calls."""

from __future__ import annotations

from typing import Any

from hwspec.engine.outputs import Delta
from hwspec.text.answers.parts import Part, text_of
from hwspec.text.messages import tool_call


class MessageWriter:
    """Gives what each delta adds to one choice's message. A whole answer gets a call only once it has ended well."""

    def __init__(self, streams: bool, has_tools: bool) -> None:
        self.has_calls = False
        self._streams, self._has_tools, self._has_content = streams, has_tools, False
        self._index = -1  # of the latest call
        self._call: list[Part] = []  # its parts, for a whole answer

    def fields(self, delta: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if reasoning := delta.reasoning:
            fields["reasoning"] = fields["reasoning_content"] = reasoning  # Clients know one name or the other.
        parts = delta.parts or []
        if calls := self._call_pieces(parts) if self._streams else self._whole_calls(parts):
            fields["tool_calls"] = calls
        self.has_calls |= any(part.kind == "call_end" for part in parts)
        if (content := delta.content) or not self._has_tools:  # A client without tools may count on a string.
            fields["content"], self._has_content = content, True
        elif delta.finish_reason and not self._has_content:
            fields["content"] = None if self.has_calls else ""
        return fields

    def _call_pieces(self, parts: list[Part]) -> list[dict[str, Any]]:
        pieces: dict[int, dict[str, Any]] = {}  # by index; clients want only one for each call in a chunk
        for part in parts:
            if part.kind == "call":
                self._index += 1
                pieces[self._index] = {"index": self._index, **tool_call(part.call_id, part.text, "")}
            elif part.kind == "arguments":
                pieces.setdefault(self._index, {"index": self._index, "function": {}})["function"]["arguments"] = (
                    part.text
                )
        return list(pieces.values())

    def _whole_calls(self, parts: list[Part]) -> list[dict[str, Any]]:
        calls = []
        for part in parts:
            if part.kind == "call":
                self._call = [part]
            elif part.kind == "arguments":
                self._call.append(part)
            elif part.kind == "call_end":
                opening = self._call[0]
                calls.append(tool_call(opening.call_id, opening.text, text_of(self._call, "arguments")))
        return calls
