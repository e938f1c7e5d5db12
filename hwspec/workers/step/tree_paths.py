"""Verifying trees. Each becomes the chain of its accepted path, so that the rest of the step knows only chains."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hwspec.sampling.logprobs import LogprobRows
from hwspec.workers.step.drafts import Batch, TargetPass
from hwspec.workers.step.indices import spread
from hwspec.workers.step.model import StepModel
from hwspec.workers.step.scoring import Scored
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


@dataclass(frozen=True)
class _Moves:
    """M nodes that move to where a chain would have them: node 5, accepted on level 2, becomes draft token 2."""

    slot: Tensor  # [M] device, as are the others
    first_scored: Tensor  # [M] the index in `Scored.tokens` of the token chosen after the tree's node 0
    node: Tensor  # [M]
    level: Tensor  # [M]


def keep_accepted_paths(
    target: StepModel, slots: Slots, batch: Batch, tree: Tree, scored: Scored, target_pass: TargetPass
) -> tuple[Scored, TargetPass]:
    """Find each tree's accepted path, and put it first: in the slots' tokens, the target's cache and the results."""
    level_sizes = tree.level_sizes()
    depths = np.maximum(scored.sizes - 1, 0) // level_sizes
    accepted, moves = _find_paths(slots, batch, tree, scored, depths * (level_sizes > 1))  # A chain is in its place.
    order = torch.arange(len(scored.tokens), device=accepted.device)
    cache_moves = None
    if len(moves.node):
        order[moves.first_scored + moves.level] = moves.first_scored + moves.node
        cache_moves = _move_tokens(slots, moves)
        target.move_kv(*cache_moves)

    window_order = torch.arange(len(target_pass.hidden), device=accepted.device)
    window_order[scored.window_rows] = scored.window_rows[order]
    logprobs = LogprobRows(*(column[order] for column in scored.logprobs)) if scored.logprobs else None
    return (
        replace(scored, tokens=scored.tokens[order], logprobs=logprobs, accepted=accepted),
        replace(target_pass, most_kept=batch.num_tokens + depths, order=window_order, moves=cache_moves),
    )


def _find_paths(slots: Slots, batch: Batch, tree: Tree, scored: Scored, depths: np.ndarray) -> tuple[Tensor, _Moves]:
    """How many levels each row accepts, [B], and the nodes to move."""
    owner, level = spread(depths)
    index = slots.upload(slot=batch.slot, start=scored.starts, owner=owner, level=level)
    # Both are as wide as the widest tree. Past a narrower tree's end they hold anything, which `Tree.valid` rules out.
    columns = torch.arange(tree.parents.shape[1] + 1, device=index.slot.device)
    entries = (slots.lengths[index.slot, None] + columns[:-1]).clamp(max=slots.tokens.shape[1] - 1)
    proposed = slots.tokens[index.slot[:, None], entries]
    chosen = scored.tokens[(index.start[:, None] + columns).clamp(max=len(scored.tokens) - 1)]
    accepted, path = tree.accepted_path(proposed, chosen)

    owners, levels, nodes = index.owner, index.level, path[index.owner, index.level]
    if slots.on_host:  # On a device this filter would wait for the pass, so there a node moves for every level.
        needed = (levels < accepted[owners]) & (nodes != levels)
        owners, levels, nodes = owners[needed], levels[needed], nodes[needed]
    return accepted, _Moves(index.slot[owners], index.start[owners] + 1, nodes, levels)


def _move_tokens(slots: Slots, moves: _Moves) -> tuple[Tensor, Tensor]:
    """Move the nodes' tokens. Returns the cache rows that their KV must move from, and to."""
    known = slots.lengths[moves.slot]
    sources, destinations = known + moves.node, known + moves.level
    slots.tokens[moves.slot, destinations] = slots.tokens[moves.slot, sources]
    return slots.cache_rows(moves.slot, sources), slots.cache_rows(moves.slot, destinations)
