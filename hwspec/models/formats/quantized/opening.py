"""What a `quantization_config` means for a model's spec and tensors. `families/fields.py` refuses every one."""

from __future__ import annotations

from hwspec.models.spec import ModelSpec
from hwspec.models.weights.tensors import Tensors
from hwspec.source import Source


def with_quantization(spec: ModelSpec, source: Source) -> ModelSpec:
    return spec


def unquantized(checkpoint: Tensors) -> Tensors:
    return checkpoint
