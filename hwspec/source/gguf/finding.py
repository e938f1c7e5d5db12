"""From a GGUF model's name to its files on this machine."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from hwspec.errors import InvalidInputError
from hwspec.source.base import Source
from hwspec.source.gguf.naming import GgufName, gguf_files, has_only_gguf, parse_name

MAX_PARTS = 1024
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Vision encoders and drafters, which repositories keep beside their models.
_COMPANION = re.compile(r"mmproj|(^|[-_.])(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_QUANTIZED = re.compile(r"(?<![a-z0-9])I?Q\d", re.IGNORECASE)
_MOST_LISTED = 12


def holds_gguf(source: Source, unless_beside: tuple[str, ...] = ()) -> bool:
    """Whether the model is in GGUF files. Only a repository that has "gguf" in its name costs a call to the Hub.

    A folder or repository with one of the files in `unless_beside` counts only if the name picks a file or a tag.
    """
    if name := parse_name(source.name):
        return bool(name.file or name.tag) or not unless_beside or set(unless_beside).isdisjoint(source.list_files())
    if source.chosen:
        return True
    if source.commit or "gguf" not in source.name.lower() or os.path.exists(os.path.expanduser(source.name)):
        return False
    try:
        files = source.list_files()
    except InvalidInputError:  # Fetching its config.json will work, or will say why not.
        return False
    return has_only_gguf(files) and set(unless_beside).isdisjoint(files)


def find_parts(source: Source) -> list[Path]:
    """Download the model's file, or all its parts if it is split."""
    if source.chosen is None:
        name = parse_name(source.name) or GgufName(source.name)
        _check_folder(name)
        place = source.at(name.place)
        source.chosen = place, name.file or _choose(source.name, name.tag, place.list_files())
    place, file = source.chosen
    paths = [_fetch(place, part) for part in _part_names(file)]
    source.commit = place.commit
    if len(paths) == 1 and (linked := _linked_part(paths[0])):
        return [_fetch(Source(str(linked.parent)), part) for part in _part_names(linked.name)]
    return paths


def _check_folder(name: GgufName) -> None:
    """No repository's name begins like a path, so the Hub need not be asked."""
    if name.place.startswith(("/", "~", ".")) and not os.path.isdir(os.path.expanduser(name.place)):
        missing = f"missing GGUF file {Path(name.place) / name.file}: " if name.file else ""
        raise InvalidInputError(f"{missing}there is no folder {name.place!r}")


def _fetch(place: Source, file: str) -> Path:
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise InvalidInputError(f"the file {file!r} is not inside {place.name!r}")
    if not (path := place.fetch(file, optional=False) / file).is_file():
        raise InvalidInputError(f"model {place.name!r} has no {file}" if place.commit else f"missing GGUF file {path}")
    return path


def _linked_part(path: Path) -> Path | None:
    """The part of a split file that `path` leads to. `resolve` would go past it, to a blob in the Hub's cache."""
    while path.is_symlink() and not _PART.search(path.name):
        path = path.parent / path.readlink()
    return path if _PART.search(path.name) else None


def _part_names(file: str) -> list[str]:
    """Any part of "name-00002-of-00003.gguf" stands for all three."""
    if not (part := _PART.search(file)):
        return [file]
    if not 1 <= int(part[1]) <= int(part[2]) <= MAX_PARTS:
        raise InvalidInputError(f"{file!r} is not named as one of up to {MAX_PARTS} parts")
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, int(part[2]) + 1)]


def _choose(name: str, tag: str | None, files: list[str]) -> str:
    """The one model with the tag. Without a tag: the one with a default tag, or the only one."""
    models = _models(files)
    if tag:
        found = _with_tag(models, tag)
    else:
        found = next(filter(None, (_with_tag(models, default) for default in _DEFAULT_TAGS)), models)
    if len(found) == 1:
        return found[0]
    if found:
        raise InvalidInputError(f"{name!r} fits several files; after a colon, name one of {_listed(found)}")
    cause = f"{name!r} fits no GGUF file" + (f"; there are {_listed(models)}" if models else "")
    if others := sorted(file for file in gguf_files(files) if not _is_model(file)):
        cause += f"; these are taken for no model, unless named in full: {_listed(others)}"
    raise InvalidInputError(cause)


def _is_model(file: str) -> bool:
    """An "imatrix" file is calibration data, unless its name has a type such as Q4_K_M: then it was made with some."""
    base = file.rpartition("/")[2]
    is_calibration = "imatrix" in base.lower() and not _QUANTIZED.search(base)
    return not (is_calibration or _COMPANION.search(base))


def _models(files: list[str]) -> list[str]:
    """One file for each model. Of one that is there both whole and split, that is the whole file."""
    by_name: dict[str, str] = {}
    for file in sorted(filter(_is_model, gguf_files(files)), key=lambda file: (len(file), file)):
        by_name.setdefault(_PART.sub("", file), file)
    return sorted(by_name.values())


def _with_tag(files: list[str], tag: str) -> list[str]:
    """A tag is a whole word, so F16 does not find BF16, nor Q4_K Q4_K_M."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    return [file for file in files if pattern.search(file)]


def _listed(files: list[str]) -> str:
    more = f" and {len(files) - _MOST_LISTED} more" if len(files) > _MOST_LISTED else ""
    return ", ".join(map(repr, files[:_MOST_LISTED])) + more
