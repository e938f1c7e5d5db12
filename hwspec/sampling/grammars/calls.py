"""The grammar of tool calls, in the model's own format. `hwspec.text.answers` parses all that it allows."""

from __future__ import annotations

import json
import re
from typing import Any

from hwspec.sampling.grammars.lark import Rules, either, literal
from hwspec.text.schemas import DEFINITIONS, Schema
from hwspec.text.tools.formats import ARGUMENTS_TAG, CallFormat
from hwspec.text.tools.parameters import Parameter
from hwspec.text.tools.toolset import Tool, Toolset

# A schema with no other keywords only lists parameters.
_OF_A_LIST = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "$schema",
    *DEFINITIONS,
}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# How the parser lets a call without an opening tag begin, up to its name. A space stands for any whitespace.
_BARE_START = r'/ \{ ("type" : "function" , )?"name" : /'.replace(" ", r"[ \t\r\n]*")
_PARAMETER_END = "\n</parameter>"
_FREE_VALUE = r'/(?s:.*\n)?/ "</parameter>"'  # An empty one needs no line of its own.
_ADDING_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


class CallRules:
    """Writes the rules for one request's calls. An answer ends with its last call."""

    def __init__(self, rules: Rules, format: CallFormat, toolset: Toolset, loose: bool) -> None:
        self._rules, self._format, self._parallel = rules, format, toolset.parallel
        self._after_names: dict[str, str] = {}  # by tool: what follows its name in a JSON object
        self._free_value = rules.shortest(_FREE_VALUE) if format.style == "xml" else ""
        self._call = rules.rule(either(*(self._call_of(tool, loose) for tool in toolset.callable.values())))

    def at_once(self, may_be_bare: bool) -> str:
        """Calls with nothing before them."""
        opening = self._rules.first_tag(self._format.opening)
        return f"{opening}{'?' if may_be_bare else ''} {self._after_opening()}"

    def after_text(self) -> str:
        """Any text, and calls from the first sign of one on."""
        rules = self._rules
        tagged = f"{rules.text_until(self._format.opening)} {self._after_opening()}"
        if not self._format.may_be_bare:
            return tagged
        bare = [
            f"{rules.shortest(f'{_BARE_START} {_quoted(name)}')} {rest}" for name, rest in self._after_names.items()
        ]
        return either(tagged, f"{either(*bare)} {self._more(literal(self._format.separator), self._call)}")

    def _after_opening(self) -> str:
        format, call = self._format, self._call
        padding, separator = literal(format.padding), literal(format.separator)
        rest = f"{padding} {call} {padding} {self._rules.tag(format.closing)}"
        if format.style == "list":
            return f'"[" {call} {self._more(literal(", "), call)} "]" {self._rules.tag(format.closing)}'
        opening = "" if format.may_be_bare else self._rules.tag(format.opening)
        return f"{rest} {self._more(f'{separator} {opening}', rest)}"

    def _more(self, separator: str, call: str) -> str:
        return f"({separator} {call})*" if self._parallel else ""

    def _call_of(self, tool: Tool, loose: bool) -> str:
        rules, format = self._rules, self._format
        schema = _closed(tool.parameters) if tool.strict or not loose else {"type": "object"}
        if format.style == "xml" and _lists_parameters(schema):
            parameters = " ".join(self._xml_parameter(tool, name, schema) for name in schema.get("properties", {}))
            return rules.rule(f"{literal(f'<function={tool.name}>' + chr(10))} {parameters} {literal('</function>')}")
        arguments = self._json(tool, schema)
        if format.style == "named":
            return f"{literal(tool.name)} {rules.tag(ARGUMENTS_TAG)} {arguments}"
        # The pieces are those of llguidance's JSON. Its lexer never goes back, so a longer one would shut out content
        # that begins in the same way.
        self._after_names[tool.name] = f'", " {_quoted(format.arguments_key)} ": " {arguments} "}}"'
        return f'"{{" {_quoted("name")} ": " {_quoted(tool.name)} {self._after_names[tool.name]}'

    def _xml_parameter(self, tool: Tool, name: str, schema: Schema) -> str:
        parameter, end = Parameter.of(name, schema), literal(_PARAMETER_END)
        if parameter.is_free_text:
            value = self._free_value
        elif parameter.words and not any("</parameter>" in word for word in parameter.words):
            words = [*parameter.words, *(["null"] if "null" in parameter.types else [])]
            value = self._rules.terminal(" | ".join(literal(word + _PARAMETER_END) for word in words))
        else:
            value = f"{self._json(tool, _with_definitions(schema['properties'][name], schema))} {end}"
        optional = "" if name in schema.get("required", ()) else "?"
        return f"({literal(f'<parameter={name}>' + chr(10))} {value} {literal(chr(10))}){optional}"

    def _json(self, tool: Tool, schema: Schema) -> str:
        return self._rules.json(f"the parameters of the tool {tool.name!r}", schema, lenient=not tool.strict)


def _quoted(text: str) -> str:
    return literal(f'"{text}"')


def _closed(schema: Schema) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    is_plain = "properties" in schema and _ADDING_PROPERTIES.isdisjoint(schema) and _requires_only_listed(schema)
    return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **schema}


def _requires_only_listed(schema: Schema) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _lists_parameters(schema: Schema) -> bool:
    """Whether each parameter can be enforced by itself. Otherwise the call is written as a JSON object."""
    if not (
        schema.keys() <= _OF_A_LIST and schema.get("additionalProperties") is False and _requires_only_listed(schema)
    ):
        return False
    properties = schema.get("properties", {})
    is_simple = all(isinstance(each, dict) and not {">", "\n"} & set(name) for name, each in properties.items())
    return is_simple and not _OTHER_REFERENCE.search(json.dumps(schema))


def _with_definitions(schema: dict[str, Any], root: Schema) -> Schema:
    if '"$ref"' not in json.dumps(schema):
        return schema
    return schema | {section: root[section] for section in DEFINITIONS if section in root}
