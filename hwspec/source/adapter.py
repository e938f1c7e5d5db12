"""Finding the model that a PEFT adapter was trained on."""

from __future__ import annotations

from hwspec.errors import InvalidInputError
from hwspec.source.base import Source

ADAPTER_CONFIG = "adapter_config.json"


def adapter_base(source: Source) -> Source | None:
    """The base model of the adapter in `source`, or None if there is no adapter."""
    if (path := source.fetch("config.json", ADAPTER_CONFIG) / ADAPTER_CONFIG).exists():
        raise InvalidInputError(
            f"{path} describes a PEFT adapter, and adapters are not supported; merge it with PEFT's "
            "merge_and_unload(), and save the result to a new folder"
        )
    return None


def source_with(source: Source, *files: str) -> Source:
    """`source`, unless it is an adapter that has none of `files`. Then they come from its base model."""
    return source
