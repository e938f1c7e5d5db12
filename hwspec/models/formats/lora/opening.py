"""What an adapter means for its base model's spec and tensors. `source/adapter.py` refuses every one."""

from __future__ import annotations

from hwspec.models.spec import ModelSpec
from hwspec.models.weights.tensors import Tensors
from hwspec.source import Source


def with_adapter(spec: ModelSpec, adapter: Source) -> ModelSpec:
    return spec


def merged(base: Tensors, adapter: Source) -> Tensors:
    return base
