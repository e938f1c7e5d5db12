"""The precisions that are compared, and text to compare them on."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LONG_TEXT = Path(__file__).parents[1] / "prompts/long.txt"  # model-written, and it does not repeat itself


def chat_tokens(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def long_prompt(tokenizer: Any, length: int) -> list[int]:
    """A request for a summary, with its text cut to length."""
    text = tokenizer.decode(tokenizer.encode(LONG_TEXT.read_text("utf-8"), verbose=False)[:length])
    prompt = chat_tokens(tokenizer, [{"role": "user", "content": f"{text}\n\nSummarize the text above in detail."}])
    if len(prompt) < length:
        raise SystemExit(f"a long prompt can have at most {len(prompt)} tokens, the length of {LONG_TEXT.name}")
    return prompt[: length - 24] + prompt[-24:]


@dataclass(frozen=True)
class Precision:
    name: str
    quantization: str | None  # hwspec's
    gguf_type: str  # llama.cpp's
    flag: str  # for its GGUF file

    @property
    def title(self) -> str:
        return f"{self.name} against {self.gguf_type}"

    def gguf(self, options: argparse.Namespace) -> Path | None:
        return getattr(options, self.name)


UNQUANTIZED = Precision("16-bit", None, "F16 or BF16", "--16-bit")
PRECISIONS = (UNQUANTIZED, Precision("int8", "int8", "Q8_0", "--q8-0"), Precision("int4", "int4", "Q4_0", "--q4-0"))
