"""The arithmetic of merging: what an adapter does to one parameter."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from hwspec.models.formats.lora.adapter import Adapter


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * B @ A`, or its transpose, to a matrix or to each matrix of a stack.

    For a stack of E, A has the experts' rows one block after another, and B has their columns in turns.
    """

    a: str  # [E * rank, inputs]
    b: str  # [outputs, rank * E]
    scale: float
    transposed: bool  # whether the matrix is stored as [inputs, outputs]
    num_experts: int = 1
    magnitude: str | None = None  # [outputs], for DoRA, which gives each output's weights this length

    def add_to(self, weight: Tensor, adapter: Adapter, expert: int, rows: slice, columns: slice) -> None:
        """`weight` holds these rows and columns. With a magnitude, they must be all."""
        a = adapter.read(self.a).unflatten(0, (self.num_experts, -1))[expert].float()
        b = adapter.read(self.b)[:, expert :: self.num_experts].float()
        left, right = (a.T, b.T) if self.transposed else (b, a)
        weight.addmm_(left[rows], right[:, columns], alpha=self.scale)
        if self.magnitude:
            lengths = torch.linalg.vector_norm(weight, dim=0 if self.transposed else 1, keepdim=True)
            weight *= adapter.read(self.magnitude).float().view_as(lengths) / lengths


@dataclass(frozen=True)
class Tokens:
    """Replaces some rows of a matrix."""

    indices: tuple[int, ...]
    rows: str  # [len(indices), hidden]

    def write_to(self, weight: Tensor, adapter: Adapter) -> None:
        weight[list(self.indices)] = adapter.read(self.rows).float()


@dataclass(frozen=True)
class Edit:
    """All that happens to one parameter, in the order of the fields. Each string names a tensor of the adapter."""

    shape: tuple[int, ...]  # afterwards
    replacement: str | None = None
    tokens: Tokens | None = None
    low_rank: LowRank | None = None
    added_bias: tuple[str, float] | None = None  # and its scale

    @property
    def works_on_parts(self) -> bool:
        """Whether some rows and columns can be merged without the others."""
        return not (self.tokens or self.added_bias or (self.low_rank and self.low_rank.magnitude))
