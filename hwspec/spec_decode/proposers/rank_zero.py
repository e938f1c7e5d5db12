"""Proposing on one rank for all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.group import Group
from hwspec.workers.messages import SequenceEvent
from hwspec.workers.step.drafts import Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.indices import spread
from hwspec.workers.step.leaves import Leaves
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


class RankZeroSource(DraftSource):
    """Runs a source on rank 0, where `inner` is given, and hands its draft to the other ranks in one broadcast."""

    def __init__(self, inner: DraftSource | None, group: Group, topk: int = 1, reads_back: bool = False) -> None:
        """With `reads_back`, slots on a device wait to learn how many tokens were proposed, and score only those.

        They also do in a step that asks a free source, which has waited already.
        """
        self._inner, self._group, self._topk, self._reads_back = inner, group, topk, reads_back

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        if self._inner:
            self._inner.hear(events)

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        draft = self._inner.propose(batch, slots) if self._inner else None
        # The other ranks know only the caps, so those give the message its size.
        caps = np.maximum(batch.max_draft, batch.max_free.max(axis=1, initial=0))
        caps = np.maximum(caps, np.isfinite(batch.node_prices).sum(axis=1))
        if not caps.any():
            return None
        owner, offset = spread(caps)
        index = slots.upload(zeros=np.zeros_like(caps), slot=batch.slot[owner], offset=offset)
        draft = draft or Draft(caps, counts=index.zeros)
        places = index.slot, slots.lengths[index.slot] + index.offset
        if batch.node_prices.size:
            return self._broadcast_with_leaves(draft, slots, places, int(caps.max()))
        if self._topk == 1:
            counts, slots.tokens[places] = self._broadcast(draft.counts, slots.tokens[places])
            widths = counts.cpu().numpy() if slots.on_host or self._reads_back or batch.max_free.any() else caps
            return replace(draft, widths=widths, counts=counts)
        blank = draft.counts.new_zeros(len(caps), caps.max())
        shape = (draft.tree.parents, draft.tree.valid) if draft.tree else (blank, blank)
        counts, slots.tokens[places], parents, valid = self._broadcast(draft.counts, slots.tokens[places], *shape)
        return Draft(caps, counts, tree=Tree(self._topk, parents, valid.bool()))

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        if self._inner:
            self._inner.observe(batch, slots, target_pass)

    def take_proposer_seconds(self) -> tuple[float, ...]:
        return self._inner.take_proposer_seconds() if self._inner else ()

    def _broadcast_with_leaves(self, draft: Draft, slots: Slots, places: tuple[Tensor, Tensor], width: int) -> Draft:
        own = torch.from_numpy((draft.leaves or Leaves.none(len(draft.widths), 0)).widened(width).levels)
        counts, slots.tokens[places], levels = self._broadcast(draft.counts, slots.tokens[places], own)
        num_leaves = Leaves(levels.numpy()).counts
        widths = counts.numpy() + num_leaves
        leaves = Leaves(levels.numpy()[:, : widths.max()]) if num_leaves.any() else None
        return replace(draft, widths=widths, counts=counts, leaves=leaves)

    def _broadcast(self, *tensors: Tensor) -> list[Tensor]:
        message = self._group.broadcast(torch.cat([tensor.flatten() for tensor in tensors]))
        parts = message.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
