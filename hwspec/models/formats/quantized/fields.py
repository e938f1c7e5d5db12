"""Reading the fields of a `quantization_config`, with errors that name the file and the field."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from typing import Any, TypeVar

from hwspec.errors import InvalidInputError
from hwspec.options import is_integer, refusal

MAX_BLOCK = 2**24  # outputs or inputs that share a scale
MAX_NAMES = 2**18  # in one list; a list may name every expert's matrices

T = TypeVar("T")


class Fields:
    """One JSON object. It notes which fields were read, so that no other is passed over in silence.

    A field that is null counts as absent.
    """

    def __init__(self, raw: object, where: str) -> None:
        if not isinstance(raw, dict):
            raise refusal(where, "a JSON object", raw)
        self.raw: dict[str, Any] = raw
        self.where = where
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return default if self.raw.get(name) is None else self.raw[name]

    def spelling(self, *names: str) -> str:
        """The first of a field's names that is present. Its others must agree with it."""
        first, *others = [name for name in names if self.get(name) is not None] or [names[0]]
        for other in others:
            if str(self.raw[other]).lower() != str(self.raw[first]).lower():
                raise self.refusal(other, f"equal to {first}")
        return first

    def choice(self, name: str, choices: Collection[T], default: T | None = None) -> T:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        for choice in choices:
            if type(value) is type(choice) and value == choice:
                return choice
        raise self.refusal(name, "one of " * (len(choices) > 1) + ", ".join(map(repr, choices)))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, (True, False), default)

    def group_size(self, name: str, default: int) -> int | None:
        """How many inputs share a scale. None stands for all, which the files write as -1."""
        size = self.get(name, default)
        if not (is_integer(size) and (size == -1 or 0 < size <= MAX_BLOCK)):
            raise self.refusal(name, f"-1 or a positive integer of at most {MAX_BLOCK}")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        """How many outputs and inputs share a scale."""
        sizes = self.get(name)
        is_pair = isinstance(sizes, list) and len(sizes) == 2
        if not (is_pair and all(is_integer(size) and 0 < size <= MAX_BLOCK for size in sizes)):
            raise self.refusal(name, f"a list of two positive integers of at most {MAX_BLOCK}")
        return sizes[0], sizes[1]

    def names(self, name: str) -> list[str]:
        """A list of strings, or a list of such lists joined."""
        stated = self.get(name, [])
        if isinstance(stated, list):
            names = [each for item in stated for each in (item if isinstance(item, list) else [item])]
            if len(names) <= MAX_NAMES and all(isinstance(each, str) for each in names):
                return names
        raise self.refusal(name, f"a list of at most {MAX_NAMES} names")

    def nested(self, name: str) -> Fields:
        return Fields(self.get(name, {}), self.path(name))

    def refuse(self, name: str, reason: str) -> None:
        """Raise if the field is set."""
        if self.get(name):
            raise InvalidInputError(f"{self.path(name)} is set: {reason}")

    def unread(self, harmless: Collection[str] = ()) -> list[str]:
        """The other fields that are set."""
        return [name for name, value in self.raw.items() if value and name not in self._read and name not in harmless]

    def refuse_unread(self, harmless: Collection[str] = ()) -> None:
        for name in self.unread(harmless):
            self.refuse(name, "it is not known, and could change the weights")

    def refusal(self, name: str, expected: str) -> InvalidInputError:
        return refusal(self.path(name), expected, self.raw.get(name))

    def path(self, name: str) -> str:
        is_plain = name.isidentifier() and len(name) < 80
        return f"{self.where}.{name}" if is_plain else f"{self.where}[{reprlib.repr(name)}]"
