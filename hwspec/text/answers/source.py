"""Reading a text that is still being written."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]  # It yields until more text has come, and returns a T.
Sink = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class Source:
    """The text after the parser's place. `taken` collects what is read, while it is a list."""

    def __init__(self) -> None:
        self.taken: list[str] | None = None
        self._text, self._place, self._has_ended = "", 0, False

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._place, self._has_ended = self._text[self._place :] + text, 0, is_last

    def peek(self, literal: str) -> Waiting[bool]:
        """Whether `literal` comes next."""
        while (start := self._next(len(literal))) != literal and literal.startswith(start) and not self._has_ended:
            yield
        return start == literal

    def take(self, literal: str) -> Waiting[bool]:
        """Read `literal` if it comes next, and say whether it did."""
        if found := (yield from self.peek(literal)):
            self._read(len(literal))
        return found

    def character(self) -> Waiting[str]:
        """Read one character; "" at the end."""
        while not (self._next(1) or self._has_ended):
            yield
        return self._read(1)

    def pass_run(self, characters: re.Pattern[str], sink: Sink) -> Waiting[None]:
        """Read for as long as a pattern such as "[a-z]*" matches."""
        while True:
            if (match := characters.match(self._text, self._place)) and match[0]:
                sink(self._read(len(match[0])))
            if self._next(1) or self._has_ended:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.pass_run(characters, pieces.append)
        return "".join(pieces)

    def space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def pass_until(self, tag: str | None, sink: Sink) -> Waiting[bool]:
        """Read up to the next `tag`, or else to the end, and say whether there is one. The tag itself is not read."""
        while (end := self._text.find(tag, self._place) if tag else -1) < 0:
            held = 0 if self._has_ended or not tag else self._length_of_beginning(tag)
            sink(self._read(len(self._text) - self._place - held))
            if self._has_ended:
                return False
            yield
        sink(self._read(end - self._place))
        return True

    def _length_of_beginning(self, tag: str) -> int:
        """How much of the text's end may turn out to be `tag`."""
        return next((size for size in range(len(tag) - 1, 0, -1) if self._text.endswith(tag[:size], self._place)), 0)

    def _next(self, count: int) -> str:
        return self._text[self._place : self._place + count]

    def _read(self, count: int) -> str:
        text = self._next(count)
        self._place += len(text)
        if self.taken is not None:
            self.taken.append(text)
        return text
