"""Where the parser puts what it finds, and what it holds back until it is sure."""

from __future__ import annotations

import secrets
import string

from hwspec.text.answers.form import AnswerForm
from hwspec.text.answers.json_values import Malformed, parsed
from hwspec.text.answers.parts import Kind, Part
from hwspec.text.answers.tags import Tags

# A client cannot be made to forget a call that it was sent. So a call that no grammar enforces waits until it is whole
# or has this many characters of arguments. Most malformed ones fail by then.
HELD_ARGUMENT_CHARS = 64


class Output:
    """Collects `parts`. Whitespace before a call or a closing tag belongs to the format, and is left out."""

    def __init__(self, form: AnswerForm, tags: Tags) -> None:
        self.parts: list[Part] = []
        self.num_calls = 0  # that have ended well
        self.is_reasoning = False
        self._tags, self._has_short_ids = tags, form.format.has_short_ids
        self._num_held_chars = 1 if form.enforces_calls else HELD_ARGUMENT_CHARS
        self._space: list[str] = []  # at the end of the text so far
        self._follows_call = False  # whether nothing but `_space` has come since one
        self._name: str | None = None
        self._arguments: list[str] = []
        self._num_argument_chars, self._is_call_sent = 0, False

    def add_text(self, kind: Kind, text: str) -> None:
        if words := text.rstrip():
            self._add(kind, "".join(self._space) + words)
            self._space, self._follows_call = [], False
        self._space.append(text[len(words) :])

    def add_content(self, text: str) -> None:
        self.add_text("content", text)

    def drop_space(self) -> None:
        self._space = []

    def send_space(self) -> None:
        if not self._follows_call:
            self._add("content", "".join(self._space))
        self.drop_space()

    def name_call(self, name: str) -> None:
        self._name = name
        self._send_call_if(self._num_argument_chars >= self._num_held_chars)

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self._num_argument_chars += len(text)
        if self._is_call_sent:
            self._add("arguments", text)
        self._send_call_if(self._num_argument_chars >= self._num_held_chars)

    def end_call(self) -> None:
        """Raises unless the call has a name and valid arguments."""
        if self._name is None:
            raise Malformed
        if not self._arguments:
            self.add_arguments("{}")
        parsed("".join(self._arguments), dict)
        self._send_call_if(True)
        self._close_call("call_end")
        self.num_calls += 1
        self._space, self._follows_call = [], True

    def break_call(self, written: str) -> None:
        self._close_call("call_broken")
        self.add_content(written)

    def _send_call_if(self, is_due: bool) -> None:
        if is_due and self._name and not self._is_call_sent:
            self._is_call_sent = True
            self.parts.append(Part("call", self._name, _new_id(self._has_short_ids)))
            self._add("arguments", "".join(self._arguments))

    def _close_call(self, kind: Kind) -> None:
        if self._is_call_sent:
            self.parts.append(Part(kind))
        self._name, self._arguments, self._num_argument_chars, self._is_call_sent = None, [], 0, False

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, self._tags.spelled(text)))


def _new_id(is_short: bool) -> str:
    if is_short:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"call_{secrets.token_hex(12)}"
