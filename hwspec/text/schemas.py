"""Reading a JSON schema that a user gave, for an answer or for a tool's arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.text.json_text import nesting_of, parse_json

MAX_SCHEMA_CHARS = 2**18
MAX_SCHEMA_NESTING = 60  # lists and objects; an object inside another's properties takes two

Schema = dict[str, Any]


def read_schema(name: str, given: Any) -> Schema:
    """A copy as plain JSON data, from a dict, a string of JSON or a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = _schema_of_class(name, given)
    if not isinstance(given, str | Mapping):
        raise refusal(name, "a JSON schema, as a dict, a string or a pydantic class", given)
    too_deep = InvalidInputError(f"{name} may be nested at most {MAX_SCHEMA_NESTING} deep")
    try:
        text = given.removeprefix("\ufeff") if isinstance(given, str) else json.dumps(dict(given), allow_nan=False)
        schema = parse_json(text) if len(text) <= MAX_SCHEMA_CHARS else None
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} is not valid JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise InvalidInputError(f"{name} may have at most {MAX_SCHEMA_CHARS:,} characters as JSON, not {len(text):,}")
    if not isinstance(schema, dict):
        raise refusal(name, "a JSON schema, which is an object", schema)
    if nesting_of(schema) > MAX_SCHEMA_NESTING:
        raise too_deep
    return schema


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, through `anyOf`, `oneOf` and references to the definitions of `root`."""
    branches: list[Schema] = []
    pending, followed = [schema], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, dict):
            branches.append({})
        elif isinstance(reference := each.get("$ref"), str) and (target := _definition(reference, root)):
            if reference not in followed:
                followed.add(reference)
                pending.append(target | {key: value for key, value in each.items() if key != "$ref"})
        elif isinstance(options := each.get("anyOf", each.get("oneOf")), list):
            pending += options
        else:
            branches.append(each)
    return branches


def _definition(reference: str, root: Schema) -> Schema | None:
    section, _, name = reference.removeprefix("#/").partition("/")
    definitions = root.get(section) if section in ("$defs", "definitions") else None
    target = definitions.get(name) if isinstance(definitions, dict) else None
    return target if isinstance(target, dict) else None


def _schema_of_class(name: str, model: Any) -> Schema:
    try:
        return model.model_json_schema()
    except Exception as error:  # the hooks of a class may raise anything
        raise InvalidInputError(f"{name} is the class {model.__name__}, which has no JSON schema: {error}") from error
