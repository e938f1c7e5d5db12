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
from hwspec.options import refusal, refuse_unknown

# Their checkpoints need no `Layout`. A backend with its own model gets only these, unless it lists more.
BASIC_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_HOW_TO_ADD = "docs/families.md shows how to add one"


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
    """The family of a config.json. As in transformers `model_type` decides, and `architectures` only stands in."""
    families, model_type, names = all_families(), raw.get("model_type"), architectures(raw)
    named = next((family for family in families.values() if names and _is_class_of(family, names[0])), None)
    # A known model_type is not enough, since a classifier has the same one as the language model under it.
    if names and not named:
        supported = ", ".join(family.architecture for family in families.values())
        raise InvalidInputError(f"architecture {names[0]!r} is not supported; supported: {supported}. {_HOW_TO_ADD}")
    if named and model_type is None:
        return named
    if not (isinstance(model_type, str) and model_type in families):
        raise InvalidInputError(
            f"model_type {model_type!r} is not supported; supported: {', '.join(families)}. {_HOW_TO_ADD}"
        )
    return families[model_type]


def lacks_family(raw: Mapping[str, Any]) -> bool:
    """Whether the config names a `model_type` that no family has."""
    return isinstance(raw.get("model_type"), str) and raw["model_type"] not in all_families()


def architectures(raw: Mapping[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise refusal("architectures", "a list of class names", names)
    return names


def _is_class_of(family: Family, name: str) -> bool:
    """Early tools wrote LLaMA, FSDP adds its prefix, and a model saved without `lm_head` ends in Model."""
    stem = family.architecture.partition("For")[0]
    spellings = (family.architecture, f"{stem}Model", f"{stem}TextModel")
    return name.removeprefix("FSDP").lower() in map(str.lower, spellings)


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
