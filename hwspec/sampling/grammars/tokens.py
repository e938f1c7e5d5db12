"""A model's tokens as llguidance needs them."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

from hwspec.text.encoder import Encoder

# Forced text is tokenized again at each of its tokens, so only this much of it is looked at.
_LOOKAHEAD_BYTES = 512
_ANCHOR = "\x02"  # Text is tokenized after this, since SentencePiece would add a space at the start.


class TokenTable:
    """The bytes of each token, and the model's usual tokens for a text. It can be pickled.

    llguidance's own reader of tokenizers is not used. It takes every added token in angle brackets for a special one,
    and lets a normalizer change forced text. Here a grammar sees exactly what the detokenizer will show.
    """

    bos_token_id = None  # `llguidance.TokenizerWrapper` reads this, `eos_token_id`, `tokens` and `special_token_ids`.

    def __init__(self, encoder: Encoder, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.eos_token_ids = sorted(eos_token_ids)
        self.eos_token_id = self.eos_token_ids[0]
        self._tokenizer, self._real_ids = encoder.text_tokenizer
        self.tokens = encoder.vocabulary.all_bytes(vocab_size)
        special = {*eos_token_ids, *encoder.vocabulary.special}
        self.special_token_ids = frozenset(token for token in special if token < vocab_size)
        for token in self.special_token_ids:
            self.tokens[token] = encoder.vocabulary.special.get(token, f"<end {token}>").encode()

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of the start of `data`, which is UTF-8."""
        text = data[:_LOOKAHEAD_BYTES].decode(errors="ignore")
        found = self._tokenizer.encode(_ANCHOR + text, add_special_tokens=False).ids
        return self._ending_in(text.encode(), found) or self._longest_first(text.encode())

    def for_llguidance(self) -> Any:
        import llguidance

        wrapper = llguidance.TokenizerWrapper(self)
        wrapper.special_token_ids = list(self.special_token_ids)
        return llguidance.LLTokenizer(wrapper, eos_token=self.eos_token_ids)

    def _ending_in(self, data: bytes, found: list[int]) -> list[int] | None:
        """The last of the tokenizer's tokens, if they spell exactly `data`."""
        tokens, end = [], len(data)
        while end and found:
            token = found.pop()
            token = self._real_ids.get(token, token)
            if not (self._is_text(token) and data.endswith(self.tokens[token], 0, end)):
                return None
            tokens.append(token)
            end -= len(self.tokens[token])
        return None if end else tokens[::-1]

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokens for `data`, up to the first byte that has none."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._ids), None)) is None:
                break
            tokens.append(self._ids[data[start:end]])
            start = end
        return tokens

    def _is_text(self, token: int) -> bool:
        return token < len(self.tokens) and token not in self.special_token_ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.tokens) if self._is_text(token)}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))
