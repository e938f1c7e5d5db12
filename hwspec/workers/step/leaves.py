"""Uneven trees: a chain, and beside some of its tokens the draft's next best choices."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.workers.step.indices import Indices


@dataclass(frozen=True)
class Leaves:
    """For each of B rows, a chain and then its leaves, W nodes at most. Only slots on the host have any.

    A leaf is another token for one of the chain's levels, and nothing follows it. It stands after the chain, in
    `Slots.tokens` and in the cache, so a leaf is any node whose level is below its number:

        node     0     1     2             3      4
        token    to    a     phenomenon    the    process
        level    0     1     2             1      2
    """

    levels: np.ndarray  # [B, W] past a row's last node, the node's number

    @classmethod
    def none(cls, num_rows: int, width: int) -> Leaves:
        return cls(np.arange(width)[None].repeat(num_rows, axis=0))

    @cached_property
    def is_leaf(self) -> np.ndarray:
        """[B, W] bool."""
        return self.levels < np.arange(self.levels.shape[1])

    @property
    def counts(self) -> np.ndarray:
        """[B]: each row's leaves."""
        return self.is_leaf.sum(axis=1)

    @property
    def ancestors(self) -> Tensor:
        """[B, W, W] bool: whether node j is node i, or on the path to it."""
        nodes = np.arange(self.levels.shape[1])
        return torch.from_numpy((nodes < self.levels[:, :, None]) | (nodes == nodes[:, None]))

    def widened(self, width: int) -> Leaves:
        """With room for a longer chain in some row."""
        wider = Leaves.none(len(self.levels), width)
        wider.levels[:, : self.levels.shape[1]] = self.levels
        return wider

    def apply_to(self, window: Window, columns: int, given: Indices) -> Window:
        """Give nodes their positions and mask, given `node_arrays`. No row has more than `columns` nodes."""
        node = given.node.numpy().clip(min=0)[:, None]  # A known token sees no node, since all come after it.
        level = self.levels[given.token_owner.numpy()[:, None], node]
        column_nodes = given.first_column.numpy()[:, None] + np.arange(columns)
        positions, mask = (
            window.positions.numpy() - (node - level)[:, 0],
            (column_nodes < level) | (column_nodes == node),
        )
        return replace(window, positions=torch.from_numpy(positions), tree_mask=torch.from_numpy(mask))
