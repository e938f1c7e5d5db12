"""The options of a training run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from hwspec.config import MAX_GIB
from hwspec.errors import InvalidInputError
from hwspec.options import Options

MAX_MINUTES = 525_600
DEFAULT_DRAFT_VOCAB_SIZE = 16_384


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Options):
    """`docs/train-head.md` describes each one."""

    minutes: float = 30.0  # over all runs into one folder
    prompts: Path | None = None
    text: Path | None = None
    kv_sharing_layer: int | None = None
    draft_vocab_size: int | None = None  # None: that of the folder's EAGLE head, or else the default
    max_disk: float = 16.0  # GiB
    max_tokens: int = 160
    temperature: float = 0.6
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_number("minutes", 0, MAX_MINUTES, above_low=True)
        self._check_integer("kv_sharing_layer", 0)
        self._check_integer("draft_vocab_size", 2)
        self._check_number("max_disk", 0, MAX_GIB, above_low=True)
        self._check_integer("max_tokens", 2)
        self._check_number("temperature", 0, 2)
        self._check_integer("seed")
        if self.prompts and self.text:
            raise InvalidInputError("give prompts for the target to answer, or text to train on as it is, not both")
