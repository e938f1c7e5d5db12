"""The values of the "xml" style, in which a string has no quotes, so that only its schema tells 1 from "1"."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from hwspec.text.schemas import Schema, referred_to

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_MAX_BRANCHES = 256  # A value whose schema has more may be of any type.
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
        properties = (referred_to(root, root) or root).get("properties")
        branches, is_exact = _branches_of(properties.get(name) if isinstance(properties, dict) else None, root)
        types = frozenset().union(*map(_types_of, branches))
        strings = [branch for branch in branches if "string" in _types_of(branch)]
        if not (strings and is_exact and types <= {"string", "null"}):
            return cls(types, False, ())
        if all(_listed_values(branch) and _has_only(branch, "type", "enum") for branch in strings):
            return cls(
                types, False, tuple(word for branch in strings for word in branch["enum"] if isinstance(word, str))
            )
        if all(isinstance(branch.get("const"), str) and _has_only(branch, "type", "const") for branch in strings):
            return cls(types, False, tuple(branch["const"] for branch in strings))
        return cls(types, all(_has_only(branch, "type") for branch in strings), ())

    @property
    def is_always_text(self) -> bool:
        return self.is_free_text and "null" not in self.types

    def as_json(self, written: str, is_enforced: bool) -> str:
        """What is not JSON of a type that the schema allows is a string. Only a grammar puts one in quotes."""
        text = _PYTHON_WORDS.get(written.strip(), written.strip())
        try:
            types = _TYPES[type(json.loads(text, parse_constant=int))]  # `int` refuses NaN and Infinity
        except (ValueError, RecursionError):
            types = set()
        allowed = self.types if is_enforced and not self.is_free_text else self.types - {"string"}
        return text if types & allowed and written not in self.words else json.dumps(written, ensure_ascii=False)


def _branches_of(schema: Any, root: Schema) -> tuple[list[Schema], bool]:
    """The alternatives that a schema allows, and whether they are all that it says."""
    branches: list[Schema] = []
    pending, is_exact = [schema], True
    for _ in range(_MAX_BRANCHES):
        each = pending.pop()
        each = each if isinstance(each, dict) else {}
        if link := _link_of(each, root):
            pending += link[1][:_MAX_BRANCHES]
            is_exact &= _has_only(each, link[0])
        else:
            branches.append(each)
        if not pending:
            return branches, is_exact
    return [{}], False


def _link_of(schema: Schema, root: Schema) -> tuple[str, list[Any]] | None:
    """The keyword by which a schema stands for others, and those."""
    if target := referred_to(schema, root):
        return "$ref", [target]
    for keyword in ("anyOf", "oneOf", "allOf"):
        others = schema.get(keyword)
        if isinstance(others, list) and others and (keyword != "allOf" or len(others) == 1):
            return keyword, others
    return None


def _has_only(schema: Schema, *keywords: str) -> bool:
    return schema.keys() <= {*keywords, *_ANNOTATIONS}


def _listed_values(branch: Schema) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _types_of(branch: Schema) -> frozenset[str]:
    named = branch.get("type")
    types = frozenset(map(str, named if isinstance(named, list) else [named])) if named else _ANY_TYPE
    if values := _listed_values(branch):
        return types & frozenset().union(*(_TYPES[type(value)] for value in values))
    return types
