"""Reading a GGUF model's tensors, under the names that its file gives them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.formats.gguf.blocks import PACKED_TYPES, Fields
from hwspec.models.weights.tensors import Entry, Tensors
from hwspec.ops.packed import Packed, Weight, part_of
from hwspec.source.gguf.header import StoredTensor
from hwspec.source.gguf.model import GgufModel, read_rows

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# These belong to the config, and so are not among the entries.
ROPE_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = (
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_READ_AT_ONCE = 2**20  # weights, so that the temporaries of unpacking stay in the processor's cache


class GgufTensors(Tensors):
    def __init__(self, name: str, model: GgufModel) -> None:
        self.name, self.config, self._stored = name, {}, model.tensors
        of_rope = (ROPE_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
        self.entries = {name: _entry(tensor) for name, tensor in model.tensors.items() if name not in of_rope}

    def read(self, name: str, *part: int | slice) -> Weight:
        stored, entry = self._stored[name], self.entries[name]
        shape, first_row = entry.shape, 0
        if part and isinstance(expert := part[0], int):
            shape = shape[1:]
            first_row = expert * (shape[0] if len(shape) > 1 else 1)
        slices = [each for each in part if isinstance(each, slice)]
        if len(shape) == 1:
            return read_floats(stored, range(first_row, first_row + 1))[0][tuple(slices)].contiguous()
        if len(shape) > 2:  # a whole stack
            return read_floats(stored, range(math.prod(shape[:-1]))).view(shape)[tuple(slices)].contiguous()

        wanted, columns = (*slices, slice(None), slice(None))[:2]
        start, stop, step = wanted.indices(shape[0])
        rows = range(first_row + start, first_row + max(start, stop))
        weight = _read_packed(stored, rows) if entry.packing and rows else read_floats(stored, rows)
        return part_of(weight, slice(None, None, step), columns)


def read_floats(stored: StoredTensor, rows: range) -> Tensor:
    """[rows, inputs] in the stored 16-bit type, or in float32."""
    if not rows:
        return torch.empty(0, stored.shape[-1])
    if dtype := FLOAT_TYPES.get(stored.type):
        values = torch.from_numpy(read_rows(stored, rows.start, len(rows))).view(dtype)
        return values.float() if dtype == torch.float64 else values
    weights = np.empty((len(rows), stored.shape[-1]), np.float32)
    for place, data in _pieces(stored, rows):
        weights[place] = _dequantized(stored.type, data)
        _check_finite(stored, weights[place])
    return torch.from_numpy(weights)


def _read_packed(stored: StoredTensor, rows: range) -> Packed:
    packing, unpack = PACKED_TYPES[stored.type]
    blocks_in_row = stored.shape[-1] // packing.block_size
    fields: Fields = {}
    for place, data in _pieces(stored, rows):
        for name, values in unpack(data.reshape(len(data) * blocks_in_row, -1)).items():
            if name not in fields:
                fields[name] = np.empty((len(rows), blocks_in_row, values.shape[1]), values.dtype)
            fields[name][place] = values.reshape(len(data), blocks_in_row, -1)
    for name in fields.keys() & {"scales", "offsets"}:
        _check_finite(stored, fields[name])
    return Packed(packing, **{name: torch.from_numpy(values).flatten(1) for name, values in fields.items()})


def _pieces(stored: StoredTensor, rows: range) -> Iterator[tuple[slice, np.ndarray]]:
    """Some rows' bytes at a time, with their place among `rows`."""
    step = max(_READ_AT_ONCE // stored.shape[-1], 1)
    for start in range(0, len(rows), step):
        place = slice(start, start + step)
        yield place, read_rows(stored, rows[start], len(rows[place]))


def _dequantized(type_name: str, data: np.ndarray) -> np.ndarray:
    from gguf import GGMLQuantizationType, quants

    with np.errstate(all="ignore"):  # `_check_finite` reports it
        return quants.dequantize(data, GGMLQuantizationType[type_name])


@functools.cache
def _can_expand(type_name: str) -> bool:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    try:
        _dequantized(type_name, np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        return False
    return True


def _check_finite(stored: StoredTensor, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InvalidInputError(f"{stored.path} is damaged: {stored.name} has a scale that is infinite or not a number")


def _entry(stored: StoredTensor) -> Entry:
    shape = stored.shape
    if stored.name.endswith("ffn_gate_inp_shexp.weight") and len(shape) == 1:  # a matrix of one row
        shape = (1, *shape)
    if stored.type in FLOAT_TYPES:
        return Entry(shape, stored.type, stored.path)
    if stored.type not in PACKED_TYPES and not _can_expand(stored.type):
        raise InvalidInputError(f"{stored.path}: {stored.name} is {stored.type}, which the gguf package cannot expand")
    is_matrix = len(shape) > 1 and stored.name.endswith(".weight")
    packing = PACKED_TYPES[stored.type].packing if is_matrix and stored.type in PACKED_TYPES else None
    return Entry(shape, "F32", stored.path, quantized=is_matrix, packing=packing)
