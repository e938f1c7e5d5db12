"""A GGUF model's spec, config and tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.families.reading import parse_spec
from hwspec.models.formats.gguf.config import describe
from hwspec.models.formats.gguf.layout import check_tensors, fitted
from hwspec.models.formats.gguf.ropes import with_divisors
from hwspec.models.formats.gguf.tensors import GgufTensors
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.stored import StoredWeights
from hwspec.models.weights.tensors import Tensors
from hwspec.source import Source
from hwspec.source.gguf.model import GgufModel


def read_gguf_spec(source: Source, model_impl: str) -> ModelSpec:
    """The spec, checked against the file's tensors."""
    if model_impl == "transformers":
        raise InvalidInputError(f"model_impl='transformers' does not read GGUF files such as {source.name!r}")
    model = GgufModel.open(source)
    architecture, config, rope_divisors = describe(model)
    tensors, path = GgufTensors(source.name, model), model.metadata.path
    spec = fitted(parse_spec(config, {}, path), tensors, architecture.interleaved_rope)
    if rope_divisors:
        spec = with_divisors(spec, rope_divisors)
    check_tensors(spec, tensors, path)
    return replace(spec, formats=("gguf",), quantized=StoredWeights(tensors, spec).quantized())


def read_gguf_config(source: Source) -> dict[str, Any]:
    return describe(GgufModel.open(source)).config


def open_gguf(source: Source) -> Tensors:
    return GgufTensors(source.name, GgufModel.open(source))
