"""Rendering a conversation through a chat template, so that special tokens which a user types stay text."""

from __future__ import annotations

import itertools
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.options import refusal

MAX_MESSAGE_NESTING = 64
MAX_CONVERSATION_VALUES = 2**18  # its messages' fields, and all that is nested in them


class ChatRenderer:
    """Turns messages into pieces of text, which must be tokenized one by one.

    If the tokenizer saw a special token that a user typed, the user could forge a turn. So the text is cut after the
    first character of each such token, and the tokenizer never sees one whole.
    """

    def __init__(self, tokenizer: Any, special_tokens: Iterable[str], check_size: Callable[[str], None]) -> None:
        """`check_size` raises for a message's text that is too long to be worth searching."""
        self._tokenizer, self._check_size = tokenizer, check_size
        self._special_start = re.compile(f"(?={'|'.join(map(re.escape, special_tokens)) or '(?!)'}).", re.DOTALL)

    def render(self, messages: Sequence[object], template_options: Mapping[str, Any]) -> list[str]:
        cut = uuid.uuid4().hex  # a marker for the cuts that survives the template
        values = itertools.count()
        marked = [self._marked(message, cut, values) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(marked, tokenize=False, **template_options).split(cut)
        except Exception as error:  # a template may raise anything
            raise InvalidInputError(f"the chat template refused the conversation: {error}") from error

    def _marked(self, message: object, cut: str, values: Iterator[int]) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise refusal("a message", "a dict with a 'role' and a 'content'", message)
        content = message.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise refusal("a message's content", "a string or a list of text parts", content)
        self._check_size(content)
        return self._mark({**message, "content": content}, cut, values, MAX_MESSAGE_NESTING)

    def _mark(self, value: Any, cut: str, values: Iterator[int], depth: int) -> Any:
        """Mark the cuts in every nested string, since templates also print fields such as a tool call's arguments."""
        if next(values) >= MAX_CONVERSATION_VALUES:
            raise InvalidInputError(f"a conversation may hold at most {MAX_CONVERSATION_VALUES:,} fields and values")
        if isinstance(value, str):
            return self._special_start.sub(rf"\g<0>{cut}", value)
        if not isinstance(value, Mapping | list | tuple):
            return value
        if not depth:
            raise InvalidInputError(f"a message may be nested at most {MAX_MESSAGE_NESTING} deep")
        if isinstance(value, Mapping):
            return {
                self._mark(key, cut, values, 0): self._mark(item, cut, values, depth - 1) for key, item in value.items()
            }
        return [self._mark(item, cut, values, depth - 1) for item in value]


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
