"""JSON that is encoded as it grows.

An answer is never held as Python objects, which take five times the memory, nor encoded in one long call, which would
hold the GIL. A part that several choices repeat, such as an echoed prompt, is encoded and held once.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

# The fields whose values are joined, and not replaced, when they are added again. Each is a string or a list.
_JOINED = frozenset(
    """text content reasoning reasoning_content tool_calls token_ids tokens token_logprobs top_logprobs text_offset
    prompt_logprobs""".split()  # noqa: SIM905
)

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Shared(bytes):
    """Bytes that are sent several times, and counted once."""


Pieces = list[bytes | bytearray]  # JSON, once they are joined


def encode(value: object) -> bytes:
    return _encode(value).encode()


def num_own_bytes(pieces: Pieces) -> int:
    return sum(len(piece) for piece in pieces if not isinstance(piece, Shared))


class GrowingObject:
    """A JSON object that is built from parts.

    >>> choice = GrowingObject()
    >>> choice.add({"text": "a", "finish_reason": None})
    >>> choice.add({"text": "b", "finish_reason": "stop"})
    >>> b"".join(choice.pieces())
    b'{"text":"ab","finish_reason":"stop"}'
    """

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}

    def add(self, fields: Mapping[str, Any]) -> int:
        """Returns the number of bytes that it grew by."""
        growth = 0
        for name, value in fields.items():
            known = self._fields.get(name)
            if isinstance(value, dict):
                growth += (known or self._fields.setdefault(name, GrowingObject())).add(value)
            elif name in _JOINED and value is not None:
                growth += (known or self._fields.setdefault(name, _Series(isinstance(value, str)))).extend(value)
            else:
                self._fields[name] = value
        return growth

    def fork(self) -> GrowingObject:
        """An object that starts as this one is now, and shares its bytes."""
        twin = GrowingObject()
        for name, value in self._fields.items():
            twin._fields[name] = value.fork() if isinstance(value, GrowingObject | _Series) else value
        return twin

    def pieces(self) -> Iterator[bytes | bytearray]:
        yield b"{"
        yield from self.members()
        yield b"}"

    def members(self) -> Iterator[bytes | bytearray]:
        """The fields, without the braces around them."""
        for place, (name, value) in enumerate(self._fields.items()):
            yield b'%b"%b":' % (b"," if place else b"", name.encode())
            yield from value.pieces() if isinstance(value, GrowingObject | _Series) else (encode(value),)


class _Series:
    """A string or a list, as the bytes between its quotes or brackets."""

    def __init__(self, is_string: bool) -> None:
        self._is_string, self._shared, self._own = is_string, Shared(), bytearray()

    def extend(self, value: str | list[Any]) -> int:
        data = encode(value)[1:-1]
        if data and not self._is_string and (self._shared or self._own):
            self._own += b","
        self._own += data
        return len(data)

    def fork(self) -> _Series:
        if self._own:
            self._shared, self._own = Shared(self._shared + self._own), bytearray()
        twin = _Series(self._is_string)
        twin._shared = self._shared
        return twin

    def pieces(self) -> Pieces:
        return [b'"', self._shared, self._own, b'"'] if self._is_string else [b"[", self._shared, self._own, b"]"]
