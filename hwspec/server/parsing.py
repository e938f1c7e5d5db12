"""From the bytes of a body to a checked request, or to one sentence that says what is wrong with it."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hwspec.server.body import Body
from hwspec.server.errors import ApiError
from hwspec.server.protocol import Message
from hwspec.text.json_text import parse_json

# The most strings, lists and objects in a body. The JSON parser holds the GIL, and millions would block it for seconds.
MAX_PARTS = 2**19
_STRING_COST = 128  # Each prompt or word is a call of the tokenizer, which takes as long as this many bytes.

B = TypeVar("B", bound=Body)


def cost_of(data: bytes | bytearray) -> int:
    """About how many bytes of plain text take as long to read as this body."""
    return len(data) + _STRING_COST * (data.count(b'"') // 2 + data.count(b"["))


def parse(kind: type[B], data: bytes | bytearray) -> B:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")  # as `json.loads` would
        if _has_too_many_parts(text):
            raise ApiError(400, f"the body may hold at most {MAX_PARTS:,} strings, lists and objects")
        fields = parse_json(text or "null")
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not valid JSON: {error.msg} at character {error.pos}") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return validated(kind, fields)


def validated(kind: type[B], fields: dict[str, Any]) -> B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(kind, fields, error.errors()[0]) from None


def _has_too_many_parts(text: str) -> bool:
    """Count without parsing: once escapes are removed, each quote switches between outside and inside a string."""
    text = text.replace("\\\\", "").replace('\\"', "")
    if (strings := text.count('"') // 2) > MAX_PARTS:
        return True
    outside = "".join(text.split('"')[::2])
    return strings + outside.count("[") + outside.count("{") > MAX_PARTS


def _explain(kind: type[BaseModel], fields: Any, error: Mapping[str, Any]) -> ApiError:
    """One sentence for one of pydantic's errors, naming the field but not the member types of its union."""
    name, *rest = error["loc"]
    path = name
    if name == "messages" and len(rest) > 1:
        kind, fields, name, path = Message, fields[name][rest[0]], rest[1], f"messages[{rest[0]}].{rest[1]}"
    if fields.get(name) is None:
        return ApiError(400, f"{path} is required", path)
    field = kind.model_fields.get(name)
    if field and field.description:
        return ApiError(400, f"{path} must be {field.description}, not {reprlib.repr(fields[name])}", path)
    return ApiError(400, f"{path}: {error['msg']}, not {reprlib.repr(error['input'])}", path)
