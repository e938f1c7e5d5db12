"""From tokens to text that can be streamed: whole characters, and no part of a stop string."""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\ufffd"  # what a tokenizer decodes part of a character to
_CHARACTER_TOKENS = 4  # a UTF-8 character has at most this many bytes, and so tokens
_MOST_HELD_TOKENS = 8
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # how a SentencePiece vocabulary spells a byte
# A byte-level vocabulary spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, 0x100))


class Vocabulary:
    """The decoding side of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = max(tokenizer.get_vocab().values()) + 1  # the model's `lm_head` may have more rows
        added = tokenizer.added_tokens_decoder
        self.special = {index: token.content for index, token in added.items() if token.special}
        self.name = functools.cache(lambda token: self.decode([token]))  # logprobs name the same tokens over and over
        self.bytes_of = functools.cache(self._bytes_of)

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def has_text(self, token: int, skip_special: bool) -> bool:
        return token < self._size and not (skip_special and token in self.special)

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token >= self._size:
            return b""
        if _INCOMPLETE not in (alone := self.name(token)):
            return self.decode([token, token])[len(alone) :].encode()  # at the start, a leading space may be dropped
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return alone.encode() if _INCOMPLETE in piece else piece.translate(_TO_LATIN_1).encode("latin-1", "replace")


class Detokenizer:
    """Decodes one token at a time, in constant time each, such that the pieces join to one decode of them all.

    Each token is decoded after the ones before it, the prompt's included, because they decide its leading space.
    The `tokenizers` library's own stream is not used: it holds back a run of invalid bytes for as long as it lasts.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool) -> None:
        self._vocabulary, self._skip_special = vocabulary, skip_special
        self._context: list[int] = []  # tokens whose text, `_context_text`, was already returned
        self._context_text = ""
        self._held: list[int] = []
        tail = [token for token in prompt[-_CHARACTER_TOKENS:] if vocabulary.has_text(token, skip_special)]
        for start in reversed(range(len(tail))):
            if _INCOMPLETE not in (text := vocabulary.decode(tail[start:])):
                self._context, self._context_text = tail[start:], text
                break

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if not self._vocabulary.has_text(token, self._skip_special):
            return ""
        self._held.append(token)
        text = self.rest()
        if not text.endswith(_INCOMPLETE):
            self._settle(self._held if len(self._held) <= _CHARACTER_TOKENS else self._held[-1:], 0)
            return text
        if len(self._held) < _MOST_HELD_TOKENS:
            return ""
        self._settle(self._held[-_CHARACTER_TOKENS:], 1)  # only the last character can still become a real one
        return text[:-1]

    def rest(self) -> str:
        """The text held back, as it reads if no more tokens come."""
        text = self._vocabulary.decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # With byte fallback, one invalid byte turns a whole run of byte tokens into U+FFFD, the context's included.
        return self._vocabulary.decode(self._held)

    def _settle(self, context: list[int], unsent: int) -> None:
        text = self._vocabulary.decode(context)
        self._context, self._context_text, self._held = context, text[: len(text) - unsent], []


class StopStrings:
    """Passes text through up to the first stop string, holding back only what may be the start of one."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = sorted(stops), include
        self.held = ""

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that it completed, if any and if `may_stop`."""
        seen, text, self.held = len(self.held), self.held + text, ""
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop)) for stop in self._stops if may_stop]
        if matches := [match for match in starts if match[0] >= 0]:
            start, length = min(matches)
            return text[: start + length * self._include], text[start : start + length]
        # A position that cannot start a stop string is never searched again, so the total is one search per character.
        safe = next((start for start in range(len(text)) if self._starts_a_stop(text[start:])), len(text))
        self.held = text[safe:]
        return text[:safe], None

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
