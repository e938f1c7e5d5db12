"""Rendering a conversation through a chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.text.image_parts import ImagePlaceholders
from hwspec.text.messages import (
    Message,
    called_functions,
    read_message,
    with_joined_parts,
    with_parsed_arguments,
    with_parts,
    with_tool_calls,
)

_USUAL_ROLES = {"developer": "system", "function": "tool"}  # OpenAI's newer and older names, which few templates know
# For each role, the roles of a short conversation that has it and that templates take.
_TRIAL_ROLES = {
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
}
_TRIAL_TEXTS = ("first part", "second part")
# The role of a last message that carries the tools, so that special tokens typed into them are found like any others.
_TOOLS = object()


@dataclass(frozen=True)
class ChatTemplate:
    """A template with its options, which are those of transformers' `apply_chat_template`."""

    tokenizer: Any
    source: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, tokenizer: Any, options: Mapping[str, Any], has_tools: bool = False) -> ChatTemplate:
        """The template that `options` has as "chat_template", or the tokenizer's. That may have another for tools."""
        options = dict(options)
        try:
            source = tokenizer.get_chat_template(
                options.pop("chat_template", None), [] if has_tools else options.get("tools")
            )
        except (TypeError, ValueError) as error:  # The model has several templates, and none is the default.
            raise InvalidInputError(f"no chat template can be chosen: {error}") from None
        if not isinstance(source, str):
            raise refusal("chat_template", "a string", source)
        return cls(tokenizer, source, options)

    def render(self, messages: Sequence[Message]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"chat_template": self.source, **self.options}
        if messages[-1]["role"] is _TOOLS:
            messages, options["tools"] = messages[:-1], messages[-1]["tools"]
        try:
            if any(message.get("content", "") is None for message in messages):  # `apply_chat_template` would drop it
                return render_jinja_template([messages], **self.tokenizer.special_tokens_map | options)[0][0]
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise InvalidInputError(f"the chat template refused the conversation: {error}") from error

    def try_render(self, messages: Sequence[Message]) -> str | None:
        try:
            return self.render(messages)
        except InvalidInputError:
            return None

    def fit(
        self, conversation: Sequence[object], tools: Sequence[Message] = (), images: ImagePlaceholders | None = None
    ) -> tuple[list[Message], str]:
        """The messages in the form that this template reads, and their text.

        Templates differ in what they take, and do not say. So the forms are tried.
        """
        messages = self._fit_parts(self._fit_roles([read_message(message) for message in conversation]))
        if images:
            messages = images.for_template(messages, cache(partial(self._reads_images, images.token)))
        if "function_call" not in str(self.source):
            messages = [with_tool_calls(message) for message in messages]
        if tools:
            messages.append({"role": _TOOLS, "content": "", "tools": tools})
        return self._fit_calls(messages)

    def try_fit(self, conversation: Sequence[object], tools: Sequence[Message]) -> str:
        """The text, or "" if the template refuses the conversation."""
        try:
            return self.fit(conversation, tools)[1]
        except InvalidInputError:
            return ""

    def _fit_roles(self, messages: list[Message]) -> list[Message]:
        """A role gets its usual name if the template would refuse its message or leave it out."""
        unusual = {message["role"] for message in messages} & _USUAL_ROLES.keys()
        renamed = {role: _USUAL_ROLES[role] for role in unusual if _TRIAL_TEXTS[0] not in self._trial(role)}
        return [message | {"role": renamed.get(message["role"], message["role"])} for message in messages]

    def _fit_parts(self, messages: list[Message]) -> list[Message]:
        """Content stays a list of parts where the template reads one. Otherwise the parts are joined by line feeds.

        A template for images may read only lists, and leave out a string without an error. Strings then become parts.
        """
        if "image" in self.source:
            roles = {message["role"] for message in messages}
            only_parts = {role for role in roles if _TRIAL_TEXTS[0] not in self._trial(role)}
            messages = [with_parts(message) if message["role"] in only_parts else message for message in messages]
        roles = {message["role"] for message in messages if isinstance(message.get("content"), list)}
        as_parts = {role for role in roles if self._reads_parts(role)}
        return [message if message["role"] in as_parts else with_joined_parts(message) for message in messages]

    def _reads_parts(self, role: str) -> bool:
        text = self._trial(role, [{"type": "text", "text": text} for text in _TRIAL_TEXTS])
        # A template that expects a string fails, or leaves the list out, or prints it with the quotes of its strings.
        return all(part in text and f"'{part}'" not in text and f'"{part}"' not in text for part in _TRIAL_TEXTS)

    def _reads_images(self, token: str, role: str) -> bool:
        text = self._trial(role, [{"type": "image"}, {"type": "text", "text": _TRIAL_TEXTS[0]}])
        return token in text and _TRIAL_TEXTS[0] in text

    def _trial(self, role: str, content: object = _TRIAL_TEXTS[0]) -> str:
        """The text of a short conversation with one such message, or "" if the template refuses it."""
        roles = _TRIAL_ROLES.get(role, ("user", "assistant", role))
        return self.try_render([{"role": each, "content": content if each == role else "a"} for each in roles]) or ""

    def _fit_calls(self, messages: list[Message]) -> tuple[list[Message], str]:
        """Arguments can be an object or a string, and missing content can be absent, "" or None.

        Each form is right for some templates, and makes others fail, leave the call out, or print Python's spelling of
        a value. The form that reads best is taken, and of equals the first, which is transformers' usual one.
        """
        parsed = with_parsed_arguments(messages)
        forms = [parsed] if parsed == messages else [parsed, messages]
        if any("content" not in message for message in messages):
            fillers: tuple[Message, ...] = {}, {"content": ""}, {"content": None}
            forms = [[filler | message for message in form] for form in forms for filler in fillers]
        if len(forms) == 1:
            return parsed, self.render(parsed)
        rendered = [(form, text) for form in forms if (text := self.try_render(form)) is not None]
        # One call that has arguments shows how the template treats them all.
        functions = sorted(called_functions(parsed), key=lambda function: not function.get("arguments"))[:1]
        return max(rendered or [(parsed, self.render(parsed))], key=lambda each: _quality(each[1], functions))


def _quality(text: str, functions: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    """How often the text names the functions; then how little of it is Python's spelling of None or of arguments."""
    names = [str(function.get("name")) for function in functions]
    arguments = [function.get("arguments") for function in functions]
    spellings = [str(each) for each in arguments if each and isinstance(each, dict)]
    return sum(map(text.count, names)), -sum(map(text.count, ["None", *spellings]))
