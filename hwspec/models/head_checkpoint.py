"""An EAGLE head's tensors, under the decoder's names whoever published them."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.checkpoint import Checkpoint
from hwspec.models.head_spec import HeadSpec
from hwspec.models.source import Source

_PICKLE = "pytorch_model.bin"
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
# EAGLE-1 has neither norm. The decoder holds them, and the head ignores what they give.
_UNUSED_NORMS = ("model.layers.0.input_layernorm.weight", "model.norm.weight")


class HeadTensors:
    """What a head's files hold."""

    def __init__(self, source: Source) -> None:
        in_pickle = not Checkpoint.exists(source) and (source.fetch(_PICKLE) / _PICKLE).exists()
        self._file = _Pickle(source.fetch(_PICKLE) / _PICKLE) if in_pickle else Checkpoint(source)
        self._stored = {_decoder_name(name): name for name in self._file.shapes}
        self.shapes = {_decoder_name(name): shape for name, shape in self._file.shapes.items()}

    def read(self, name: str, *part: slice) -> Tensor:
        return self._file.read(self._stored[name], *part)


class HeadCheckpoint:
    """Every tensor of a `HeadSpec`: the head's own, and those that it borrows from its target."""

    def __init__(self, source: Source, spec: HeadSpec) -> None:
        self._own, self._spec = HeadTensors(source), spec
        supplied = {_EMBEDDING, _OUTPUT, *(_UNUSED_NORMS if spec.method == "eagle" else ())}
        for name, expected in spec.tensor_shapes().items():
            shape = self._own.shapes.get(name)
            if shape is None and name not in supplied:
                raise InvalidInputError(f"the head {source.name!r} has no tensor {name}")
            if shape not in (None, expected):
                raise InvalidInputError(
                    f"{name} of the head {source.name!r} has shape {shape}; its config and target imply {expected}"
                )

    def read(self, name: str, *part: slice) -> Tensor:
        if name in self._own.shapes:
            return self._own.read(name, *part)
        if name in _UNUSED_NORMS:
            return torch.ones(self._spec.hidden_size)
        return self._target.read(name if name in self._target.shapes else _EMBEDDING, *part)

    @cached_property
    def _target(self) -> Checkpoint:
        return Checkpoint(self._spec.lender)


class _Pickle:
    """The EAGLE authors' format, read so that no code in it can run."""

    def __init__(self, path: Path) -> None:
        try:
            self._tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        except Exception as error:  # unpickling raises many kinds
            raise InvalidInputError(f"weights file {path} is damaged, or holds more than tensors") from error

    def read(self, name: str, *part: slice) -> Tensor:
        return self._tensors[name][part].contiguous()


def _decoder_name(stored: str) -> str:
    name = re.sub(r"^midlayer\.", "layers.0.", stored.removeprefix("model."))
    return f"model.{name}" if name.startswith(("layers.", "embed_tokens.", "norm.")) else name
