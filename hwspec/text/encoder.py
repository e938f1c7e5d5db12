"""From text to token ids, at a cost that the number of tokens wanted bounds, however long the text is."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from hwspec.errors import InvalidInputError
from hwspec.text.vocabulary import Vocabulary

# Tokenizing takes about 200 bytes for each token and 70 for each character. So a text that may have far too many tokens
# is first counted in pieces. That count is only an estimate, so it must pass the limit by a margin.
PIECE_CHARS = 8192
_MARGIN = 1.25


class Encoder:
    """The encoding side of a transformers tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer, self.vocabulary = tokenizer, vocabulary
        self._alias_prefix = uuid.uuid4().hex
        self._line_feed = self._encode("\n")
        plain, wrapped = self._encode("a"), tokenizer.encode("a")
        start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(plain)] == plain), 0)
        self._opening, self._closing = wrapped[:start], wrapped[start + len(plain) :]

    def encode(self, text: str, typed: Collection[int] | None = None) -> list[int]:
        """Special tokens in `text` get their ids, except those that start at a position in `typed`, which stay text.

        With `typed`, even an empty one, so does text that only the tokenizer's normalizer would make a special token.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"the text is not valid Unicode at character {error.start}") from None
        if not typed:
            token_ids = self._encode(text)
            if typed is None or not self._has_unwritten_special(text, token_ids):
                return token_ids
        return self._encode_through_aliases(text, typed)

    def spellings(self, text: str) -> set[tuple[int, ...]]:
        """The tokens of `text` at the start of a text, and within one. SentencePiece adds a space to the first only."""
        line, within = self._line_feed, self.encode(f"\n{text}")
        found = [self.encode(text), within[len(line) :] if within[: len(line)] == line else []]
        return {tuple(token_ids) for token_ids in found if token_ids}

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Add what the tokenizer puts around a text, such as BOS, unless the text itself begins with it."""
        opening = [] if token_ids[: len(self._opening)] == self._opening else self._opening
        return opening + token_ids + self._closing

    def start_of_tail(self, text: str, num_tokens: int) -> int:
        """Where the text's last part starts that has surely more than `num_tokens` tokens, but not far more; or 0."""
        if len(text) <= max(PIECE_CHARS, num_tokens // 2):  # A character has at most four bytes.
            return 0
        missing = num_tokens * _MARGIN
        for start in range(len(text) - PIECE_CHARS, 0, -PIECE_CHARS):
            piece = text[start : start + PIECE_CHARS].encode(errors="replace").decode()
            missing -= len(self._encode(piece)) - self.vocabulary.longest  # A cut can break up a long token.
            if missing < 0:
                return start
        return 0

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def _has_unwritten_special(self, text: str, token_ids: list[int]) -> bool:
        vocabulary, unknown = self.vocabulary, self._tokenizer.unk_token_id
        num_special = sum(token in vocabulary.special and token != unknown for token in token_ids)
        return num_special > len(vocabulary.special_pattern.findall(text))

    def _encode_through_aliases(self, text: str, typed: Collection[int]) -> list[int]:
        """Write each real special token as a secret alias, for a tokenizer that knows special tokens only by those.

        The text is then still tokenized in one piece. Cutting it at a typed token would change the tokens around the
        cut, and a SentencePiece tokenizer would add a space there.
        """
        vocabulary, unknown = self.vocabulary, self._tokenizer.unk_token_id
        aliased = vocabulary.special_pattern.sub(
            lambda match: match[0] if match.start() in typed else self._alias(vocabulary.special_ids[match[0]]), text
        )
        twin, real_ids = self.text_tokenizer
        (encoding,) = twin.encode_batch([aliased], add_special_tokens=False)  # unlike `encode`, it releases the GIL
        token_ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in real_ids:
                token_ids.append(real_ids[token])
            elif token in vocabulary.special and (token != unknown or vocabulary.special[token] in aliased[start:end]):
                token_ids += self._spelled_out(vocabulary.special[token])
            else:
                token_ids.append(token)
        return token_ids

    def _spelled_out(self, special: str) -> Iterator[int]:
        """Some models also have a special token as an ordinary piece, and build it from typed text."""
        return (token.id for character in special for token in self.text_tokenizer[0].model.tokenize(character))

    def _alias(self, token: int) -> str:
        return f"{self._alias_prefix}{token};"

    @cached_property
    def text_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A twin that finds no special token in ordinary text, and the real id of each of its added tokens."""
        if not self._tokenizer.is_fast:
            raise InvalidInputError("a message holds a special token, which only a tokenizer.json can keep as text")
        own = self._tokenizer.backend_tokenizer
        twin = Tokenizer(own.model)
        twin.normalizer, twin.pre_tokenizer = own.normalizer, own.pre_tokenizer
        added = {
            index: AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.special
            else token
            for index, token in own.get_added_tokens_decoder().items()
        }
        twin.add_tokens(list(added.values()))
        return twin, {twin.token_to_id(token.content): index for index, token in added.items()}
