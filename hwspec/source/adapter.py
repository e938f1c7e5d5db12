"""Finding the model that a PEFT adapter was trained on."""

from __future__ import annotations

import copy
import os
from contextlib import suppress
from pathlib import Path

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.source.base import Source, read_json
from hwspec.source.gguf.finding import holds_gguf
from hwspec.source.gguf.naming import is_gguf, parse_name
from hwspec.source.weights import has_full_model

ADAPTER_CONFIG = "adapter_config.json"
_BASE_FIELD = "base_model_name_or_path"
_MAX_NAME = 4096


def adapter_base(source: Source) -> Source | None:
    """The base model of the adapter in `source`, or None if there is no adapter.

    The base is pinned and then kept in `source`, so a copy on another node reads the same commit of both.
    """
    if source.base is None and _is_adapter(source):
        source.base = _find_base(source)
    return source.base


def source_with(source: Source, *files: str) -> Source:
    """`source`, unless it is an adapter that has none of `files`. Then they come from its base model."""
    # Most models have the first file, and need no other request. A failure here shows again below.
    with suppress(InvalidInputError):
        if (source.fetch(files[0]) / files[0]).exists():
            return source
    folder = source.fetch(*files, ADAPTER_CONFIG)
    if any((folder / file).exists() for file in files) or not (folder / ADAPTER_CONFIG).exists():
        return source
    return adapter_base(source) or source


def needs_hub(name: str) -> bool:
    """Whether a model's files, or those of its base model, come from the Hub. This asks nothing of the Hub."""
    if gguf := parse_name(name):
        return not _is_folder(gguf.place)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return True
    if not (folder / ADAPTER_CONFIG).exists() or has_full_model(folder):
        return False
    return not _is_folder(str(read_json(folder / ADAPTER_CONFIG).get(_BASE_FIELD)))


def _is_adapter(source: Source) -> bool:
    return not is_gguf(source.name) and (source.fetch("config.json", ADAPTER_CONFIG) / ADAPTER_CONFIG).exists()


def _find_base(adapter: Source) -> Source:
    path = adapter.fetch(ADAPTER_CONFIG) / ADAPTER_CONFIG
    config = read_json(path)
    name, revision = config.get(_BASE_FIELD), config.get("revision")
    # As in transformers, full weights in the adapter's folder are its base. On the Hub they are only if it names them.
    is_on_hub = adapter.commit is not None
    is_own_base_on_hub = is_on_hub and name == adapter.name
    is_own_base_in_folder = not is_on_hub and has_full_model(path.parent)
    if is_own_base_on_hub or is_own_base_in_folder:
        return copy.deepcopy(adapter)
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise refusal(f"{path}: {_BASE_FIELD}", "the base model's folder, or its name on the Hub", name)
    if not isinstance(revision, str | None):
        raise refusal(f"{path}: revision", "a branch, tag or commit of the base model, or null", revision)
    try:
        return _pinned_base(name, revision or None, adapter._download_dir)
    except InvalidInputError as error:
        fields = f"{_BASE_FIELD} and revision" if revision else _BASE_FIELD
        raise InvalidInputError(
            f"the adapter {adapter.name!r} cannot use its base model: {error}. To name another, edit {fields} in {path}"
        ) from None


def _pinned_base(name: str, revision: str | None, download_dir: str | None) -> Source:
    is_folder = _is_folder(name)
    # A folder's path is made absolute, since other ranks may work in another directory.
    base = Source(str(Path(name).expanduser().absolute()) if is_folder else name, revision, download_dir)
    if holds_gguf(base):
        raise InvalidInputError(f"{name!r} is a GGUF model, and an adapter merges only into transformers' files")
    if not is_folder and name.startswith(("/", "~")):
        raise InvalidInputError(f"there is no folder {name!r}")
    if not is_folder and (name.startswith(".") or name.count("/") > 1):
        raise InvalidInputError(f"there is no folder {name!r} in the working directory, {Path.cwd()}")
    if _is_adapter(base):
        raise InvalidInputError(f"{name!r} is an adapter itself; merge that one with PEFT's merge_and_unload() first")
    if not (base.fetch("config.json") / "config.json").exists():
        raise InvalidInputError(f"{name!r} has no config.json")
    return base


def _is_folder(name: str) -> bool:
    """Unlike `Path`, this does not raise for a path that is forbidden here, or lies in an unknown user's home."""
    return os.path.isdir(os.path.expanduser(name))
