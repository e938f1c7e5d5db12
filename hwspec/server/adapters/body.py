"""What the adapted bodies share."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from hwspec.server.answers import Answer
from hwspec.server.body import Body
from hwspec.server.errors import ApiError, wrong
from hwspec.server.parsing import validated
from hwspec.server.protocol import ChatRequest, Prediction
from hwspec.text.image_parts import is_image_part
from hwspec.text.messages import tool_call

Json = dict[str, Any]


class AdaptedBody(Body):
    """These fields mean what they do in a chat completion."""

    schema_field: ClassVar[str]  # where this API has the answer's schema
    num_choices: ClassVar[int] = 1

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    speculative: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, bool] | None = None
    mm_processor_kwargs: Json | None = None
    structured_outputs: Json | None = None
    prediction: Prediction | str | None = None

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name) for name in AdaptedBody.model_fields}
        return validated(ChatRequest, shared | self._chat_fields())

    def answer(self, model: str) -> Answer:
        raise NotImplementedError

    def _chat_fields(self) -> Json:
        raise NotImplementedError


class Conversation:
    """Collects chat messages. An assistant's turn comes as several items or blocks, and becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add(self, role: str, content: Sequence[str | Json], **fields: str) -> None:
        """Several system messages at the start become one, since some templates take no second."""
        parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
        if role == "assistant":
            self._turn()["content"] += parts
        elif role == "system" and [message["role"] for message in self._messages[:2]] == ["system"]:
            self._messages[0]["content"] += parts
        else:
            self._messages.append({"role": role, "content": parts, **fields})

    def add_reasoning(self, texts: Sequence[str]) -> None:
        self._turn().setdefault("reasoning_content", []).extend(texts)

    def add_call(self, id: str, name: str, arguments: object) -> None:
        self._turn().setdefault("tool_calls", []).append(tool_call(id, name, arguments))

    def messages(self) -> list[Json]:
        return [message | _joined_texts(message) for message in self._messages]

    def _turn(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def texts_of(content: object, where: str, kinds: Sequence[str]) -> list[str]:
    """A string, or a list of parts that each have one of these types."""
    if isinstance(content, str):
        return [content]
    return [text_of(part, place, kinds) for place, part in objects_of(content, where, "a string or a list of parts")]


def content_of(
    content: object, where: str, text_kinds: Sequence[str], image_kind: str, read_image: Callable[[Json, str], Json]
) -> list[str | Json]:
    """`texts_of`, where a part may also be an image."""
    if isinstance(content, str):
        return [content]
    return [
        read_image(part, place) if part.get("type") == image_kind else text_of(part, place, text_kinds)
        for place, part in objects_of(content, where, "a string or a list of parts")
    ]


def image_part(url: str, detail: object = None) -> Json:
    """As a chat completion has it."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def text_of(part: Json, where: str, kinds: Sequence[str]) -> str:
    if part.get("type") not in kinds:
        raise unsupported_type(part, where)
    return string_of(part, "refusal" if part["type"] == "refusal" else "text", where)


def objects_of(given: object, where: str, expected: str = "a list of objects") -> Iterator[tuple[str, Json]]:
    """Each object of a list, after its place in the request."""
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        raise wrong(where, expected, given)
    return ((f"{where}[{index}]", each) for index, each in enumerate(given))


def string_of(fields: Json, name: str, where: str) -> str:
    if not isinstance(value := fields.get(name), str):
        raise wrong(f"{where}.{name}", "a string", value)
    return value


def refuse_others(fields: Json, where: str, known: Sequence[str]) -> None:
    if other := next((name for name, value in fields.items() if value is not None and name not in known), None):
        path = f"{where}.{other[:100]}"
        raise ApiError(400, f"the field {path!r} is not supported; remove it", path, "unsupported_parameter")


def unsupported_type(fields: Json, where: str) -> ApiError:
    return ApiError(400, f"{where} has the type {reprlib.repr(fields.get('type'))}, which is not supported", where)


def _joined_texts(message: Json) -> Json:
    parts = message["content"]
    joined = {
        "content": parts
        if len(parts) > 1 or any(map(is_image_part, parts))
        else "".join(part["text"] for part in parts)
    }
    if "reasoning_content" in message:
        joined["reasoning_content"] = joined["reasoning"] = "\n".join(message["reasoning_content"])
    return joined
