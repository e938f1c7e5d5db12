"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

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
    text_of,
    texts_of,
    unsupported_type,
)
from hwspec.server.adapters.messages_answer import MessagesAnswer
from hwspec.server.errors import wrong
from hwspec.server.protocol import MAX_STOP_CHARS, MAX_STOPS, Stop

_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming")


class CountTokensRequest(AdaptedBody):
    schema_field = "output_config.format.schema"
    ignored = frozenset({"cache_control", "inference_geo", "metadata", "service_tier"})
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        "mcp_servers": ([],),
    }
    advice: ClassVar[Mapping[str, str]] = {
        "output_format": "use 'output_config' with 'format'",
        "response_format": "use 'output_config' with 'format'",
        "thread": "this server keeps no messages, so send the whole conversation",
        "stop": "use 'stop_sequences'",
    }

    messages: list[Any] = Field(min_length=1, description="a list of at least one message")
    system: str | list[Any] | None = Field(None, description="a string or a list of text blocks")
    thinking: Json | None = None
    tools: list[Any] | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None

    def _chat_fields(self) -> Json:
        config, messages = self.output_config or {}, self._messages()
        refuse_others(config, "output_config", ("format", "effort"))
        return {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            "chat_template_kwargs": _thinking(self.thinking) | (self.chat_template_kwargs or {}),
            "reasoning_effort": config.get("effort"),
            "response_format": _response_format(config.get("format")),
            "tools": [_tool(tool, where) for where, tool in objects_of(self.tools or [], "tools")],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": not (self.tool_choice or {}).get("disable_parallel_tool_use"),
        }

    def _messages(self) -> list[Json]:
        conversation = Conversation()
        if self.system:
            conversation.add("system", texts_of(self.system, "system", ["text"]))
        for where, message in objects_of(self.messages, "messages"):
            if (role := message.get("role")) not in ("user", "assistant", "system"):
                raise wrong(f"{where}.role", "'user', 'assistant' or 'system'", role)
            if isinstance(content := message.get("content"), str):
                conversation.add(role, [content])
            else:
                _add_blocks(conversation, role, content, f"{where}.content")
        return conversation.messages()


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1, description="an integer of at least 1")
    stop_sequences: list[Stop] | None = Field(
        None,
        max_length=MAX_STOPS,
        description=f"a list of at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS} characters",
    )

    def answer(self, model: str) -> MessagesAnswer:
        return MessagesAnswer(model)

    def _chat_fields(self) -> Json:
        return super()._chat_fields() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences}


def _add_blocks(conversation: Conversation, role: str, blocks: object, where: str) -> None:
    """A user's tool results become messages of their own, before its text."""
    content: list[str | Json] = []
    has_results = False
    for place, block in objects_of(blocks, where, "a string or a list of blocks"):
        match role, block.get("type"):
            case "assistant", "thinking":
                conversation.add_reasoning([string_of(block, "thinking", place)])
            case "assistant", "redacted_thinking":  # Only the model that wrote it can read it.
                pass
            case "assistant", "tool_use":
                if not isinstance(arguments := block.get("input"), dict):
                    raise wrong(f"{place}.input", "an object", arguments)
                conversation.add_call(string_of(block, "id", place), string_of(block, "name", place), arguments)
            case "user", "tool_result":
                conversation.add("tool", _result(block, place), tool_call_id=string_of(block, "tool_use_id", place))
                has_results = True
            case "user", "image":
                content.append(_image(block, place))
            case _:
                content.append(text_of(block, place, ["text"]))
    if content or not has_results:
        conversation.add(role, content)


def _result(block: Json, where: str) -> list[str | Json]:
    content = content_of(block.get("content") or "", f"{where}.content", ["text"], "image", _image)
    if not block.get("is_error"):
        return content
    message = "\n".join(each for each in content if isinstance(each, str))
    return [f"Error: {message}", *(each for each in content if not isinstance(each, str))]


def _image(block: Json, where: str) -> Json:
    match source := block.get("source"):
        case {"type": "base64", "data": str() as data}:
            return image_part(f"data:;base64,{data}")
        case {"type": "url", "url": str() as url}:
            return image_part(url)
    raise wrong(f"{where}.source", "of the type 'base64' with data, or 'url' with a data: URL", source)


def _tool(tool: Json, where: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported_type(tool, where)
    refuse_others(tool, where, _TOOL_FIELDS)
    if not isinstance(schema := tool.get("input_schema"), dict):
        raise wrong(f"{where}.input_schema", "a JSON schema", schema)
    return {"parameters": schema, **{name: tool.get(name) for name in ("name", "description", "strict")}}


def _tool_choice(choice: Json | None) -> Json | str:
    refuse_others(choice or {}, "tool_choice", ("type", "name", "disable_parallel_tool_use"))
    match choice:
        case None | {"type": "auto"}:
            return "auto"
        case {"type": "none"}:
            return "none"
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": name}:
            return {"type": "function", "name": name}
    raise wrong("tool_choice", "of the type 'auto', 'any', 'none', or 'tool' with a name", choice)


def _thinking(thinking: Json | None) -> dict[str, bool]:
    if thinking is None:
        return {}
    refuse_others(thinking, "thinking", ("type", "budget_tokens", "display"))
    if thinking.get("type") not in ("enabled", "adaptive", "disabled"):
        raise wrong("thinking.type", "'enabled', 'adaptive' or 'disabled'", thinking.get("type"))
    return {"enable_thinking": thinking["type"] != "disabled"}


def _response_format(format: object) -> Json | None:
    match format:
        case None:
            return None
        case {"type": "json_schema", "schema": dict() as schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise wrong("output_config.format", "of the type 'json_schema', with a schema", format)
