"""Images in a conversation.

Each becomes a text part that holds a secret placeholder. Code that joins, moves or rewrites messages then needs to know
only text, and nothing that a user types can pass for an image.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.text.messages import Message

PRIVATE_USE = range(0xF0000, 0xFFFFE)
# For each type of part, the fields that may hold its picture: OpenAI's two APIs, vLLM's and transformers'.
_SOURCE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path"),
}
_DETAILS = (None, "auto", "low", "high", "original")


@dataclass(frozen=True)
class ImagePart:
    source: object  # as it was given
    is_low_detail: bool = False


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _SOURCE_FIELDS


def count_images(conversation: Sequence[object]) -> int:
    return sum(is_image_part(part) for message in conversation for part in _parts_of(message))


class ImagePlaceholders:
    """Those of one conversation. Each is as long as the image token, so putting that in its place moves no text."""

    def __init__(self, token: str) -> None:
        self.token = token
        self._secret = "".join(chr(secrets.choice(PRIVATE_USE)) for _ in token[1:])
        self._pattern = re.compile(f"{self._secret}[{chr(PRIVATE_USE[0])}-{chr(PRIVATE_USE[-1])}]")
        self._images: dict[str, ImagePart] = {}
        self.in_order: list[ImagePart] = []  # as the template got them

    def hide(self, conversation: Sequence[Any]) -> list[Any]:
        """The conversation with a placeholder for each image."""

        def as_text(part: Any) -> Any:
            if not is_image_part(part):
                return part
            placeholder = self._secret + chr(PRIVATE_USE[len(self._images)])
            self._images[placeholder] = _read_part(part)
            return {"type": "text", "text": placeholder}

        return [
            {**message, "content": [*map(as_text, _parts_of(message))]} if count_images([message]) else message
            for message in conversation
        ]

    def for_template(self, messages: Sequence[Message], reads_images: Callable[[str], bool]) -> list[Message]:
        """Give images as parts in the roles for which the template writes them itself. Elsewhere they stay text."""
        self.in_order, fitted = [], []
        for message in messages:
            content = message.get("content", "")
            texts = [content] if isinstance(content, str) else [part["text"] for part in content]
            images = [self._images[found] for text in texts for found in self._pattern.findall(text)]
            self.in_order += images
            if images and reads_images(message["role"]):
                message = message | {"content": [part for text in texts for part in self._split(text)]}
            fitted.append(message)
        return fitted

    def reveal(self, text: str) -> str:
        return self._pattern.sub(lambda _: self.token, text)

    def _split(self, text: str) -> list[dict[str, str]]:
        """A line feed beside a placeholder comes from joining the parts."""
        parts: list[dict[str, str]] = []
        for piece in re.split(f"\n?{self._pattern.pattern}\n?", text):
            parts += [{"type": "text", "text": piece}, {"type": "image"}] if piece else [{"type": "image"}]
        return parts[:-1]


def _parts_of(message: object) -> Sequence[object]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _read_part(part: Mapping[str, Any]) -> ImagePart:
    fields, detail = _SOURCE_FIELDS[part["type"]], part.get("detail")
    source: Any = next((part[name] for name in fields if part.get(name) is not None), None)
    if isinstance(source, Mapping):
        detail, source = source.get("detail", detail), source.get("url")
    if source is None:
        raise InvalidInputError(f"a part of the type {part['type']!r} needs its picture in {fields[0]!r}")
    if detail not in _DETAILS:
        raise refusal("an image's detail", "'auto', 'low' or 'high'", detail)
    return ImagePart(source, detail == "low")
