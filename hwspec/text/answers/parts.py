"""The parts of an answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

Kind = Literal["reasoning", "content", "call", "arguments", "call_end", "call_broken"]


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of reasoning, of content or of a tool call.

    A call is a "call" part, whose text is the tool's name, then its "arguments" in pieces, then "call_end". One that
    turns out to be malformed ends with "call_broken" instead, and what the model wrote follows as content.
    """

    kind: Kind
    text: str = ""
    call_id: str | None = field(default=None, compare=False)  # of a "call"; it is random


@dataclass(frozen=True)
class ToolCall:
    """A call that the model has written to its end."""

    id: str = field(compare=False)
    name: str
    arguments: str  # a JSON object


def joined(parts: Iterable[Part]) -> list[Part]:
    """With neighbours of one kind as one part."""
    runs = ((kind, list(run)) for kind, run in groupby(parts, key=lambda part: part.kind))
    return [run[0] if len(run) == 1 else Part(kind, "".join(part.text for part in run)) for kind, run in runs]


def without_broken_calls(parts: Iterable[Part]) -> list[Part]:
    kept: list[Part] = []
    call_start = 0
    for part in parts:
        if part.kind == "call":
            call_start = len(kept)
        kept.append(part)
        if part.kind == "call_broken":
            del kept[call_start:]
    return joined(kept)


def text_of(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_of(parts: Iterable[Part]) -> list[ToolCall]:
    """The calls of a whole answer whose parts are joined, and none broken."""
    listed = list(parts)
    starts = [index for index, part in enumerate(listed) if part.kind == "call"]
    return [ToolCall(listed[at].call_id or "", listed[at].text, listed[at + 1].text) for at in starts]
