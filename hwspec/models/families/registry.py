"""Finding a checkpoint's family."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from collections.abc import Collection, Mapping
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.families.base import Family
from hwspec.options import refuse_unknown

# Their checkpoints need no `Layout`. A backend with its own model gets only these, unless it lists more.
BASIC_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@functools.cache
def all_families() -> Mapping[str, Family]:
    """Each subclass of `Family` in this package's files, by its `model_type`. The basic ones come first."""
    found: dict[str, Family] = {}
    for file in pkgutil.iter_modules(sys.modules[__package__].__path__):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for member in vars(module).values():
            is_family = isinstance(member, type) and issubclass(member, Family) and member is not Family
            if is_family and member.__module__ == module.__name__:
                _check_class(member, found.values())
                found[member.model_type] = member()
    return {name: found[name] for name in BASIC_FAMILIES} | found


def find_family(raw: Mapping[str, Any]) -> Family:
    """The family of a config.json: that of its `model_type`, or for an unknown one, that of its architecture."""
    families = all_families()
    by_architecture = {family.architecture: family for family in families.values()}
    model_type, architecture = raw.get("model_type"), (raw.get("architectures") or [None])[0]
    # A known model_type is not enough, since a classifier has the same one as the language model under it.
    if architecture not in by_architecture and (architecture is not None or model_type not in families):
        raise InvalidInputError(
            f"architecture {architecture or model_type!r} is not supported; supported: {', '.join(by_architecture)}. "
            "docs/families.md shows how to add one"
        )
    named, typed = by_architecture.get(architecture), families.get(str(model_type))
    # Where the two name different basic families, the architecture wins, since released versions loaded it so.
    if named and (not typed or {named.model_type, typed.model_type} <= set(BASIC_FAMILIES)):
        return named
    return families[str(model_type)]


def _check_class(family: type[Family], others: Collection[Family]) -> None:
    """A mistake in these attributes would otherwise give wrong logits, or hide another family."""
    title = f"{family.__module__}.{family.__name__}"
    settings = [name for name, value in vars(family).items() if name.islower() and not callable(value)]
    refuse_unknown([name for name in settings if not name.startswith("_")], Family.__annotations__, title)
    for name in ("model_type", "architecture"):
        if name not in vars(family):
            raise TypeError(f"the family {title} must set its {name}")
        for other in others:
            if getattr(other, name) == getattr(family, name):
                raise TypeError(f"the families {title} and {other.__module__} have the same {name}")
