"""What any checkpoint looks like once it is open: tensors under their stored names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hwspec.errors import InvalidInputError
from hwspec.ops.packed import Packing, Weight, expanded


class Entry(NamedTuple):
    """What is known of a tensor before it is read."""

    shape: tuple[int, ...]
    dtype: str  # by safetensors' names; of a quantized tensor, a float type that it expands to
    file: Path
    quantized: bool = False
    packing: Packing | None = None  # if it is read as `Packed`


class Tensors(ABC):
    """A quantized tensor has the one name and the shape that it would have if it were not quantized."""

    name: str  # the model's
    config: dict[str, Any]
    entries: Mapping[str, Entry]
    notice: str | None = None  # for the user, once

    @abstractmethod
    def read(self, name: str, *part: int | slice) -> Weight:
        """A whole tensor, or a part of it. An integer comes first, and picks one expert's from a stack."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.entries.items()}

    def are_equal(self, one: str, other: str) -> bool:
        if self.entries[one].shape != self.entries[other].shape:
            return False
        return torch.equal(expanded(self.read(one)), expanded(self.read(other)))

    def is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gives each matrix that it quantizes a bias, which is zeros if the model has none there."""
        weight = self.entries.get(name.removesuffix(".bias") + ".weight")
        return bool(weight and weight.quantized and name in self.entries) and not expanded(self.read(name)).any()

    def stored_names(self, rename: Callable[[str], str]) -> dict[str, str]:
        """{new name: stored name}. Two tensors may get the same new name only if they are equal."""
        names: dict[str, str] = {}
        for stored in self.entries:
            first = names.setdefault(rename(stored), stored)
            if first != stored and not self.are_equal(first, stored):
                raise InvalidInputError(
                    f"checkpoint {self.name!r} has both {first!r} and {stored!r}, which name one tensor but differ"
                )
        return names
