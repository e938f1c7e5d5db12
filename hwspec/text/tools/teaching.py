"""Making up for what a chat template leaves out: the tools, earlier calls, or their results.

The conversation is rewritten, so that these reach the model as ordinary text of its messages.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hwspec.text.chat import ChatTemplate
from hwspec.text.messages import (
    Message,
    called_functions,
    calls_in,
    tool_call,
    with_joined_parts,
    with_parsed_arguments,
    with_tool_calls,
)
from hwspec.text.tools.formats import CallFormat, as_json
from hwspec.text.tools.toolset import Tool

# The wording was chosen on SmolLM2-1.7B. When results stood in tags, it wrote those tags and repeated the results.
_INSTRUCTIONS = """You have access to the following tools:
<tools>{tools}</tools>

If a tool is needed, reply with only the call, in this format:
{example}
Otherwise, or once you have the result, answer in plain words."""
_RESULT = "The tool returned: {}"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_PROBE = "probe1234"  # as a name, an id or a text


@dataclass(frozen=True)
class Abilities:
    """What a template puts into the prompt by itself."""

    system: bool
    tools: bool = False
    calls: bool = False
    several_calls: bool = False  # in one message
    results: bool = False

    @classmethod
    def of(cls, template: ChatTemplate, has_known_format: bool) -> Abilities:
        """Templates do not say, so it is tried. A format that hwspec cannot parse must not be shown to the model."""

        def shows(messages: Sequence[Message], tool_name: str | None = None) -> bool:
            tools = (
                [Tool(tool_name, "", {"type": "object", "properties": {}}, False).for_template()] if tool_name else []
            )
            return _PROBE in template.try_fit(messages, tools)

        def exchange(names: Sequence[str], result: str) -> list[Message]:
            calls = [tool_call(f"call{index:05}", name, {}) for index, name in enumerate(names)]
            results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
            return [question, {"role": "assistant", "tool_calls": calls}, *results]

        question = {"role": "user", "content": "a"}
        system = shows([{"role": "system", "content": _PROBE}, question])
        if not (has_known_format and shows([question], _PROBE)):
            return cls(system)
        calls, several_calls = shows(exchange([_PROBE], "a"), "f"), shows(exchange(["f", _PROBE], "a"), "f")
        return cls(system, True, calls, several_calls, results=shows(exchange(["f"], _PROBE), "f"))


def teach(
    messages: list[Message], tools: Sequence[Tool], format: CallFormat, able: Abilities, tags: Mapping[str, str]
) -> list[Message]:
    """The messages for a template with these abilities. `tags` is as for `CallFormat.write`."""
    messages = with_parsed_arguments([with_tool_calls(message) for message in messages])
    if not able.calls:
        messages = [_with_calls_as_text(message, format, tags) for message in messages]
    elif not able.several_calls:
        messages = _with_one_call_each(messages)
    if not able.results:
        messages = _with_results_as_text(messages)
    if format.has_short_ids:
        messages = [_with_short_ids(message) for message in messages]
    if tools and not able.tools:
        example = format.write([("tool_name", {"parameter_name": "value"})], tags)
        listed = as_json([tool.for_template() for tool in tools])
        messages = _with_instructions(messages, _INSTRUCTIONS.format(tools=listed, example=example), able.system)
    return messages


def _text_of(message: Message) -> str:
    return with_joined_parts(message).get("content", "")


def _with_instructions(messages: list[Message], instructions: str, has_system_role: bool) -> list[Message]:
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{_text_of(first)}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{_text_of(first)}"}, *rest]


def _with_calls_as_text(message: Message, format: CallFormat, tags: Mapping[str, str]) -> Message:
    if not (functions := called_functions([{"tool_calls": calls_in(message)}])):
        return message
    calls = format.write([(str(each.get("name")), each.get("arguments", {})) for each in functions], tags)
    kept = {name: value for name, value in message.items() if name not in ("tool_calls", "function_call")}
    return kept | {"content": "\n".join(filter(None, (_text_of(message), calls)))}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Results and the user's messages after them become one message, since some templates want roles to alternate."""
    turns: list[Message | list[str]] = []
    for message in messages:
        is_result = message["role"] in ("tool", "function")
        text = _RESULT.format(_text_of(message)) if is_result else _text_of(message)
        if turns and isinstance(turns[-1], list) and (is_result or message["role"] == "user"):
            turns[-1].append(text)
        else:
            turns.append([text] if is_result else message)
    return [{"role": "user", "content": "\n".join(turn)} if isinstance(turn, list) else turn for turn in turns]


def _with_one_call_each(messages: list[Message]) -> list[Message]:
    """Each call becomes a message of its own, followed by its result."""
    turns: list[list[Message]] = []
    by_id: dict[str, list[Message]] = {}  # the turns of the latest calls
    for message in messages:
        if calls := calls_in(message):
            parts = [message | {"tool_calls": calls[:1]}]
            parts += [{"role": "assistant", "tool_calls": [call]} for call in calls[1:]]
            turns += [[part] for part in parts]
            by_id = {str(call.get("id")): turn for call, turn in zip(calls, turns[-len(calls) :], strict=True)}
        elif message["role"] == "tool" and str(message.get("tool_call_id")) in by_id:
            by_id.pop(str(message.get("tool_call_id"))).append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _with_short_ids(message: Message) -> Message:
    """A conversation may have begun with another model, or a client may make its own ids."""

    def short(id: object) -> str:
        text = ascii(id).strip("'")
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    if calls := calls_in(message):
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message
