"""The values of the "xml" style, in which a string has no quotes, so that only its schema tells 1 from "1"."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from hwspec.text.schemas import Schema, branches_of

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which chat templates print, and so models write
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_ANY_TYPE = frozenset().union(*_TYPES.values())


@dataclass(frozen=True)
class Parameter:
    """What the schema of one parameter says about how its value is written."""

    types: frozenset[str]
    is_free_text: bool  # any string, and perhaps null
    words: tuple[str, ...]  # if it is one of these strings, and perhaps null

    @classmethod
    def of(cls, name: str, root: Schema) -> Parameter:
        properties = root.get("properties")
        branches = branches_of(properties.get(name) if isinstance(properties, dict) else None, root)
        types = frozenset().union(*map(_types_of, branches))
        strings = [branch for branch in branches if "string" in _types_of(branch)]
        keywords = {keyword for branch in strings for keyword in branch} - _ANNOTATIONS - {"type"}
        if not strings or types - {"string", "null"}:
            return cls(types, False, ())
        is_listed = keywords <= {"enum", "const"} and all(map(_listed_values, strings))
        words = [value for branch in strings for value in _listed_values(branch) if isinstance(value, str)]
        return cls(types, not keywords, tuple(words) if is_listed else ())

    @property
    def is_always_text(self) -> bool:
        return self.is_free_text and "null" not in self.types

    def as_json(self, written: str) -> str:
        """What is not JSON of a type that the schema allows is a string."""
        text = _PYTHON_WORDS.get(written.strip(), written.strip())
        try:
            types = _TYPES[type(json.loads(text, parse_constant=int))]  # `int` refuses NaN and Infinity
        except (ValueError, RecursionError):
            types = set()
        allowed = self.types - {"string"} if self.is_free_text else self.types
        return text if types & allowed and written not in self.words else json.dumps(written, ensure_ascii=False)


def _listed_values(branch: Schema) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _types_of(branch: Schema) -> frozenset[str]:
    named = branch.get("type")
    types = frozenset(map(str, named if isinstance(named, list) else [named])) if named else _ANY_TYPE
    if values := _listed_values(branch):
        return types & frozenset().union(*(_TYPES[type(value)] for value in values))
    return types
