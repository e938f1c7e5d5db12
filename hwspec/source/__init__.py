"""Where a model's files come from."""

from hwspec.source.base import Source, read_json

__all__ = ["Source", "read_json"]
