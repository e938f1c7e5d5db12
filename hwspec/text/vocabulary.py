"""What each token reads as."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

INCOMPLETE = "\ufffd"  # what a tokenizer decodes part of a character to
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # how a SentencePiece vocabulary spells a byte
# A byte-level vocabulary spells each visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, 0x100))


class Vocabulary:
    """The decoding side of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.get_vocab()
        self._size = max(pieces.values()) + 1  # the model's `lm_head` may have more rows
        self.longest = max(map(len, pieces))  # in characters
        added = tokenizer.added_tokens_decoder
        self.special: dict[int, str] = {index: token.content for index, token in added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}  # special or not
        self.special_ids = {text: index for index, text in self.special.items()}
        self.special_pattern = re.compile(_any_of(self.special_ids))
        # Logprobs name the same tokens over and over.
        self.bytes_of = functools.cache(self._bytes_of)
        self.text_of = functools.cache(self._text_of)

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def decode_known(self, token_ids: Iterable[int]) -> str:
        """With special tokens, and without the rows that only pad the model's `lm_head`."""
        return self.decode([token for token in token_ids if token < self._size])

    def has_text(self, token: int, skip_special: bool) -> bool:
        return token < self._size and not (skip_special and token in self.special)

    def all_bytes(self, count: int) -> list[bytes]:
        """`bytes_of` each of the first `count` tokens, ten times as fast. It needs a tokenizer.json."""
        before = self._tokenizer.encode("a", add_special_tokens=False)
        skipped, known = len(self.decode(before)), range(min(count, self._size))
        texts = self._tokenizer.backend_tokenizer.decode_batch(
            [[*before, token] for token in known], skip_special_tokens=False
        )
        found = [
            self._bytes_of(token) if INCOMPLETE in texts[token] else texts[token][skipped:].encode() for token in known
        ]
        return found + [b""] * (count - len(found))

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token >= self._size:
            return b""
        if INCOMPLETE not in (alone := self.decode([token])):
            return self.decode([token, token])[len(alone) :].encode()  # at the start, a leading space may be dropped
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return alone.encode() if INCOMPLETE in piece else piece.translate(_TO_LATIN_1).encode("latin-1", "replace")

    def _text_of(self, token: int) -> str:
        """The same as text, with U+FFFD for part of a character."""
        return self.bytes_of(token).decode(errors="replace")


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of `words`.

    Words share their beginnings in it, as in "<(?:/s>|s>)", so a search costs the same however many there are.
    """
    if not words:
        return "(?!)"
    groups = groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if "" in words:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
