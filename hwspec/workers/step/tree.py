"""Drafts that branch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwspec.ops.window import Window
from hwspec.workers.step.indices import spread
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Tree:
    """A tree for each of B rows, `topk` nodes to a level, W nodes at most.

    Node i is on level `i // topk`, so the host knows every position. It stands i places after the known tokens, both
    in `Slots.tokens` and in the cache. Siblings hold different tokens.

    A row may hold a free source's chain instead, which has one node to a level.
    """

    topk: int
    parents: Tensor  # [B, W] a node of the level above; 0 on the first level, which hangs from the last known token
    valid: Tensor  # [B, W] bool
    chains: np.ndarray | None = None  # [B] host bool; the rows that hold a chain

    def with_chains(self, lengths: np.ndarray, slots: Slots) -> Tree:
        """With a chain of so many tokens in each row where `lengths` is not 0. Those rows have no nodes yet."""
        width = max(self.parents.shape[1], -(-int(lengths.max()) // self.topk) * self.topk)
        padding = 0, width - self.parents.shape[1]
        nodes, length = torch.arange(width, device=self.parents.device), slots.upload(length=lengths).length[:, None]
        # `accepted_path` finds the token after a parent at `parents + 1`, but on the first level at `parents`.
        parents = torch.where(length > 0, nodes - (nodes >= self.topk).long(), functional.pad(self.parents, padding))
        return Tree(self.topk, parents, functional.pad(self.valid, padding) | (nodes < length), lengths > 0)

    def level_sizes(self) -> np.ndarray:
        """[B] host: the nodes on each level of each row."""
        return np.full(len(self.parents), self.topk) if self.chains is None else np.where(self.chains, 1, self.topk)

    @cached_property
    def ancestors(self) -> Tensor:
        """[B, W, W] bool: whether node j is node i, or on the path to it. A tree that grows needs a new `Tree`."""
        rows, width = self.parents.shape
        lineage = torch.eye(width, dtype=torch.bool, device=self.parents.device).repeat(rows, 1, 1)
        for start in range(self.topk, width, self.topk):
            level = slice(start, start + self.topk)
            lineage[:, level] |= lineage.gather(1, self.parents[:, level, None].expand(-1, -1, width))
        if self.chains is not None:
            lineage[np.flatnonzero(self.chains).tolist()] = torch.ones_like(lineage[0]).tril()
        return lineage

    def apply_to(self, window: Window, slots: Slots, rows: np.ndarray, num_nodes: np.ndarray) -> Window:
        """Give nodes their positions and mask. The context of the window's sequence i, which is batch row `rows[i]`,
        ends with that row's first `num_nodes[i]` nodes."""
        widths, columns = np.array(window.query_lens), int(num_nodes.max())
        owner, offset = spread(widths)
        node = np.maximum(offset + (num_nodes - widths)[owner], -1)  # -1 for a known token
        # Siblings share a position, so a node's position is lower than its cache entry by this much.
        setback = np.where(node < 0, 0, node - node // self.level_sizes()[rows[owner]])
        token = slots.upload(row=rows[owner], node=node, setback=setback, first_column=(num_nodes - columns)[owner])
        column_nodes = token.first_column[:, None] + torch.arange(columns, device=token.node.device)
        on_path = self.ancestors[token.row, token.node.clamp(min=0)].gather(1, column_nodes.clamp(min=0))
        return replace(window, positions=window.positions - token.setback, tree_mask=on_path | (column_nodes < 0))

    def accepted_path(self, proposed: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """How many levels each row accepts, [B], and its node on each level, [B, W / topk].

        `proposed` is the nodes' tokens, [B, W]. `chosen` is the target's token after the root and after each node,
        [B, 1 + W]. Past the accepted levels, the path holds each level's first node. A chain's path means nothing.
        """
        nodes = torch.arange(self.parents.shape[1], device=chosen.device)
        agrees = self.valid & (proposed == chosen.gather(1, self.parents + (nodes >= self.topk)))
        on_path = (agrees[:, None] | ~self.ancestors).all(dim=-1)
        return on_path.sum(dim=1), on_path.unflatten(1, (-1, self.topk)).int().argmax(dim=-1) + nodes[:: self.topk]
