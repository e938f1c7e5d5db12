"""The precisions that are compared, and text to compare them on."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

LONG_TEXT = Path(__file__).parents[1] / "prompts/long.txt"  # model-written, and it does not repeat itself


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
