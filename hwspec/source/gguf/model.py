"""A model's GGUF file, or the parts of a split one, taken together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hwspec.errors import InvalidInputError
from hwspec.source.base import Source
from hwspec.source.gguf.finding import find_parts
from hwspec.source.gguf.header import StoredTensor, read_header
from hwspec.source.gguf.metadata import Metadata


@dataclass(frozen=True)
class GgufModel:
    metadata: Metadata  # the first part's
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, source: Source) -> GgufModel:
        """Download the files, and check their headers."""
        paths = find_parts(source)
        headers = [read_header(path) for path in paths]
        tensors: dict[str, StoredTensor] = {}
        for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
            _check_part(Metadata(path, header.values, "split."), index, len(paths))
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise InvalidInputError(f"{path} has the tensor {tensor.name} a second time")
        metadata = Metadata(paths[0], headers[0].values)
        if len(paths) > 1 and (stated := metadata.integer("split.tensors.count")) != len(tensors):
            raise metadata.error(f"it is part of a model with {stated} tensors, but the parts here have {len(tensors)}")
        return cls(metadata, tensors)


def read_rows(tensor: StoredTensor, first: int, count: int) -> np.ndarray:
    """uint8 [count, row_bytes]. The file is read and not mapped, so that its pages never count as this process's."""
    rows = np.empty((count, tensor.row_bytes), np.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + first * tensor.row_bytes)
            is_whole = file.readinto(rows.reshape(-1).data) == rows.size
    except OSError as error:
        raise InvalidInputError(f"cannot read {tensor.path}: {error.strerror or error}") from None
    if not is_whole:
        raise InvalidInputError(f"{tensor.path} was cut short while it was loading, in {tensor.name}")
    return rows


def _check_part(split: Metadata, index: int, num_parts: int) -> None:
    stated_index, stated_parts = split.integer("no", 0, low=0), split.integer("count", 1, low=0) or 1
    if (stated_index, stated_parts) != (index, num_parts):
        raise split.error(
            f"it is part {stated_index + 1} of {stated_parts}, but is named as part {index + 1} of {num_parts}; the "
            "names of parts must end as in -00001-of-00003.gguf"
        )
