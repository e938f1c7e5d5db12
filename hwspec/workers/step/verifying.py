"""The target's part of a step, as one section: its pass, choosing tokens, accepting drafts and advancing the slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwspec.sampling.sampler import NEEDS_HOST
from hwspec.workers.step.drafts import Batch, Draft
from hwspec.workers.step.indices import Arrays, Indices, run_starts
from hwspec.workers.step.leaves import Leaves
from hwspec.workers.step.model import StepModel
from hwspec.workers.step.scoring import Scored, Scorer, ScoringShape, place_arrays
from hwspec.workers.step.slots import Slots, WindowShape, as_tensor, window_arrays, with_recurrent_rows
from hwspec.workers.step.tree import Tree, node_arrays
from hwspec.workers.step.tree_paths import Reordering, keep_accepted_leaves, keep_accepted_paths, path_arrays


class Verified(NamedTuple):
    """What the section leaves on the device."""

    slot: Tensor  # [B]
    starts: Tensor  # [B] the position of each row's first token
    hidden: Tensor  # [T, any width] what `forward` returned
    scored: Scored
    reordering: Reordering | None  # if the draft was a tree, or a leaf was accepted


@dataclass(frozen=True)
class _Shape:
    window: WindowShape
    scoring: ScoringShape
    topk: int  # 1 unless the draft is a tree
    tree_columns: int  # the nodes of the widest tree


class Verifier:
    """Runs the target over each row's known tokens and the draft that stands after them, and keeps what it accepts."""

    def __init__(self, target: StepModel, slots: Slots, scorer: Scorer) -> None:
        self._target, self._slots, self._scorer = target, slots, scorer

    def verify(self, batch: Batch, draft: Draft | None) -> Verified:
        slots, tree = self._slots, draft.tree if draft else None
        draft_widths = draft.widths if draft else np.zeros_like(batch.slot)
        widths = batch.num_tokens + draft_widths
        context = slots.context_bound(int((batch.max_context + draft_widths).max()), self._target)
        shape = _Shape(
            WindowShape.of(widths, context),
            self._scorer.shape(batch),
            topk=tree.topk if tree else 1,
            tree_columns=int(draft_widths.max()) if tree or (draft and draft.leaves) else 0,
        )
        first_scored = run_starts(batch.samples * (draft_widths + 1))
        arrays = {
            **window_arrays(batch.slot, widths),
            **place_arrays(batch, draft_widths),
            **_advance_arrays(batch, first_scored),
            **(_draft_arrays(draft, widths, first_scored) if draft else {}),
        }
        tensors = slots.embeds(batch.slot, batch.starts, widths) | (_draft_tensors(draft) if draft else {})
        needs_host = bool(shape.scoring.stages & NEEDS_HOST)
        return slots.run(self._section, shape, arrays, tensors, model=self._target, needs_host=needs_host)

    def _section(self, slots: Slots, shape: _Shape, given: Indices) -> Verified:
        starts = slots.take(slots.computed, given.slot)
        window = slots.window_from(starts, shape.window, given)
        if self._target.spec.recurrence:
            window = with_recurrent_rows(window, given.slot, starts + given.num_tokens)
        if tree := _branches(shape, given):
            window = tree.apply_to(window, shape.tree_columns, given)
        hidden = torch.as_tensor(self._target.forward(window))
        scored, reordering = self._scorer.score(shape.scoring, given, window, hidden, tree), None
        if isinstance(tree, Tree):
            scored, reordering = keep_accepted_paths(self._target, slots, given, tree, scored)
        elif tree:
            scored, reordering = keep_accepted_leaves(self._target, slots, given, tree, scored)
        _advance(slots, given, scored)
        return Verified(given.slot, starts, hidden, scored, reordering)


def _branches(shape: _Shape, given: Indices) -> Tree | Leaves | None:
    if shape.topk > 1:
        return Tree(shape.topk, given.parents, given.valid, given.get("is_chain"))
    return Leaves(given.node_levels.numpy()) if shape.tree_columns else None


def _draft_arrays(draft: Draft, widths: np.ndarray, first_scored: np.ndarray) -> Arrays:
    if draft.leaves:
        return {**node_arrays(widths, draft.widths, np.ones_like(widths)), "first_scored": first_scored}
    if draft.tree is None:
        return {"first_prob": draft.probs.first} if draft.probs else {}
    sizes = draft.level_sizes()
    depths = draft.widths // sizes * (sizes > 1)  # A chain is in its place already.
    return {**node_arrays(widths, draft.widths, sizes), **path_arrays(depths, first_scored)}


def _draft_tensors(draft: Draft) -> dict[str, Tensor]:
    if draft.leaves:
        return {"counts": draft.counts, "node_levels": torch.from_numpy(draft.leaves.levels)}
    if (tree := draft.tree) is None:
        return {"counts": draft.counts} | ({"probs": draft.probs.values} if draft.probs else {})
    return {"parents": tree.parents, "valid": tree.valid} | (
        {} if tree.is_chain is None else {"is_chain": tree.is_chain}
    )


def _advance_arrays(batch: Batch, first_scored: np.ndarray) -> Arrays:
    sampling = np.flatnonzero(batch.samples)
    return {
        "num_tokens": batch.num_tokens,
        "sampling_row": sampling,
        "sampling_slot": batch.slot[sampling],
        "sampling_start": first_scored[sampling],
    }


def _advance(slots: Slots, given: Indices, scored: Scored) -> None:
    """Move each slot past its accepted tokens, and append the bonus token: the target's own choice after them."""
    table, computed, lengths = slots.for_indexing(slots.tokens, slots.computed, slots.lengths)
    tokens, accepted, num_tokens = slots.for_indexing(scored.tokens, scored.accepted, given.num_tokens)
    row, sampling, start = slots.for_indexing(given.sampling_row, given.sampling_slot, given.sampling_start)
    slots.computed.index_add_(0, given.slot, as_tensor(num_tokens + accepted))
    position = computed[sampling]
    # A row that failed has a negative token, which a step that is already queued could not embed.
    table[sampling, position] = tokens[start + accepted[row]].clip(0)
    lengths[sampling] = position + 1
