"""Building a transformers tokenizer from a GGUF file's keys."""

from __future__ import annotations

import reprlib
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from hwspec.errors import InvalidInputError
from hwspec.source.gguf.metadata import Metadata
from hwspec.text.gguf.splitting import RULES
from hwspec.text.gguf.tokens import NORMAL, Tokens, read_tokens

_SPACE = "\u2581"  # how SentencePiece spells it
_UNSUPPORTED_FLAGS = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")
_TRANSFORMERS_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def build_tokenizer(metadata: Metadata) -> Any | None:
    """None if the file has no tokenizer."""
    from transformers import PreTrainedTokenizerFast

    if (tokens := read_tokens(metadata)) is None:
        return None
    keys = metadata.under("tokenizer.ggml")
    if (kind := keys.text("model")) not in ("gpt2", "llama"):
        raise _unsupported(keys, "model", "gpt2, llama")
    for key in _UNSUPPORTED_FLAGS:
        if keys.flag(key, False):
            raise _unsupported(keys, key, "false")
    backend, adds_bos = _byte_level(keys, tokens) if kind == "gpt2" else (_sentencepiece(keys, tokens), True)
    is_phi3 = kind == "llama" and metadata.text("general.architecture", "") == "phi3"
    _add_tokens(backend, tokens, strips_after=is_phi3)
    backend.post_processor = _post_processor(keys, tokens, adds_bos)
    named = {name: tokens.named[key] for key, name in _TRANSFORMERS_NAMES.items() if key in tokens.named}
    special = {name: tokens.texts[index] for name, index in named.items() if tokens.added.get(index)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_chat_template(metadata), **special)
    # The constructor makes the tokens that it gets special, so an ordinary one like "!" would vanish from answers.
    for name in ("bos_token", "eos_token"):
        if name in named and name not in special:
            setattr(tokenizer, name, tokens.texts[named[name]])
    return tokenizer


def _byte_level(keys: Metadata, tokens: Tokens) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it adds BOS by default."""
    if (rule := RULES.get(keys.text("pre", None))) is None:
        raise _unsupported(keys, "pre", ", ".join(RULES))
    ids = {text: index for index, text in enumerate(tokens.texts)}
    backend = Tokenizer(models.BPE(ids, _listed_merges(keys, ids), ignore_merges=rule.whole_words))
    if keys.flag("normalizer.nfc", rule.composes):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return backend, rule.adds_bos


def _listed_merges(keys: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.texts("merges", []):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise keys.error(f"the merge {reprlib.repr(merge)} does not join two tokens into a third")
        merges.append((left, right))
    return merges


def _sentencepiece(keys: Metadata, tokens: Tokens) -> Tokenizer:
    ids = {text: index for index, text in enumerate(tokens.texts)}
    unknown = tokens.texts[tokens.named["unknown"]] if "unknown" in tokens.named else None
    merges = _merges_by_score(keys, tokens, ids)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.NFC()] if keys.flag("normalizer.nfc", False) else []
    encoding.append(normalizers.Replace(" ", _SPACE))
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.flag("add_space_prefix", True):  # It comes at the start, and after each special token.
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _merges_by_score(keys: Metadata, tokens: Tokens, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece always joins the two neighbours that make the token with the highest score."""
    count = len(keys.value("tokens"))
    scores = keys.numbers("scores", count, [0.0] * count)
    ordinary = [index for index, kind in enumerate(tokens.types) if kind == NORMAL]
    texts = [tokens.texts[index] for index in sorted(ordinary, key=lambda index: -scores[index])]
    return [
        (text[:cut], text[cut:])
        for text in texts
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]


def _add_tokens(backend: Tokenizer, tokens: Tokens, strips_after: bool) -> None:
    """With `strips_after`, the tokens that mark turns swallow the white space after them. No key says so."""
    added = []
    for index, is_special in tokens.added.items():
        text = tokens.texts[index]
        rstrip = strips_after and text not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(AddedToken(text, special=is_special, normalized=False, rstrip=rstrip))
    backend.add_tokens(added)


def _post_processor(keys: Metadata, tokens: Tokens, adds_bos: bool) -> Any:
    wanted = {"bos": keys.flag("add_bos_token", adds_bos), "eos": keys.flag("add_eos_token", False)}
    before, after = ([name] if is_wanted and name in tokens.named else [] for name, is_wanted in wanted.items())
    special = [
        {"id": name, "ids": [tokens.named[name]], "tokens": [tokens.texts[tokens.named[name]]]}
        for name in (*before, *after)
    ]
    return processors.TemplateProcessing([*before, "$A", *after], special_tokens=special)


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    """One template, or several by name, as transformers keeps them."""
    default = metadata.text("tokenizer.chat_template", None)
    others = metadata.under("tokenizer.chat_template")
    if not (named := {name: others.text(name) for name in others.unread()}):
        return default
    return named if default is None else named | {"default": default}


def _unsupported(keys: Metadata, key: str, supported: str) -> InvalidInputError:
    return keys.error(
        f"{keys.prefix}{key} is {keys.shown(key)}, which is not supported; supported: {supported}. Name the original "
        "model's repository as tokenizer= (--tokenizer)"
    )
