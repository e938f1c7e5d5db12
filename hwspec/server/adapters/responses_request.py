"""The body of `/v1/responses`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from hwspec.server.adapters.body import (
    AdaptedBody,
    Conversation,
    Json,
    content_of,
    image_part,
    objects_of,
    refuse_others,
    string_of,
    texts_of,
    unsupported_type,
)
from hwspec.server.adapters.responses_answer import ResponsesAnswer
from hwspec.server.body import Body
from hwspec.server.errors import wrong

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
_STATELESS = "this server keeps no responses, so send the whole conversation as 'input'"
# A response repeats these fields of its request, with these values if the request has none.
_REPEATED: Mapping[str, object] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}


class ResponsesRequest(AdaptedBody):
    schema_field = "text.format.schema"
    ignored = Body.ignored | {"client_metadata", "stream_options"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),  # Reasoning comes in the clear.
        "top_logprobs": (0,),
        "truncation": ("disabled", "auto"),  # With either, an input that is too long is an error.
    }
    advice: ClassVar[Mapping[str, str]] = {
        "conversation": _STATELESS,
        "previous_response_id": _STATELESS,
        "messages": "use 'input'",
        "max_tokens": "use 'max_output_tokens'",
        "response_format": "use 'text' with 'format'",
    }

    input: str | list[Any] = Field(description="a string or a list of items")
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, description="an integer of at least 1")
    metadata: dict[str, str] | None = None
    parallel_tool_calls: bool = True
    reasoning: Json | None = None
    text: Json | None = None
    tool_choice: str | Json | None = Field(None, description="'none', 'auto', 'required' or a function")
    tools: list[Any] | None = None

    def answer(self, model: str) -> ResponsesAnswer:
        given = {name: value for name in _REPEATED if (value := getattr(self, name)) is not None}
        return ResponsesAnswer(model, {**_REPEATED, **given})

    def _chat_fields(self) -> Json:
        refuse_others(self.reasoning or {}, "reasoning", ("effort", "summary", "generate_summary"))
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "response_format": _response_format(self.text or {}),
            "tool_choice": self.tool_choice,
            "tools": self.tools,
        }

    def _messages(self) -> list[Json]:
        conversation = Conversation()
        if self.instructions:
            conversation.add("system", [self.instructions])
        if isinstance(self.input, str):
            conversation.add("user", [self.input])
        elif not self.input:
            raise wrong("input", "a string or a list of at least one item", self.input)
        else:
            for where, item in objects_of(self.input, "input"):
                _add_item(conversation, item, where)
        return conversation.messages()


def _add_item(conversation: Conversation, item: Json, where: str) -> None:
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
                raise wrong(f"{where}.role", "'user', 'assistant', 'system' or 'developer'", role)
            content = _content(item.get("content"), f"{where}.content")
            conversation.add("system" if role == "developer" else role, content)
        case "reasoning":
            name = "content" if item.get("content") else "summary"
            conversation.add_reasoning(
                texts_of(item.get(name) or [], f"{where}.{name}", ("reasoning_text", "summary_text"))
            )
        case "function_call":
            conversation.add_call(*(string_of(item, name, where) for name in ("call_id", "name", "arguments")))
        case "function_call_output":
            output = _content(item.get("output"), f"{where}.output")
            conversation.add("tool", output, tool_call_id=string_of(item, "call_id", where))
        case _:
            raise unsupported_type(item, where)


def _content(given: object, where: str) -> list[str | Json]:
    return content_of(given, where, _TEXT_PARTS, "input_image", _image)


def _image(part: Json, where: str) -> Json:
    refuse_others(part, where, ("type", "image_url", "detail"))  # The server keeps no files, so it has no file_id.
    return image_part(string_of(part, "image_url", where), part.get("detail"))


def _response_format(text: Json) -> Json | None:
    refuse_others(text, "text", ("format", "verbosity") if text.get("verbosity") == "medium" else ("format",))
    match text.get("format"):
        case None | {"type": "text"} | {"type": "json_object"} as format:
            return format
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case other:
            raise wrong("text.format", "of the type 'text', 'json_object', or 'json_schema' with a schema", other)
