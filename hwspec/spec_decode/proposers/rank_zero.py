"""Proposing on one rank for all of them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from hwspec.ops.group import Group
from hwspec.workers.step.drafts import Batch, Draft, Proposer, Verified
from hwspec.workers.step.slots import Slots, spread
from hwspec.workers.step.tree import Tree


class RankZeroProposer(Proposer):
    """Runs a proposer on rank 0, where `inner` is given, and hands its draft to the other ranks in one broadcast."""

    def __init__(self, inner: Proposer | None, group: Group, topk: int, trims: bool) -> None:
        """With `trims`, slots on the host score only the tokens that were really proposed."""
        self._inner, self._group, self._topk, self._trims = inner, group, topk, trims

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        draft = self._inner.propose(batch, slots) if self._inner else None
        widths = np.maximum(batch.max_draft, batch.max_lookup)
        if not widths.any():
            return None
        owner, offset = spread(widths)
        counts, slot_ids, offsets = slots.upload(np.zeros_like(widths), batch.slot[owner], offset)
        draft = draft or Draft(widths, counts)
        places = slot_ids, slots.lengths[slot_ids] + offsets
        parts = [draft.counts, slots.tokens[places]]
        if self._topk > 1:
            blank = counts.new_zeros(len(widths), widths.max())
            parts += [draft.tree.parents, draft.tree.valid] if draft.tree else [blank, blank]
        message = self._group.broadcast(torch.cat([part.flatten() for part in parts]))
        counts, slots.tokens[places], *shape = message.split([part.numel() for part in parts])
        if shape:
            parents, valid = (part.view(len(widths), -1) for part in shape)
            return Draft(widths, counts, tree=Tree(self._topk, parents, valid.bool()))
        return replace(draft, widths=counts.numpy() if self._trims and slots.on_host else widths, counts=counts)

    def observe(self, batch: Batch, slots: Slots, verified: Verified) -> None:
        if self._inner:
            self._inner.observe(batch, slots, verified)
