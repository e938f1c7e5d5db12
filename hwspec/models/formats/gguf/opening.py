"""A GGUF model's spec, config and tensors."""

from __future__ import annotations

from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.tensors import Tensors
from hwspec.source import Source


def read_gguf_spec(source: Source, model_impl: str) -> ModelSpec:
    raise _refusal(source)


def read_gguf_config(source: Source) -> dict[str, Any]:
    raise _refusal(source)


def open_gguf(source: Source) -> Tensors:
    raise _refusal(source)


def _refusal(source: Source) -> InvalidInputError:
    return InvalidInputError(f"{source.name!r} is a file; give the folder with config.json and the weights")
