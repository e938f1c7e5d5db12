"""Rewriting a JSON schema into one that llguidance enforces. What the new one allows, the old one allows too."""

from __future__ import annotations

from typing import Any

from hwspec.text.schemas import DEFINITIONS

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"(?:{_YEAR}-(?:(?:0[13-9]|1[0-2])-[0-9]{{2}}|02-(?:[01][0-9]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5].*"  # no leap second
# A string must match its format and this too. llguidance would allow February 29 of any year.
_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}.{_TIME}$",
    **{f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab].*$" for version in range(1, 9)},  # pydantic's names
}
_ANY_STRING = ("binary", "directory-path", "file-path", "password", "path")  # formats that only say what it is for
_DATA = ("const", "default", "enum", "examples")
_BY_NAME = (*DEFINITIONS, "patternProperties", "properties")


def enforceable(schema: Any) -> Any:
    if isinstance(schema, list):
        return [enforceable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {keyword: _value_of(keyword, value) for keyword, value in schema.items()}
    _rewrite_format(copy)
    _require_tag(copy)
    return copy


def _rewrite_format(schema: dict[str, Any]) -> None:
    if not isinstance(format := schema.get("format"), str):
        return
    if format in _ANY_STRING:
        del schema["format"]
    elif format in _PATTERNS and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": _PATTERNS[format]}]
        schema["format"] = "uuid" if format.startswith("uuid") else format


def _require_tag(schema: dict[str, Any]) -> None:
    """The members of a discriminated union overlap if their tags have defaults, and so may be left out."""
    match schema:
        case {"oneOf": list(members), "discriminator": {"propertyName": str(tag)}}:
            schema["oneOf"] = [{"allOf": [member, {"required": [tag]}]} for member in members]


def _value_of(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: enforceable(each) for name, each in value.items()}
    return value if keyword in _DATA else enforceable(value)
