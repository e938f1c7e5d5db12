"""Verifying trees. Each becomes the chain of its accepted path, so that the rest of the step knows only chains."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwspec.sampling.logprobs import LogprobRows
from hwspec.workers.step.indices import Arrays, Indices, spread
from hwspec.workers.step.leaves import Leaves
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


class Reordering(NamedTuple):
    """What a draft model must do as well. `TargetPass` describes the fields."""

    order: Tensor
    moves: tuple[Tensor, Tensor] | None


def path_arrays(depths: np.ndarray, first_scored: np.ndarray) -> Arrays:
    """For each level on which a node may have to move, and where each batch row starts in `Scored.tokens`."""
    owner, level = spread(depths)
    return {"path_owner": owner, "path_level": level, "first_scored": first_scored}


def keep_accepted_paths(
    target: StepModel, slots: Slots, given: Indices, tree: Tree, scored: Scored
) -> tuple[Scored, Reordering]:
    """Find each tree's accepted path, and put it first: in the slots' tokens, the target's cache and the results."""
    return _put_first(target, slots, given, scored, *_find_paths(slots, given, tree, scored))


def keep_accepted_leaves(
    target: StepModel, slots: Slots, given: Indices, leaves: Leaves, scored: Scored
) -> tuple[Scored, Reordering | None]:
    """Where the target rejected a chain's token for one of that level's leaves, the leaf takes its place."""
    accepted, first_scored = scored.accepted.numpy(), given.first_scored.numpy()
    rows, nodes = np.nonzero(leaves.is_leaf & (leaves.levels == accepted[:, None]))
    slot, levels = given.slot.numpy()[rows], accepted[rows]
    known = slots.lengths.numpy()[slot]
    is_chosen = slots.tokens.numpy()[slot, known + nodes] == scored.tokens.numpy()[first_scored[rows] + levels]
    if not is_chosen.any():
        return scored, None
    rows, slot, known, nodes, levels = (column[is_chosen] for column in (rows, slot, known, nodes, levels))
    # The draft has the rejected token's KV there, and never computed the leaf's.
    np.minimum.at(slots.draft_computed.numpy(), slot, known + levels)
    has_leaf = np.bincount(rows, minlength=len(accepted))
    moves = _Moves(*map(torch.from_numpy, (slot, first_scored[rows] + 1, nodes, levels)))
    scored, reordering = _put_first(target, slots, given, scored, torch.from_numpy(accepted + has_leaf), moves)
    return scored._replace(accepted_leaves=has_leaf), Reordering(reordering.order, None)


def _put_first(
    target: StepModel, slots: Slots, given: Indices, scored: Scored, accepted: Tensor, moves: _Moves
) -> tuple[Scored, Reordering]:
    order = torch.arange(len(scored.tokens), device=accepted.device)
    cache_moves = None
    if len(moves.node):
        places, first, level, node = slots.for_indexing(order, moves.first_scored, moves.level, moves.node)
        places[first + level] = first + node
        cache_moves = _move_tokens(slots, moves)
        target.move_kv(*cache_moves)

    window_order = torch.arange(len(given.token_owner), device=accepted.device)
    rows, place_row, places = slots.for_indexing(window_order, given.place_row, order)
    rows[place_row] = place_row[places]
    logprobs = LogprobRows(*(column[order] for column in scored.logprobs)) if scored.logprobs else None
    return Scored(slots.take(scored.tokens, order), logprobs, accepted), Reordering(window_order, cache_moves)


def _find_paths(slots: Slots, given: Indices, tree: Tree, scored: Scored) -> tuple[Tensor, _Moves]:
    """How many levels each row accepts, [B], and the nodes to move."""
    # Both are as wide as the widest tree. Past a narrower tree's end they hold anything, which `Tree.valid` rules out.
    columns = torch.arange(tree.parents.shape[1] + 1, device=given.slot.device)
    entries = (slots.lengths[given.slot, None] + columns[:-1]).clamp(max=slots.tokens.shape[1] - 1)
    proposed = slots.tokens[given.slot[:, None], entries]
    chosen = scored.tokens[(given.first_scored[:, None] + columns).clamp(max=len(scored.tokens) - 1)]
    accepted, path = tree.accepted_path(proposed, chosen)

    owners, levels = given.path_owner, given.path_level
    nodes = path[owners, levels]
    if slots.on_host:  # On a device this filter would wait for the pass, so there a node moves for every level.
        needed = (levels < accepted[owners]) & (nodes != levels)
        owners, levels, nodes = owners[needed], levels[needed], nodes[needed]
    return accepted, _Moves(given.slot[owners], given.first_scored[owners] + 1, nodes, levels)


def _move_tokens(slots: Slots, moves: _Moves) -> tuple[Tensor, Tensor]:
    """Move the nodes' tokens. Returns the cache rows that their KV must move from, and to."""
    known = slots.take(slots.lengths, moves.slot)
    sources, destinations = known + moves.node, known + moves.level
    tokens, slot, old, new = slots.for_indexing(slots.tokens, moves.slot, sources, destinations)
    tokens[slot, new] = tokens[slot, old]
    return slots.cache_rows(moves.slot, sources), slots.cache_rows(moves.slot, destinations)
