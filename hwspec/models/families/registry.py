"""Finding a checkpoint's family."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.families.base import Family

# Their checkpoints need no `Layout`. A backend with its own model gets only these, unless it lists more.
BASIC_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@functools.cache
def all_families() -> Mapping[str, Family]:
    """Each subclass of `Family` in this package's files, by its `model_type`. The basic ones come first."""
    found: dict[str, Family] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for member in vars(module).values():
            is_family = isinstance(member, type) and issubclass(member, Family) and member is not Family
            if is_family and member.__module__ == module.__name__:
                _check_names(member, found)
                found[member.model_type] = member()
    return {name: found[name] for name in BASIC_FAMILIES} | found


def find_family(raw: Mapping[str, Any]) -> Family:
    """The family of a config.json: that of its `model_type`, or for an unknown one, that of its architecture."""
    families = all_families()
    by_architecture = {family.architecture: family for family in families.values()}
    model_type, architecture = raw.get("model_type"), (raw.get("architectures") or [None])[0]
    # A known model_type is not enough, since a classifier has the same one as the language model under it.
    if architecture in by_architecture or (architecture is None and model_type in families):
        return families.get(str(model_type)) or by_architecture[architecture]
    raise InvalidInputError(
        f"architecture {architecture or model_type!r} is not supported; supported: {', '.join(by_architecture)}"
    )


def _check_names(family: type[Family], others: Mapping[str, Family]) -> None:
    for name in ("model_type", "architecture"):
        if name not in vars(family) or any(getattr(other, name) == getattr(family, name) for other in others.values()):
            raise TypeError(f"the family {family.__module__}.{family.__name__} must set a {name} of its own")
