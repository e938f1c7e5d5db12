"""Choosing which of a checkpoint's files hold its weights."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from hwspec.errors import InvalidInputError
from hwspec.options import refusal
from hwspec.source import Source, read_json
from hwspec.source.weights import INDEX_ENDING, WEIGHTS_OR_INDEXES, WHOLE_FILES


class Found(NamedTuple):
    files: list[Path]
    notice: str | None = None  # of other weights in the folder, which the user may have meant


def find_weights(source: Source, named: object = None) -> Found:
    """Download the files with the weights. `named` is the config's `transformers_weights`, which names one."""
    if named is not None:
        return _named_weights(source, named)
    for whole in WHOLE_FILES:
        if index := _fetch(source, whole + INDEX_ENDING):
            return _sharded_weights(source, index, whole)
        if path := _fetch(source, whole):
            return Found([path])
    # The cache may be all that is in reach. If so, this raises and says why.
    folder = source.fetch(WHOLE_FILES[0], optional=False)
    raise InvalidInputError(
        f"missing weights file {folder / WHOLE_FILES[0]}; weights load from it or from {WHOLE_FILES[1]}, whole or "
        "in shards with an index"
    )


def has_weights(source: Source) -> bool:
    return any(_fetch(source, file) for file in WEIGHTS_OR_INDEXES)


def _sharded_weights(source: Source, index: Path, whole: str) -> Found:
    """The shards if all are there, and otherwise the whole file.

    Saving over older weights leaves both. Saving one file deletes the old shards but not their index, and saving shards
    leaves the old whole file. So in both cases this picks the newer weights.
    """
    shards = _listed_shards(index)
    present = [shard for shard in shards if (index.parent / shard).is_file()]
    if not all(_fetch(source, shard) for shard in shards) and (path := _fetch(source, whole)):
        notice = f"{path} is loaded, and not the shards beside it, since some that {index.name} lists are missing."
        return Found([path], notice if present else None)
    files = _fetch_all(source, shards, index.name)
    if whole not in shards and (index.parent / whole).is_file():
        return Found(files, f"The shards that {index} lists are loaded. To load {whole} instead, delete that index.")
    return Found(files)


def _named_weights(source: Source, named: object) -> Found:
    endings = (".safetensors", ".safetensors" + INDEX_ENDING)
    if not (isinstance(named, str) and named.endswith(endings) and _is_inside(named)):
        raise refusal("transformers_weights", "a safetensors file or index in the model's folder", named)
    (path,) = _fetch_all(source, [named], "transformers_weights in config.json")
    return Found(_fetch_all(source, _listed_shards(path), named) if named.endswith(INDEX_ENDING) else [path])


def _listed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(name, str) for name in weight_map.values())):
        raise InvalidInputError(f"{index} has no weight_map of tensor names to files")
    return sorted(set(weight_map.values()))


def _is_inside(file: str) -> bool:
    return not (PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts)


def _fetch(source: Source, file: str) -> Path | None:
    path = source.fetch(file) / file
    return path if path.is_file() else None


def _fetch_all(source: Source, files: list[str], listed_by: str) -> list[Path]:
    folder = source.fetch(*files, optional=False)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise InvalidInputError(f"missing weights file {folder / missing[0]}, which {listed_by} lists")
    return [folder / file for file in files]
