"""From the messages that clients send to those that chat templates expect."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.text.json_text import parse_json

MAX_MESSAGE_NESTING = 64
MAX_CONVERSATION_VALUES = 2**18  # its messages' fields, and all that is nested in them

Message = dict[str, Any]


def read_message(message: object) -> Message:
    """A message without its empty fields. Its content is a string or text parts; an assistant's may be missing."""
    if dump := getattr(message, "model_dump", None):  # an answer of the openai client, appended as it came
        message = dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refusal("a message", "a dict with a 'role' and a 'content'", message)
    # Templates ask whether a message has a field such as tool_calls, and not whether it is empty.
    fields = {name: value for name, value in message.items() if value is not None}
    if isinstance(calls := fields.get("tool_calls"), list | tuple) and not calls:
        del fields["tool_calls"]
    content = fields.get("content")
    if content is None and fields["role"] == "assistant":
        content = fields.get("refusal")
        if content is None:
            return fields
    return fields | {"content": content if isinstance(content, str) else _text_parts(content)}


def with_joined_parts(message: Message) -> Message:
    parts = message.get("content")
    return message | {"content": "\n".join(part["text"] for part in parts)} if isinstance(parts, list) else message


def with_parts(message: Message) -> Message:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def with_tool_calls(message: Message) -> Message:
    """Turn the older `function_call` into `tool_calls`."""
    if "function_call" not in message or "tool_calls" in message:
        return message
    return message | {"tool_calls": [{"type": "function", "function": message["function_call"]}]}


def with_parsed_arguments(messages: Sequence[Message]) -> list[Message]:
    """OpenAI's clients send a call's arguments as a string of JSON, and templates expect the object."""
    copies = map_strings(messages, lambda text: text)
    unparsed = [function for function in called_functions(copies) if isinstance(function.get("arguments"), str)]
    # Parsing holds the GIL, so millions of lists are refused without it.
    if sum(function["arguments"].count(mark) for function in unparsed for mark in "[{") > MAX_CONVERSATION_VALUES:
        raise _too_many_values()
    for function in unparsed:
        function["arguments"] = _json_object(function["arguments"])
    return copies


def tool_call(id: str | None, name: str, arguments: object) -> dict[str, Any]:
    """An entry of a message's `tool_calls`."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls_in(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def called_functions(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Each has a name and arguments."""
    functions = []
    for message in messages:
        functions += [call.get("function", call) for call in calls_in(message)]
        functions.append(message.get("function_call"))
    return [function for function in functions if isinstance(function, dict)]


def map_strings(messages: Sequence[Message], change: Callable[[str], str]) -> list[Message]:
    """A copy with every nested string changed, keys too. Raises for a conversation past the limits."""
    room = MAX_CONVERSATION_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal room
        if (room := room - 1) < 0:
            raise _too_many_values()
        if isinstance(value, str):
            return change(value)
        if dump := getattr(value, "model_dump", None):
            value = dump(exclude_none=True)
        if not isinstance(value, Mapping | list | tuple):
            return value
        if not depth:
            raise InvalidInputError(f"a message may be nested at most {MAX_MESSAGE_NESTING} deep")
        if isinstance(value, Mapping):
            return {copy(key, 0): copy(item, depth - 1) for key, item in value.items()}
        return [copy(item, depth - 1) for item in value]

    return [copy(message, MAX_MESSAGE_NESTING) for message in messages]


def _text_parts(content: object) -> list[dict[str, str]]:
    if isinstance(content, list | tuple):
        texts = [_text_of(part) for part in content]
        if all(isinstance(text, str) for text in texts):
            return [{"type": "text", "text": text} for text in texts]
    raise refusal("a message's content", "a string or a list of text parts and images", content)


def _text_of(part: Any) -> Any:
    if isinstance(part, Mapping) and part.get("type") in ("text", "refusal"):
        return part.get(part["type"])
    return part


def _json_object(text: str) -> Any:
    """A model may have written arguments that are no JSON object. Those stay as they were written."""
    try:
        value = parse_json(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict) else text


def _too_many_values() -> InvalidInputError:
    return InvalidInputError(f"a conversation may hold at most {MAX_CONVERSATION_VALUES:,} fields and values")
