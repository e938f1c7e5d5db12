"""One file of weights, in either format that transformers has saved."""

from __future__ import annotations

import errno
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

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
_DTYPES = {name: dtype for dtype, name in _FLOAT_NAMES.items()} | {"F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}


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
    """The header is parsed here, once. `safe_open` takes 0.1 s for that of a quantized model with many experts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # `safe_open` is called only to check the offsets.
        with self._reporting_damage(), safe_open(path, framework="pt"), path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            self._listed = json.loads(file.read(header_size))
            self._data_start, self._size = 8 + header_size, path.stat().st_size
        self._listed.pop("__metadata__", None)
        self.headers = {
            name: Header(tuple(each["shape"]), each["dtype"]) for name, each in sorted(self._listed.items())
        }

    def read(self, name: str, *part: int | slice) -> Tensor:
        (shape, dtype_name), (start, stop) = self.headers[name], self._listed[name]["data_offsets"]
        if (dtype := _DTYPES.get(dtype_name)) is None:
            raise InvalidInputError(f"{name!r} in {self.path} is {dtype_name}, which cannot be read")
        # A mapped file counts as resident memory for as long as it is open, so each tensor gets its own mapping.
        with self._reporting_damage():
            mapped = torch.UntypedStorage.from_file(str(self.path), shared=False, nbytes=self._size)
        own = mapped[self._data_start + start : self._data_start + stop]
        # The part is cut out as bytes, since a header without padding leaves the numbers misaligned.
        raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(own).view(*shape, dtype.itemsize)[part].contiguous()
        return (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype).squeeze(-1)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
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
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        return InvalidInputError(f"weights file {path} is only a Git LFS pointer; run `git lfs pull` in its folder")
    return InvalidInputError(f"weights file {path} {damage}")
