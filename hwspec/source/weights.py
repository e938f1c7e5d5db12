"""What the files with a model's weights are called."""

from __future__ import annotations

from pathlib import Path

WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that they are preferred
INDEX_ENDING = ".index.json"
WEIGHTS_OR_INDEXES = tuple(whole + ending for whole in WHOLE_FILES for ending in (INDEX_ENDING, ""))


def has_full_model(folder: Path) -> bool:
    """Some trainers save a config.json beside an adapter, so that file alone does not make a whole model."""
    return (folder / "config.json").exists() and any((folder / file).exists() for file in WEIGHTS_OR_INDEXES)
