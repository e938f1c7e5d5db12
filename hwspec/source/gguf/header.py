"""Parsing one GGUF file's header. Each size in it is checked against the file before anything of that size is read.

"GGUF", version, number of tensors, number of keys
for each key      name, type, value
for each tensor   name, dimensions (innermost first), type, offset in the data
padding, then the data
"""

from __future__ import annotations

import codecs
import math
import os
import reprlib
import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hwspec.errors import InvalidInputError
from hwspec.source.gguf.naming import MAGIC

# Each is several times what any published file needs.
MAX_HEADER_BYTES = 2**27
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_STRINGS = 2**22  # in all arrays together
MAX_NAME_BYTES = 2**10
MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for `struct`
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32

Value = int | float | bool | bytes | list[bytes] | np.ndarray


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's rows are. A row runs along the last dimension, and consists of whole blocks."""

    name: str
    shape: tuple[int, ...]  # outermost first, as in torch
    type: str  # such as "Q4_K"
    row_bytes: int
    path: Path
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    values: dict[str, Value]
    tensors: list[StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _parse(_Reader(file, path))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror or error}") from None


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self.path = file, path
        self.size, self.position = os.fstat(file.fileno()).st_size, 0
        self._limit = min(self.size, MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def damaged(self, cause: str) -> InvalidInputError:
        return InvalidInputError(f"{self.path} is truncated or damaged: {cause}; download or convert it again")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self._limit or len(data := self._file.read(count)) < count:
            raise self._overrun()
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise self.damaged(f"its header states {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self) -> str:
        data = self.take(self.count("bytes for a name", MAX_NAME_BYTES))
        if not ((name := data.decode("latin-1")).isascii() and name.isprintable()):
            raise self.damaged(f"the name {reprlib.repr(data)} is not printable ASCII")
        return name

    def value(self, key: str) -> Value:
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array(key)
        if kind == _STRING:
            return self.take(self.number("Q"))
        code = self._code(kind, key)
        # This gives back the 1e-05 that was written, of which float32 holds 9.99999974e-06.
        return float(str(np.float32(self.number(code)))) if code == "f" else self.number(code)

    def _array(self, key: str) -> Value:
        kind = self.number("I")
        if kind != _STRING:
            dtype = np.dtype(f"<{self._code(kind, key)}")
            return np.frombuffer(self.take(self.count(f"numbers in {key}", MAX_STRINGS) * dtype.itemsize), dtype)
        count = self.count(f"strings in {key}", self._strings_left)
        self._strings_left -= count
        return self._strings(count)

    def _strings(self, count: int) -> list[bytes]:
        """A vocabulary has hundreds of thousands, and two calls of `take` for each would nearly double the time."""
        strings, read, position, limit = [], self._file.read, self.position, self._limit
        for _ in range(count):
            size = int.from_bytes(read(8), "little")
            position += 8 + size
            if position > limit:
                raise self._overrun()
            strings.append(read(size))
        if self._file.tell() < position:  # the file was cut short meanwhile
            raise self._overrun()
        self.position = position
        return strings

    def _overrun(self) -> InvalidInputError:
        bound = f"the limit of {MAX_HEADER_BYTES:,} bytes" if self._limit < self.size else "the end of the file"
        return self.damaged(f"its header runs past {bound}")

    def _code(self, kind: int, key: str) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} holds {'an array of arrays' if kind == _ARRAY else f'the unknown type {kind}'}")
        return _NUMBERS[kind]


def _parse(reader: _Reader) -> Header:
    _check_beginning(reader)
    num_tensors, num_keys = reader.count("tensors", MAX_TENSORS), reader.count("keys", MAX_KEYS)
    values: dict[str, Value] = {}
    for _ in range(num_keys):
        if (key := reader.name()) in values:
            raise reader.damaged(f"it has the key {key} twice")
        values[key] = reader.value(key)
    tensors = [_tensor(reader) for _ in range(num_tensors)]

    alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not (isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1):
        raise reader.damaged("general.alignment is not a power of two")
    start = reader.position + -reader.position % alignment
    tensors = [replace(tensor, offset=start + tensor.offset) for tensor in tensors]
    _check_places(reader, tensors, alignment)
    return Header(values, tensors)


def _check_beginning(reader: _Reader) -> None:
    if (magic := reader.take(len(MAGIC))) != MAGIC:
        if magic.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
            raise InvalidInputError(f"{reader.path} is a web page, not a GGUF file; download the file itself")
        hint = "; it may be a Git LFS pointer, which `git lfs pull` replaces" if magic == b"vers" else ""
        raise InvalidInputError(f"{reader.path} is not a GGUF file: it begins with {magic!r}{hint}")
    version = reader.take(4)
    if int.from_bytes(version, "big") in _VERSIONS:
        raise InvalidInputError(f"{reader.path} is a big-endian GGUF file; only little-endian ones load")
    if (number := int.from_bytes(version, "little")) not in _VERSIONS:
        raise InvalidInputError(f"{reader.path} has GGUF version {number}; only versions 2 and 3 load")


def _tensor(reader: _Reader) -> StoredTensor:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    name = reader.name()
    shape = tuple(reader.number("Q") for _ in range(reader.count(f"dimensions for {name}", MAX_DIMENSIONS, "I")))[::-1]
    kind, offset = reader.number("I"), reader.number("Q")
    if kind not in GGML_QUANT_SIZES:
        raise InvalidInputError(f"{reader.path}: {name} has type {kind}, which the gguf package does not know")
    type_name, (block_size, block_bytes) = GGMLQuantizationType(kind).name, GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % block_size:
        raise reader.damaged(f"{name} has the shape {shape}, which is no whole number of {type_name} blocks")
    return StoredTensor(name, shape, type_name, shape[-1] // block_size * block_bytes, reader.path, offset)


def _check_places(reader: _Reader, tensors: list[StoredTensor], alignment: int) -> None:
    """The tensors must lie end to end, as every writer puts them. A gap would show a wrong type or shape."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    for first, second in pairwise(ordered):
        if second.offset != first.end + -first.end % alignment:
            raise reader.damaged(f"{second.name} does not begin where {first.name} ends")
    if ordered and ordered[0].offset != reader.position + -reader.position % alignment:
        raise reader.damaged(f"{ordered[0].name} does not begin where the header ends")
    if ordered and ordered[-1].end > reader.size:
        raise reader.damaged(f"it has {reader.size:,} bytes, and its tensors need {ordered[-1].end:,}")
