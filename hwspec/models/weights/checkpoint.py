"""Reading weights, from safetensors files or made up."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.spec import ModelSpec
from hwspec.source import Source, read_json

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
FLOATS = ("F64", "F32", "F16", "BF16")
_DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a dummy matrix are equal


class Weights(Protocol):
    def read(self, name: str, *part: slice) -> Tensor:
        """A whole tensor, or the part of it that has these slices."""


class Checkpoint:
    """A model's safetensors files. Opening it checks every header, so damage shows before any weight is read."""

    def __init__(self, source: Source) -> None:
        folder = source.fetch(_INDEX)
        if (folder / _INDEX).exists():
            weight_map = read_json(folder / _INDEX).get("weight_map")
            if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
                raise InvalidInputError(f"{folder / _INDEX} has no weight_map of tensor names to files")
            shards = sorted(set(weight_map.values()))
        else:
            weight_map, shards = {}, [_SINGLE]
        folder = source.fetch(*shards, optional=False)
        self.name = source.name
        self._files: dict[str, Path] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        for shard in shards:
            with _open(folder / shard) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if weight_map.get(name, shard) == shard:
                        header = file.get_slice(name)
                        self._files[name] = folder / shard
                        self._headers[name] = tuple(header.get_shape()), header.get_dtype()

    @staticmethod
    def exists(source: Source) -> bool:
        return any((source.fetch(file) / file).exists() for file in (_INDEX, _SINGLE))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (shape, _) in self._headers.items()}

    def dtype(self, name: str) -> str:
        return self._headers[name][1]

    def file(self, name: str) -> Path:
        return self._files[name]

    def read(self, name: str, *part: slice) -> Tensor:
        # A mapped file counts as resident memory for as long as it is open, so each tensor gets its own mapping.
        with _open(self._files[name]) as file:
            tensor = file.get_slice(name)[part].contiguous() if part else file.get_tensor(name)
        return tensor.float() if tensor.dtype == torch.float64 else tensor


class DummyCheckpoint:
    """Random weights of a spec's shapes, the same on every run. They keep activations near unit size."""

    def __init__(self, spec: ModelSpec) -> None:
        self._shapes = spec.tensor_shapes()
        self._dtype = spec.dtype

    def read(self, name: str, *part: slice) -> Tensor:
        shape = self._shapes[name]
        if "norm." in name:
            return torch.ones(shape, dtype=self._dtype)[part]
        count = torch.Size(shape).numel()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        # Drawing billions of numbers would take minutes, so a large tensor repeats.
        period = (torch.randn(min(count, _DUMMY_PERIOD), generator=generator) * shape[-1] ** -0.5).to(self._dtype)
        return period.repeat(-(-count // len(period)))[:count].view(shape)[part].contiguous()


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        hint = "; only safetensors weights load" if path.name == _SINGLE else f", which {_INDEX} lists"
        if path.name == _SINGLE and path.with_name("pytorch_model.bin").exists():
            hint += ", except for an EAGLE head (method='eagle' in speculative_config)"
        raise InvalidInputError(f"missing weights file {path}{hint}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InvalidInputError(f"weights file {path} is damaged or cut off; download it again ({error})") from None
