"""Reading weights, from a checkpoint's files or made up."""

from __future__ import annotations

import zlib
from typing import Protocol

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.files import WeightsFile, open_file
from hwspec.models.weights.finding import find_weights
from hwspec.models.weights.tensors import Entry, Tensors
from hwspec.ops.packed import Packed, Packing, Weight
from hwspec.source import Source, read_json

# Backends get only float32 and the 16-bit types.
_READ_AS = {torch.float64: torch.float32, torch.float8_e4m3fn: torch.bfloat16, torch.float8_e5m2: torch.bfloat16}
_DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a dummy matrix are equal
_DUMMY_EXPERT_PERIOD = 32_771  # a smaller one, since a model can have tens of thousands of experts' matrices
_DUMMY_ROWS = 1021  # after which a packed one repeats


class Weights(Protocol):
    def read(self, name: str, *part: slice) -> Weight:
        """A whole tensor, or the part of it that has these slices."""


class Checkpoint(Tensors):
    """The tensors in transformers' files. Opening it checks each header, so damage shows before any weight is read."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.config = read_json(source.fetch("config.json") / "config.json")
        paths, self.notice = find_weights(source, self.config.get("transformers_weights"))
        self._files: dict[str, WeightsFile] = {}
        for file in map(open_file, paths):
            for name in file.headers:
                first = self._files.setdefault(name, file)
                if first is not file and not _are_equal(first.read(name), file.read(name)):
                    raise InvalidInputError(f"{first.path} and {file.path} hold different values of {name!r}")
        self.entries = {name: Entry(*file.headers[name], file.path) for name, file in self._files.items()}

    def read(self, name: str, *part: int | slice) -> Tensor:
        return _in_usual_dtype(self._files[name].read(name, *part))


class DummyCheckpoint:
    """Random weights of a spec's shapes, the same on every run. They keep activations near unit size."""

    def __init__(self, spec: ModelSpec) -> None:
        self._shapes = spec.tensor_shapes()
        self._dtype, self._quantized = spec.dtype, spec.quantized

    def read(self, name: str, *part: slice) -> Weight:
        shape = self._shapes[name]
        if "norm." in name:
            return torch.ones(shape, dtype=self._dtype)[part]
        count = torch.Size(shape).numel()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if packing := self._quantized.get(name):
            outputs, inputs = shape
            rows = random_packed(packing, min(outputs, _DUMMY_ROWS), inputs, generator)
            return rows[torch.arange(outputs) % _DUMMY_ROWS].part(*part)
        # Drawing billions of numbers would take minutes, so a large tensor repeats.
        length = min(count, _DUMMY_EXPERT_PERIOD if ".experts." in name else _DUMMY_PERIOD)
        period = (torch.randn(length, generator=generator) * shape[-1] ** -0.5).to(self._dtype)
        return period.repeat(-(-count // len(period)))[:count].view(shape)[part].contiguous()


def random_packed(packing: Packing, outputs: int, inputs: int, generator: torch.Generator) -> Packed:
    """Random weights that keep activations near unit size."""
    blocks, groups, levels = inputs // packing.block_size, inputs // packing.group_size, 2**packing.bits

    def integers(low: int, high: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, (outputs, width), generator=generator, dtype=dtype)

    has_multipliers = groups > blocks
    size = 3 * inputs**-0.5 / levels / (48 if has_multipliers else 1)
    scales = size * (0.5 + torch.rand(outputs, blocks, generator=generator))
    multipliers = integers(32, 64, groups, torch.int8) if has_multipliers else None
    return Packed(
        packing,
        integers(0, levels, inputs, torch.uint8),
        scales.to(packing.scale_dtype),
        zeros=integers(levels // 2 - 2, levels // 2 + 2, blocks, torch.uint8) if packing.zero is None else None,
        scale_multipliers=multipliers,
        offsets=(scales * (levels - 1) / 2).to(packing.scale_dtype) if packing.has_offsets else None,
        offset_multipliers=integers(40, 56, groups, torch.int8) if packing.has_offsets else None,
        order=torch.randperm(inputs, generator=generator, dtype=torch.int32) if packing.reordered else None,
    )


def _in_usual_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(_READ_AS.get(tensor.dtype, tensor.dtype))


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(_in_usual_dtype(one), _in_usual_dtype(other))
