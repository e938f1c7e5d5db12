"""One file of weights, in either format that transformers has saved."""

from __future__ import annotations

import errno
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from hwspec.errors import InvalidInputError

# By safetensors' names. An 8-bit float that has scales beside it is refused, since those would go unused.
_FLOAT_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
FLOATS = tuple(_FLOAT_NAMES.values())


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class WeightsFile(Protocol):
    path: Path
    headers: dict[str, Header]

    def read(self, name: str, *part: int | slice) -> Tensor: ...


def open_file(path: Path) -> WeightsFile:
    """This reads the header, so damage shows before any weight is read."""
    return _Pickle(path) if path.suffix == ".bin" else _Safetensors(path)


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            self.headers = {name: Header(tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}

    def read(self, name: str, *part: int | slice) -> Tensor:
        # A mapped file counts as resident memory for as long as it is open, so each tensor gets its own mapping.
        with self._opened() as file:
            return file.get_slice(name)[part].contiguous() if part else file.get_tensor(name)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, framework="pt") as file:
                yield file
        except Exception as error:  # safetensors, torch and the system each have their own
            raise _unreadable(self.path, error, f"is damaged or cut off; download it again ({error})") from None


class _Pickle:
    """A `.bin` file, from transformers before 4.35 or the EAGLE authors. It is read so that no code in it can run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self.headers = {
                str(name): Header(tuple(tensor.shape), _FLOAT_NAMES.get(tensor.dtype, str(tensor.dtype)))
                for name, tensor in self._tensors.items()
            }
        except Exception as error:  # unpickling raises many kinds
            raise _unreadable(path, error, "is damaged, or holds more than tensors") from error

    def read(self, name: str, *part: int | slice) -> Tensor:
        return self._tensors[name].detach()[part].contiguous()


def _unreadable(path: Path, error: Exception, damage: str) -> InvalidInputError:
    """A sound file can fail to open too, and downloading it again would not help."""
    if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
        return InvalidInputError(f"there is not enough memory to map the weights file {path}; raise ulimit -v and -d")
    if not os.access(path, os.R_OK):
        return InvalidInputError(f"there is no permission to read the weights file {path}")
    return InvalidInputError(f"weights file {path} {damage}")
