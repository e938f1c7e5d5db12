"""Sorting a command's arguments by flag, in hwspec's spelling or in vLLM's."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal

MAX_DOTS = 8  # in a flag such as --speculative-config.device_options.num_threads

# Text as it was typed, the position of a switch, or the object of a flag that takes JSON.
Value = str | bool | dict[str, Any]


@dataclass(frozen=True)
class Flag:
    name: str  # such as "--top-p"
    is_switch: bool = False
    off: str | None = None  # typer's flag that turns the switch off, if it has one
    repeats: bool = False
    takes_json: bool = False
    is_vllm_only: bool = False  # checked and then dropped, so that typer and its help never see it


@dataclass(frozen=True)
class Spelling:
    flag: Flag
    negates: bool = False


@dataclass
class Arguments:
    """What was typed after a command's name. A flag's values are in their order, and none is dropped yet."""

    values: dict[Flag, list[Value]] = field(default_factory=dict)
    json_keys: list[tuple[Flag, str, object]] = field(default_factory=list)  # from `--flag.key value`
    positional: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def find_flag(name: str, spellings: Mapping[str, Spelling]) -> Spelling | None:
    """As in vLLM, an underscore may stand for a dash."""
    return spellings.get(name.replace("_", "-"))


def sort_arguments(words: Sequence[str], spellings: Mapping[str, Spelling]) -> Arguments:
    arguments, rest = Arguments(), list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            arguments.positional += rest
            break
        if word.startswith("-") and word != "-":
            _take_flag(word, rest, spellings, arguments)
        else:
            arguments.positional.append(word)
    return arguments


def _take_flag(word: str, rest: list[str], spellings: Mapping[str, Spelling], arguments: Arguments) -> None:
    """Add the flag `word` to `arguments`, and remove its values from `rest`."""
    name, equals, attached = word.partition("=")
    name, dot, key = name.partition(".")
    spelling = find_flag(name, spellings)
    if spelling is None or not _has_form(spelling.flag, dotted=bool(dot), with_value=bool(equals)):
        arguments.unknown.append(word)
        return
    flag = spelling.flag
    if flag.is_switch:
        arguments.values.setdefault(flag, []).append(not spelling.negates)
        return
    if not (equals or rest):
        raise InvalidInputError(f"{word} needs a value")
    text = attached if equals else rest.pop(0)
    if dot and flag.is_vllm_only:
        text = json.dumps({key: json_or_text(text)})
    elif dot:
        arguments.json_keys.append((flag, key, json_or_text(text)))
        return
    values = arguments.values.setdefault(flag, [])
    values.append(text)
    # vLLM takes several names after this flag. Until the model is known, though, the next word is the model.
    knows_model = arguments.positional or any(given.name in ("--model", "--config") for given in arguments.values)
    if flag.name == "--served-model-name" and knows_model:
        while rest and not rest[0].startswith("-"):
            values.append(rest.pop(0))


def _has_form(flag: Flag, *, dotted: bool, with_value: bool) -> bool:
    if flag.is_switch:
        return not (dotted or with_value)
    return not dotted or flag.takes_json or flag.is_vllm_only


def set_json_key(entries: dict[str, Any], dotted_key: str, value: object) -> bool:
    """Set a key such as "device_options.num_threads", and say whether that replaced another value."""
    *outer_keys, key = dotted_key.split(".", MAX_DOTS)
    replaced = False
    for outer in outer_keys:
        if not isinstance(entries.get(outer), dict):
            replaced |= outer in entries
            entries[outer] = {}
        entries = entries[outer]
    replaced |= entries.get(key, value) != value
    entries[key] = value
    return replaced


def parse_json_object(flag: str, text: str) -> tuple[dict[str, Any], list[str]]:
    """The object, and the keys that it has more than once."""
    repeated: list[str] = []

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=to_dict)
    except (ValueError, RecursionError) as error:
        hint = """write it as '{"key": "value"}', quotes included"""
        raise InvalidInputError(f"{flag} is not valid JSON ({error}); {hint}") from None
    if not isinstance(value, dict):
        raise refusal(flag, "a JSON object", value)
    return value, repeated


def json_or_text(text: str) -> Any:
    """The value of a word that has no declared type: 3 is a number, and ngram a string."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"True": True, "False": False}.get(text, text)
