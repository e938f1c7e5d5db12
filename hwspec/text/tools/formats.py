"""How each family of models writes a tool call, and which of them a chat template belongs to."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

ARGUMENTS_TAG, CALL_ID_TAG = "[ARGS]", "[CALL_ID]"  # of the "named" style

Call = tuple[str, Any]  # a name and its arguments


@dataclass(frozen=True)
class CallFormat:
    """Calls stand between `opening` and `closing`, in one of these styles:

    object   {"name": "f", "arguments": {"a": 1}}
    list     [{"name": "f", "arguments": {"a": 1}}, ...]
    xml      <function=f><parameter=a>1</parameter></function>
    named    f[ARGS]{"a": 1}
    """

    style: Literal["object", "list", "xml", "named"]
    opening: str
    closing: str = ""
    padding: str = ""  # after `opening` and before `closing`
    separator: str = ""  # between two calls, unless they are in a list
    arguments_key: str = "arguments"
    may_be_bare: bool = False  # If so, `opening` comes only once, and may be left out at the start of an answer.
    has_short_ids: bool = False  # If so, the template takes only ids of nine letters and digits.

    @property
    def tags(self) -> tuple[str, ...]:
        """What may be a special token."""
        return self.opening, self.closing, ARGUMENTS_TAG, CALL_ID_TAG

    def write(self, calls: Sequence[Call], tags: Mapping[str, str]) -> str:
        """As the model would. `tags` has what to write in place of some of the tags."""
        bodies = [self._body(name, arguments, tags) for name, arguments in calls]
        if self.style == "list":
            bodies = [f"[{', '.join(bodies)}]"]
        if self.may_be_bare:
            return self.separator.join(bodies)
        opening, closing = (tags.get(tag, tag) for tag in (self.opening, self.closing))
        return self.separator.join(opening + self.padding + body + self.padding + closing for body in bodies)

    def _body(self, name: str, arguments: Any, tags: Mapping[str, str]) -> str:
        if self.style == "named":
            return name + tags.get(ARGUMENTS_TAG, ARGUMENTS_TAG) + as_json(arguments)
        if self.style == "xml" and isinstance(arguments, dict):
            values = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
            parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
            return f"<function={name}>\n{parameters}</function>"
        return as_json({"name": name, self.arguments_key: arguments})


HERMES = CallFormat("object", "<tool_call>", "</tool_call>", padding="\n", separator="\n")
# By vLLM's names for `tool_call_parser`.
FORMATS = {
    "granite": CallFormat("list", "<|tool_call|>"),
    "hermes": HERMES,
    "llama3_json": CallFormat("object", "<|python_tag|>", separator="; ", arguments_key="parameters", may_be_bare=True),
    "mistral": CallFormat("list", "[TOOL_CALLS]", has_short_ids=True),
    "qwen3_coder": replace(HERMES, style="xml"),
    "qwen3_xml": replace(HERMES, style="xml"),
    "smollm2": CallFormat("list", "<tool_call>", "</tool_call>"),
}
# A template belongs to the first of these whose texts it all has. None is a format that is not known.
_SIGNS = (
    (("<arg_key>",), None),
    (("<tool_call>", "<function=", "<parameter="), "qwen3_xml"),
    (("[TOOL_CALLS]",), "mistral"),
    (("<|tool_call|>", "<|start_of_role|>"), "granite"),
    (("<tool_call>",), "hermes"),
    (("ipython", '"parameters"'), "llama3_json"),
    (("SmolLM",), "smollm2"),
)


def find_format(parser: str | None, template: str) -> CallFormat | None:
    """The format that `parser` names, or else the template's, if it has one that is known."""
    name = parser or next((name for signs, name in _SIGNS if all(sign in template for sign in signs)), None)
    if name == "mistral" and ARGUMENTS_TAG in template:  # from version 11 of its tokenizer
        return replace(FORMATS[name], style="named")
    return FORMATS[name] if name else None


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
