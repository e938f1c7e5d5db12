"""A GGUF file's tokens, and which of them are special."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from dataclasses import dataclass

from hwspec.source.gguf.metadata import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MAX_TOKEN_CHARS = 2**10
MAX_ADDED_TOKEN_CHARS = 2**8

_NAMED = ("bos", "eos", "eot", "eom", "unknown", "padding")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file has others
# A file has room for few stop tokens, and often names only the end of a text. These end a turn in the families that
# have them.
_TURN_ENDS = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<end_of_turn>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|observation|>",
    }
)
_MARKER = re.compile(r"<.+>|\[.+\]")  # such as </s>
_PADDING = re.compile(r"\[PAD\d+\]")  # what converters put in the rows that the tokenizer has no token for


@dataclass(frozen=True)
class Tokens:
    texts: list[str]  # by id, without the padding at the end
    types: list[int]
    named: dict[str, int]  # the ids of those in `_NAMED` that the file has
    stops: list[int]  # the end-of-text token first

    @property
    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is split, and whether each is special."""
        kinds = (UNKNOWN, CONTROL, USER_DEFINED)
        return {index: kind != USER_DEFINED for index, kind in enumerate(self.types) if kind in kinds}


def read_tokens(metadata: Metadata) -> Tokens | None:
    """None if the file has no tokenizer."""
    keys = metadata.under("tokenizer.ggml")
    if (model := keys.text("model", "none")) in ("none", "no_vocab"):
        return None
    texts = keys.texts("tokens")
    types = keys.numbers("token_type", len(texts), [NORMAL] * len(texts))
    if not set(types) <= set(range(BYTE + 1)):
        raise keys.refusal("token_type", f"an array of types from 0 to {BYTE}")
    defaults = _SENTENCEPIECE_IDS if model == "llama" else {}
    ids = {name: _token_id(keys, name, defaults.get(name), len(texts)) for name in _NAMED}
    named = {name: index for name, index in ids.items() if index is not None}

    stops = _stops(texts, types, named)
    for index in stops:  # Older files give some of them as user-defined, and a user could then type one.
        if types[index] == USER_DEFINED:
            types[index] = CONTROL
    for name in ("bos", "eos"):  # A chat template writes these as text, which gives one token only if that is special.
        if name in named and _MARKER.fullmatch(texts[named[name]]):
            types[named[name]] = CONTROL
    _mark_padding(texts, types, last_named=max(named.values(), default=0))
    tokens = Tokens(texts, types, named, stops)
    _check_texts(keys, tokens)
    return tokens


def _token_id(keys: Metadata, name: str, default: int | None, count: int) -> int | None:
    key = f"{name}_token_id"
    stated = keys.value(key, default)
    if stated is None or (isinstance(stated, int) and stated in (-1, 2**32 - 1)):  # two more ways to write "none"
        return None
    if not (type(stated) is int and 0 <= stated < count):
        raise keys.refusal(key, f"one of the {count} tokens")
    return stated


def _stops(texts: list[str], types: list[int], named: dict[str, int]) -> list[int]:
    found = {
        text: index
        for index, text in enumerate(texts)
        if text in _TURN_ENDS and types[index] in (CONTROL, USER_DEFINED)
    }
    if "<|return|>" in found:  # In gpt-oss, <|end|> only closes one of an answer's messages.
        found.pop("<|end|>", None)
    return list(dict.fromkeys([*(named[name] for name in ("eos", "eot", "eom") if name in named), *found.values()]))


def _mark_padding(texts: list[str], types: list[int], last_named: int) -> None:
    """Drop the padding at the end. Any before that becomes special, so that it reads as no text either."""
    for index in reversed(range(len(texts))):
        text = texts[index]
        if not text or (types[index] != NORMAL and _PADDING.fullmatch(text)):
            if index == len(texts) - 1 > last_named:
                del texts[index], types[index]
            else:
                texts[index], types[index] = f"[PAD{index}]", CONTROL


def _check_texts(keys: Metadata, tokens: Tokens) -> None:
    texts = tokens.texts
    if not texts:
        raise keys.refusal("tokens", "an array of tokens")
    if len(set(texts)) < len(texts):
        raise keys.error(f"it has the token {reprlib.repr(Counter(texts).most_common(1)[0][0])} twice")
    for limit, some in (MAX_TOKEN_CHARS, texts), (MAX_ADDED_TOKEN_CHARS, [texts[index] for index in tokens.added]):
        if len(longest := max(some, key=len, default="")) > limit:
            raise keys.error(f"the token {reprlib.repr(longest)} has over {limit} characters")
