"""Finding the end of a JSON value while passing it on. Whether it is valid is checked once it is whole."""

from __future__ import annotations

import json
import re

from hwspec.text.answers.source import Sink, Source, Waiting

_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r"[-+.,:0-9eE \t\r\ntrufalsn]*")


class Malformed(Exception):
    """The text is not the call that it began as."""


def expect(source: Source, literal: str) -> Waiting[None]:
    """Read `literal`, which may follow whitespace."""
    yield from source.space()
    if not (yield from source.take(literal)):
        raise Malformed


def read_string(source: Source) -> Waiting[str]:
    """A string as it is written, without its quotes."""
    pieces: list[str] = []
    yield from expect(source, '"')
    yield from _pass_string(source, pieces.append)
    return "".join(pieces)


def pass_object(source: Source, sink: Sink) -> Waiting[None]:
    yield from expect(source, "{")
    sink("{")
    depth = 1
    while depth:
        yield from source.pass_run(_BETWEEN_STRINGS, sink)
        if (character := (yield from source.character())) not in tuple('"{}[]'):
            raise Malformed
        sink(character)
        if character == '"':
            yield from _pass_string(source, sink)
            sink('"')
        else:
            depth += 1 if character in "{[" else -1


def parsed(text: str, kind: type) -> object:
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        raise Malformed from None
    if not isinstance(value, kind):
        raise Malformed
    return value


def _pass_string(source: Source, sink: Sink) -> Waiting[None]:
    """The rest of a string. Models write line feeds and tabs into one as they are, so those are escaped."""
    while True:
        yield from source.pass_run(_IN_STRING, sink)
        if not (character := (yield from source.character())):
            raise Malformed
        if character == '"':
            return
        sink("\\" + (yield from source.character()) if character == "\\" else json.dumps(character)[1:-1])
