"""A GGUF file's keys, each checked for its type when it is read."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hwspec.errors import InvalidInputError
from hwspec.source.gguf.header import Value

REQUIRED: Any = object()
_LARGEST = 2**32


class Metadata:
    """The keys that begin with `prefix`. It notes which were read, so that a caller can refuse the rest.

    Each getter returns its default for a missing key, and raises if it has none.
    """

    def __init__(self, path: Path, values: Mapping[str, Value], prefix: str = "") -> None:
        self.path, self.prefix, self._values = path, prefix, values
        self._read: set[str] = set()

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.path, self._values, f"{self.prefix}{prefix}.")

    def unread(self) -> list[str]:
        keys = [key.removeprefix(self.prefix) for key in self._values if key.startswith(self.prefix)]
        return [key for key in keys if key not in self._read]

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        if (value := self._values.get(self.prefix + key, default)) is REQUIRED:
            raise InvalidInputError(f"{self.path} lacks the key {self.prefix}{key}")
        return value

    def integer(self, key: str, default: Any = REQUIRED, *, low: int = 1, high: int = _LARGEST) -> Any:
        """It may be stored once for each layer, if all layers have the same."""
        value = self.value(key, default)
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0].item()
        if value is not default and not (type(value) is int and low <= value <= high):
            raise self.refusal(key, f"one integer from {low} to {high}")
        return value

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        if (value := self.value(key, default)) is default:
            return value
        if not (type(value) in (int, float) and 0 <= value < math.inf):
            raise self.refusal(key, "a finite number of at least 0")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            raise self.refusal(key, "true or false")
        return value

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        if (value := self.value(key, default)) is default:
            return value
        if not isinstance(value, bytes):
            raise self.refusal(key, "a string")
        return self._decoded(key, [value])[0]

    def texts(self, key: str, default: Any = REQUIRED) -> list[str]:
        if not isinstance(values := self.value(key, default), list):
            raise self.refusal(key, "an array of strings")
        return self._decoded(key, values)

    def numbers(self, key: str, count: int, default: Any = REQUIRED) -> Any:
        if (values := self.value(key, default)) is default:
            return values
        if not (isinstance(values, np.ndarray) and len(values) == count):
            raise self.refusal(key, f"an array of {count} numbers")
        return values.tolist()

    def refusal(self, key: str, expected: str) -> InvalidInputError:
        return self.error(f"{self.prefix}{key} must be {expected}, not {self.shown(key)}")

    def error(self, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{self.path}: {cause}")

    def shown(self, key: str) -> str:
        """The value, shortened and escaped for a message."""
        value = self._values.get(self.prefix + key)
        if isinstance(value, np.ndarray):
            return reprlib.repr(value[:8].tolist())
        return reprlib.repr(value[:100].decode(errors="replace") if isinstance(value, bytes) else value)

    def _decoded(self, key: str, values: list[bytes]) -> list[str]:
        try:
            return list(map(bytes.decode, values))
        except UnicodeDecodeError as error:
            raise self.error(f"{self.prefix}{key} holds {reprlib.repr(error.object)}, which is not UTF-8") from None
