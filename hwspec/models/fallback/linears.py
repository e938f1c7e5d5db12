"""A model's linear layers, on a backend's ops."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from hwspec.models.fallback.spec import FallbackSpec
from hwspec.ops.base import Ops

_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")


def linear_weight(module: nn.Module) -> Tensor | None:
    """[outputs, inputs], or None for any other kind of module. A subclass counts as one: it may compute anything."""
    from transformers.pytorch_utils import Conv1D

    layer: Any = module
    return layer.weight if type(module) is nn.Linear else layer.weight.T if type(module) is Conv1D else None


def activation_dtype(ops: Ops) -> torch.dtype:
    """Ops keep norm weights and biases in the dtype that they compute in."""
    return ops.vector(torch.zeros(1)).dtype


def storing_ops(ops: Ops, spec: FallbackSpec, name: str) -> Ops:
    """The ops that store this one of `spec.linears`."""
    if spec.linears[name][0] == spec.vocab_size:
        return ops.for_vocabulary()
    return ops.for_routers() if _ROUTER.search(name) else ops


def move_linears(model: nn.Module, spec: FallbackSpec, ops: Ops) -> None:
    """Replace `spec.linears` one at a time, so that only one weight is ever held twice."""
    dtype = activation_dtype(ops)
    for name in spec.linears:
        layer: Any = model.get_submodule(name)
        weight, bias = linear_weight(layer), layer.bias
        assert weight is not None
        matrix = storing_ops(ops, spec, name).matrix(weight.cpu().contiguous(), None if bias is None else bias.cpu())
        model.set_submodule(name, _OpsLinear(ops, matrix, dtype))


class _OpsLinear(nn.Module):
    def __init__(self, ops: Ops, matrix: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._ops, self._matrix, self._dtype = ops, matrix, dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = self._ops.linear(x.reshape(-1, x.shape[-1]).to(self._dtype), self._matrix)
        return rows.to(x.dtype).reshape(*x.shape[:-1], rows.shape[1])
