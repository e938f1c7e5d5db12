"""Drafts that branch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.workers.step.indices import spread
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Tree:
    """A tree for each of B rows, `topk` nodes to a level, W nodes at most.

    Node i is on level `i // topk`, so the host knows every position. It stands i places after the known tokens, both
    in `Slots.tokens` and in the cache. Siblings hold different tokens.
    """

    topk: int
    parents: Tensor  # [B, W] a node of the level above; 0 on the first level, which hangs from the last known token
    valid: Tensor  # [B, W] bool

    @cached_property
    def ancestors(self) -> Tensor:
        """[B, W, W] bool: whether node j is node i, or on the path to it. A tree that grows needs a new `Tree`."""
        rows, width = self.parents.shape
        lineage = torch.eye(width, dtype=torch.bool, device=self.parents.device).repeat(rows, 1, 1)
        for start in range(self.topk, width, self.topk):
            level = slice(start, start + self.topk)
            lineage[:, level] |= lineage.gather(1, self.parents[:, level, None].expand(-1, -1, width))
        return lineage

    def apply_to(self, window: Window, slots: Slots, rows: np.ndarray, num_nodes: np.ndarray) -> Window:
        """Give nodes their positions and mask. The context of the window's sequence i, which is batch row `rows[i]`,
        ends with that row's first `num_nodes[i]` nodes."""
        widths, columns = np.array(window.query_lens), int(num_nodes.max())
        owner, offset = spread(widths)
        node = np.maximum(offset + (num_nodes - widths)[owner], -1)  # -1 for a known token
        # Siblings share a position, so a node's position is lower than its cache entry by this much.
        setback = np.where(node < 0, 0, node - node // self.topk)
        token = slots.upload(row=rows[owner], node=node, setback=setback, first_column=(num_nodes - columns)[owner])
        column_nodes = token.first_column[:, None] + torch.arange(columns, device=token.node.device)
        on_path = self.ancestors[token.row, token.node.clamp(min=0)].gather(1, column_nodes.clamp(min=0))
        return replace(window, positions=window.positions - token.setback, tree_mask=on_path | (column_nodes < 0))

    def accepted_path(self, proposed: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """How many levels each row accepts, [B], and its node on each level, [B, W / topk].

        `proposed` is the nodes' tokens, [B, W]. `chosen` is the target's token after the root and after each node,
        [B, 1 + W]. Past the accepted levels, the path holds each level's first node.
        """
        nodes = torch.arange(self.parents.shape[1], device=chosen.device)
        agrees = self.valid & (proposed == chosen.gather(1, self.parents + (nodes >= self.topk)))
        on_path = (agrees[:, None] | ~self.ancestors).all(dim=-1)
        return on_path.sum(dim=1), on_path.unflatten(1, (-1, self.topk)).int().argmax(dim=-1) + nodes[:: self.topk]
