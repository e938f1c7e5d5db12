"""The ways to name a GGUF model."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from hwspec.source.base import files_in
from hwspec.source.hints import is_web_address

MAGIC = b"GGUF"
_TAGGED = re.compile(r"(.+):(\w[\w./+-]*)")
_OTHER_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch|adapter)_model[^/]*\.bin")
_FILE_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)")


class GgufName(NamedTuple):
    """A folder or a Hub repository, with a file in it or a tag that picks one. With neither, the default is meant."""

    place: str
    file: str | None = None
    tag: str | None = None


def is_gguf(name: str) -> bool:
    return parse_name(name) is not None


def parse_name(name: str) -> GgufName | None:
    """None unless the name means GGUF files. This does not ask the Hub, and what exists on disk comes first."""
    if is_web_address(name):
        return None
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return GgufName(name) if _is_gguf_folder(path) else None
    if os.path.isfile(path):
        return GgufName(str(path.parent), path.name) if has_ending(name) or _has_magic(path) else None
    if tagged := _TAGGED.fullmatch(name):
        return GgufName(tagged[1], file=tagged[2]) if has_ending(name) else GgufName(tagged[1], tag=tagged[2])
    if not has_ending(name):
        return None
    on_hub = _FILE_ON_HUB.fullmatch(name)
    if on_hub and not os.path.isdir(path.parts[0]):
        return GgufName(on_hub[1], on_hub[2])
    return GgufName(os.path.abspath(path.parent), path.name)


def has_ending(file: str) -> bool:
    return file.lower().endswith(".gguf")


def gguf_files(files: list[str]) -> list[str]:
    """Without the "._" files in which macOS keeps the attributes of others."""
    return [file for file in files if has_ending(file) and not os.path.basename(file).startswith("._")]


def has_only_gguf(files: list[str]) -> bool:
    """Whether a folder or repository has GGUF files, and no model or adapter for transformers."""
    return bool(gguf_files(files)) and not any(map(_OTHER_WEIGHTS.fullmatch, files))


def _is_gguf_folder(folder: Path) -> bool:
    """Subfolders count together, so that a folder of several models is not taken for the one that is in GGUF."""
    try:
        names = os.listdir(folder)
        if any(map(_OTHER_WEIGHTS.fullmatch, names)):  # the usual case, which need not list any subfolder
            return False
        return has_only_gguf(names) or has_only_gguf(names + [os.path.basename(file) for file in files_in(folder)])
    except OSError:
        return False


def _has_magic(path: Path) -> bool:
    """Some tools keep their GGUF files under a hash, with no ending."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
