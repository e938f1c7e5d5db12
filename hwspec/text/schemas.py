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
DEFINITIONS = ("$defs", "definitions")
_KEYWORDS = frozenset(
    """$comment $defs $dynamicRef $id $ref $schema additionalProperties allOf anyOf const contains default definitions
    dependencies dependentRequired dependentSchemas description else enum examples exclusiveMaximum exclusiveMinimum
    format if items maxContains maximum maxItems maxLength maxProperties minContains minimum minItems minLength
    minProperties multipleOf not oneOf pattern patternProperties prefixItems properties propertyNames required then
    title type unevaluatedItems unevaluatedProperties uniqueItems""".split()  # noqa: SIM905
)

Schema = dict[str, Any]


def read_schema(name: str, given: Any) -> Schema:
    """A copy as plain JSON data, from a dict, a string of JSON or a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = _schema_of_class(name, given)
    if not isinstance(given, str | Mapping):
        raise refusal(name, "a JSON schema, as a dict, a string or a pydantic class", given)
    too_deep = InvalidInputError(f"{name} may be nested at most {MAX_SCHEMA_NESTING} deep, in JSON lists and objects")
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
    if schema and _KEYWORDS.isdisjoint(schema):  # It would allow anything, which cannot be what was meant.
        raise refusal(name, "a JSON schema, with keywords such as 'type' and 'properties'", schema)
    return schema


def referred_to(schema: Schema, root: Schema) -> Schema | None:
    """The definition of `root` that a schema's `$ref` names, if any."""
    section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    definitions = root.get(section) if section in DEFINITIONS else None
    target = definitions.get(name) if isinstance(definitions, dict) else None
    return target if isinstance(target, dict) else None


def _schema_of_class(name: str, model: Any) -> Schema:
    """A class would drop other keys, and a small model would write them for ever, so they are not allowed."""
    try:
        schema = model.model_json_schema()
    except Exception as error:  # the hooks of a class may raise anything
        raise InvalidInputError(f"{name} is the class {model.__name__}, which has no JSON schema: {error}") from error
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema
