"""Narrowing the string formats in which llguidance allows what usual checkers refuse, such as February 29 of 2023."""

from __future__ import annotations

from typing import Any

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"(?:{_YEAR}-(?:(?:0[13-9]|1[0-2])-[0-9]{{2}}|02-(?:[01][0-9]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5].*"  # no leap second
# A string must match its format and this too.
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}.{_TIME}$"}
_DATA = ("const", "default", "enum", "examples")
_BY_NAME = ("$defs", "definitions", "patternProperties", "properties")


def with_exact_formats(schema: Any) -> Any:
    if isinstance(schema, list):
        return [with_exact_formats(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {keyword: _value_of(keyword, value) for keyword, value in schema.items()}
    if (pattern := _PATTERNS.get(str(schema.get("format")))) and isinstance(others := copy.get("allOf", []), list):
        copy["allOf"] = [*others, {"pattern": pattern}]
    return copy


def _value_of(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: with_exact_formats(each) for name, each in value.items()}
    return value if keyword in _DATA else with_exact_formats(value)
