"""The ways to name a GGUF model."""

from __future__ import annotations


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
