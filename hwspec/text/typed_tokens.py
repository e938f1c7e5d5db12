"""Telling the special tokens that a chat template wrote from those that were typed into a message.

A typed one must stay text, or a user could forge a turn. But the template must see the messages as they are: many look
for a tag such as `</think>`. So the prompt's text is always that of the real messages, and further renderings with
marks only find out where in it the typed tokens are. With the mark 777, and the template "{{ content }}</s>":

    the message "a</s>" gives       a</s></s>
    with a mark, "a<777/s>" gives   a<777/s></s>     so the token at position 1 is typed

If the template looks for the token, the mark would change what it does. Then the template's own copies get the mark:

    "{{ content }}<777/s>" gives    a</s><777/s>     so the token at position 5 is the template's
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from hwspec.errors import PromptTooLongError
from hwspec.text.chat import ChatTemplate
from hwspec.text.messages import Message, map_strings
from hwspec.text.vocabulary import Vocabulary

MAX_TYPED_TOKENS = 2**16


@dataclass(frozen=True)
class ChatText:
    text: str
    typed: frozenset[int]  # where the special tokens start that must stay text


def _new_mark() -> str:
    """Only digits, which no filter of a template escapes or changes. It goes after a token's first character."""
    return str(10**30 + secrets.randbelow(9 * 10**30))


class TypedTokenFinder:
    """Finds typed tokens for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pattern = vocabulary.special_pattern
        self._beginnings = {text[:end] for text in vocabulary.special_ids for end in range(1, len(text))}
        self._longest = max(map(len, vocabulary.special_ids), default=0)
        self._written_mark = _new_mark()  # the same each time, so that a marked template is compiled once

    def find(self, template: ChatTemplate, messages: Sequence[Message], text: str) -> ChatText:
        """`text` is what `template` makes of `messages`."""
        mark = _new_mark()
        hidden, tokens = self._hide(messages, mark)
        if not tokens:
            return ChatText(text, frozenset())
        if (marked := _render_same(template, hidden, text, mark)) is not None:
            return ChatText(text, _marked_places(marked, mark))
        if found := self._find_among_tags(template, messages, text, tokens, mark):
            return found
        # The marks cannot be kept from changing the text, as when the template cuts messages short. The template then
        # does not get to see the typed tokens, since they must not become special.
        marked = template.render(hidden)
        return ChatText(marked.replace(mark, ""), _marked_places(marked, mark))

    def _find_among_tags(
        self, template: ChatTemplate, messages: Sequence[Message], text: str, tokens: set[str], mark: str
    ) -> ChatText | None:
        """For a template that looks for some of the typed tokens, its tags.

        Those stay visible, and the template's own copies of them are marked in its source instead. Any other is typed.
        """

        def is_tag(token: str) -> bool:
            return _render_same(template, self._hide(messages, mark, only={token})[0], text, mark) is None

        in_source = {token for token in tokens if token in template.source}
        # Tags that the template looks for together, as in "has neither", may each make no difference alone.
        for tags in set(filter(is_tag, in_source)), in_source:
            hidden, _ = self._hide(messages, mark, only=tokens - tags)
            if (marked := _render_same(template, hidden, text, mark)) is not None:
                break
        else:
            return None
        # Last first, so that a mark does not move the places that are still to be tried.
        for place in reversed([match.start() + 1 for match in self._tags_in(template.source, tags)]):
            trial = replace(template, source=template.source[:place] + self._written_mark + template.source[place:])
            # If the text changes, this copy is one that the template looks for, and not one that it writes.
            if (again := _render_same(trial, hidden, text, mark, self._written_mark)) is not None:
                template, marked = trial, again
        written = _marked_places(marked.replace(mark, ""), self._written_mark)
        typed = _marked_places(marked.replace(self._written_mark, ""), mark)
        return ChatText(text, typed | ({match.start() for match in self._tags_in(text, tags)} - written))

    def _tags_in(self, text: str, tags: Collection[str]) -> list[re.Match[str]]:
        return [match for match in self._pattern.finditer(text) if match[0] in tags]

    def _hide(
        self, messages: Sequence[Message], mark: str, only: Collection[str] | None = None
    ) -> tuple[list[Message], set[str]]:
        """The messages with a mark in each typed token, or in each that is in `only`, and the tokens that got one."""
        tokens, count = set(), 0

        def hide_token(token: str) -> str:
            nonlocal count
            if only is not None and token not in only:
                return token
            if (count := count + 1) > MAX_TYPED_TOKENS:
                raise PromptTooLongError(f"the conversation is too long: over {MAX_TYPED_TOKENS:,} special tokens")
            tokens.add(token)
            return token[0] + mark + token[1:]

        hidden = map_strings(messages, lambda text: self._pattern.sub(lambda match: hide_token(match[0]), text))
        for message in hidden:
            # A template may join parts with nothing between them, so a token can begin in one and end in the next.
            for part in message["content"][:-1] if isinstance(message.get("content"), list) else ():
                if beginning := self._unfinished_token(part.get("text", "").rstrip()):
                    before, _, after = part["text"].rpartition(beginning)
                    part["text"] = before + hide_token(beginning) + after
        return hidden, tokens

    def _unfinished_token(self, text: str) -> str | None:
        endings = (text[-length:] for length in range(min(self._longest, len(text)), 0, -1))
        return next((ending for ending in endings if ending in self._beginnings), None)


def _render_same(template: ChatTemplate, messages: Sequence[Message], text: str, *marks: str) -> str | None:
    """The rendering with its marks, if it is `text` without them."""
    if (marked := template.try_render(messages)) is None:
        return None
    unmarked = marked
    for mark in marks:
        unmarked = unmarked.replace(mark, "")
    return marked if unmarked == text else None


def _marked_places(marked: str, mark: str) -> frozenset[int]:
    """Where the character before each mark is, in the text without the marks."""
    return frozenset(end - 1 for end in accumulate(map(len, marked.split(mark)[:-1])))
