"""Index arithmetic on the host, for tensors that pack the tokens of several sequences one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray | Sequence[int]]  # one-dimensional host integers, by name


class Indices:
    """Index arrays that went to the device in one copy, each under the name that it was given. See `Slots.upload`."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.__dict__ = tensors

    @classmethod
    def of(cls, joined: Tensor, arrays: Arrays, tensors: Mapping[str, Tensor]) -> Indices:
        """Cut a copy of `join(arrays)` into its parts. `tensors` were on the device already."""
        parts = joined.split_with_sizes([len(array) for array in arrays.values()])
        return cls(dict(zip(arrays, parts, strict=True), **tensors))

    def get(self, name: str) -> Tensor | None:
        return vars(self).get(name)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(f"no index array {name!r} was uploaded, only {', '.join(vars(self))}")


def join(arrays: Arrays) -> Tensor:
    """All of them in one int64 host tensor."""
    return torch.from_numpy(np.concatenate([*arrays.values()] or [[]], dtype=np.int64, casting="unsafe"))


def run_starts(widths: np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these widths are packed: [2, 0, 3] gives [0, 2, 2]."""
    return widths.cumsum() - widths


def spread(widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each packed element, its run and its offset in that run: [2, 0, 3] gives [0, 0, 2, 2, 2], [0, 1, 0, 1, 2]."""
    owner = np.arange(len(widths)).repeat(widths)
    return owner, np.arange(len(owner)) - run_starts(widths)[owner]
