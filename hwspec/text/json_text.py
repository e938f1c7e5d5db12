"""Parsing JSON that a client wrote, beside other threads."""

from __future__ import annotations

import json
from typing import Any


def parse_json(text: str) -> Any:
    """`json.loads`, with numbers parsed in a Python function, which lets other threads take the GIL at each call.

    Lists and objects give no such chance, so the caller must limit how many there are.
    """
    return json.loads(text, parse_int=lambda word: int(word), parse_float=lambda word: float(word))


def nesting_of(value: object) -> int:
    """How many lists and objects stand inside each other in parsed JSON."""
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return depth
