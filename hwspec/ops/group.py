"""The ranks that share one model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """How ranks exchange tensors. Every rank makes the same calls in the same order, with equal shapes and dtypes."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks, which may overwrite `x`. Host tensors are summed in rank order, for equal bits."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, joined along the last dimension in rank order."""

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`, which may overwrite this rank's."""

    def process_group(self, backend: str) -> str:
        """The name of the ranks' `torch.distributed` group, which the first call starts with `backend`."""


@dataclass(frozen=True)
class Group:
    """A worker's place among the ranks of its executor, and its way to reach them. The default is a single rank."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this host
    local_size: int = 1  # the ranks on this host, which share its cores and memory
    collectives: Collectives | None = None  # None for a single rank, and for ranks that are only sized up
    others_wait: bool = False  # whether this host's other ranks sleep while the model runs, leaving it their cores

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self._connected().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self._connected().all_gather(x)

    def broadcast(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self._connected().broadcast(x)

    def process_group(self, backend: str) -> str:
        """The name that torch's functional collectives take, for a backend that compiles them into its graphs."""
        return self._connected().process_group(backend)

    def alone(self) -> Group:
        """The group of a model that lives whole on this rank, and that the others wait for."""
        return Group(local_rank=self.local_rank, local_size=self.local_size, others_wait=self.size > 1)

    def _connected(self) -> Collectives:
        if self.collectives is None:
            raise RuntimeError(f"rank {self.rank} of {self.size} is not connected to the others")
        return self.collectives
