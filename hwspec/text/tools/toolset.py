"""Reading a request's `tools`, `tool_choice` and `parallel_tool_calls`."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal, refuse_unknown
from hwspec.text.schemas import Schema, read_schema

MAX_TOOLS = 1024
MAX_TOOLS_CHARS = 2**20
NAME_CHARACTER = r"[\w.:/-]"  # No format has to escape one of these.
_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, eq=False)
class Toolset:
    """A request's tools, and what it says about calling them."""

    declared: Mapping[str, Tool]  # by name; the model is told of these
    callable: Mapping[str, Tool]  # none of them, the one that is named, or all
    must_call: bool
    parallel: bool  # whether an answer may have several calls
    num_chars: int  # as JSON


def read_toolset(tools: object, choice: object, parallel: object) -> Toolset | None:
    """None if there are no tools. The arguments are in the shapes of OpenAI's chat API."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise refusal("tools", f"a list of at most {MAX_TOOLS} tools", tools)
    if not isinstance(parallel, bool):
        raise refusal("parallel_tool_calls", "True or False", parallel)
    declared: dict[str, Tool] = {}
    num_chars = 0
    for index, given in enumerate(tools or ()):
        tool = _read_tool(f"tools[{index}]", given)
        if declared.setdefault(tool.name, tool) is not tool:
            raise InvalidInputError(f"tools has two named {tool.name!r}")
        if (num_chars := num_chars + len(json.dumps(tool.for_template(), ensure_ascii=False))) > MAX_TOOLS_CHARS:
            raise InvalidInputError(f"tools may have at most {MAX_TOOLS_CHARS:,} characters as JSON")
    if choice is None or choice in ("none", "auto"):
        offered = {} if choice == "none" else declared
        return Toolset(offered, offered, False, parallel, num_chars) if declared else None
    if choice != "required":
        name = _chosen_name(choice, declared)
        return Toolset(declared, {name: declared[name]}, True, False, num_chars)
    if not declared:
        raise InvalidInputError("tool_choice asks for a call, but there are no tools")
    return Toolset(declared, declared, True, parallel, num_chars)


def _read_tool(where: str, given: Any) -> Tool:
    if inspect.isfunction(given) or inspect.ismethod(given):
        given = _describe(where, given)
    if not isinstance(given, Mapping):
        raise refusal(where, "a function, or {'type': 'function', 'function': {'name': ..., 'parameters': ...}}", given)
    if given.get("type", "function") != "function":
        raise refusal(f"{where}.type", "'function'", given["type"])
    if not isinstance(function := given.get("function", given), Mapping):
        raise refusal(f"{where}.function", "an object with a name", function)
    # Some clients put `strict` beside `function`.
    fields = {name: value for name, value in {**given, **function}.items() if value is not None}
    known = ("type", "function", "name", "description", "parameters", "strict", "cache_control")
    refuse_unknown(fields, known, where)
    name, description, strict = fields.get("name"), fields.get("description", ""), fields.get("strict", False)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise refusal(f"{where}.name", "1 to 128 letters, digits and characters of '_-.:/'", name)
    if not isinstance(description, str):
        raise refusal(f"{where}.description", "a string", description)
    if not isinstance(strict, bool):
        raise refusal(f"{where}.strict", "true or false", strict)
    parameters = read_schema(f"{where}.parameters", fields.get("parameters", _NO_PARAMETERS)) or _NO_PARAMETERS
    if parameters.get("type", "object") != "object":
        raise refusal(f"{where}.parameters.type", "'object'", parameters["type"])
    return Tool(name, description, parameters, strict)


def _describe(where: str, function: Any) -> dict[str, Any]:
    """A Python function's name, docstring and annotations as a tool."""
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        described = get_json_schema(function)
    except Exception as error:  # transformers has an exception class for each fault
        raise InvalidInputError(f"{where} cannot be described: {error}") from error
    described["function"].pop("return", None)
    return described


def _chosen_name(choice: object, declared: Mapping[str, Tool]) -> str:
    name = choice
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and name in declared):
        raise refusal("tool_choice", "'none', 'auto', 'required' or one of the tools by name", name or choice)
    return name
