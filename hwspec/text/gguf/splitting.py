"""How a byte-level tokenizer cuts a text into words. A GGUF file only names the rule, in tokenizer.ggml.pre."""

from __future__ import annotations

from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each in turn cuts the pieces so far, before and after its matches
    whole_words: bool = False  # whether a word that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # whether the text is first normalized to NFC


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(number: str, symbols: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return "|".join((f"(?i:{_CONTRACTION})", _BEFORE_WORD + r"\p{L}+", number, symbols, _SPACES))


def _by_case(number: str, ending: str = "") -> str:
    """A capital letter starts a new word."""
    words = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}")
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_BY_NAMES = {
    ("gpt-2", "phi-2", "granite-docling", "mellum"): Rule((_GPT2,)),
    ("olmo", "mpt"): Rule((_GPT2,), composes=True),
    ("smollm", "refact", "starcoder", "codeshell", "exaone", "minerva-7b"): Rule((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Rule((_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Rule((_gpt4(_THREE_DIGITS),)),
    ("glm4",): Rule((_gpt4(_THREE_DIGITS),), whole_words=True),
    ("qwen2", "deepseek-r1-qwen"): Rule((_gpt4(_DIGIT),), composes=True),
    ("seed-coder",): Rule((_gpt4(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    ("tekken", "pixtral"): Rule((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    ("gpt-4o",): Rule((_by_case(_THREE_DIGITS, ending=f"(?i:{_CONTRACTION})?"),)),
    ("deepseek-coder",): Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}
RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names}
