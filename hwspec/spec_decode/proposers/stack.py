"""Asking several sources in turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwspec.workers.messages import SequenceEvent
from hwspec.workers.step.drafts import NONE, Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.slots import Slots


class StackedSource(DraftSource):
    """Each row gets its draft from the first free source that has one, and otherwise from the main source.

    The next source must know which rows are left, so a free source's `Draft.widths` count only real tokens.
    """

    def __init__(self, free: Sequence[DraftSource], main: DraftSource | None) -> None:
        self._free, self._main = free, main
        self._all = [*free, main] if main else free

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        for source in self._all:
            source.hear(events)

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        drafts, served_by = [], np.full_like(batch.slot, NONE)
        alone = replace(batch, max_free=batch.max_free[:, :0])
        chains_only = replace(alone, node_prices=batch.node_prices[:, :0])
        for index, caps in enumerate(batch.max_free.T):
            caps = caps * (served_by == NONE)
            if caps.any() and (draft := self._free[index].propose(replace(chains_only, max_draft=caps), slots)):
                served_by[draft.widths > 0] = index
                drafts.append(draft)

        left = served_by == NONE
        if left.all():
            return self._main.propose(alone, slots) if self._main else None
        rest = replace(alone, max_draft=batch.max_draft * left, num_draft_inputs=batch.num_draft_inputs * left)
        merged = (self._main and self._main.propose(rest, slots)) or drafts.pop()
        for draft in drafts:  # No two have tokens for the same row.
            merged = replace(merged, widths=merged.widths + draft.widths, counts=merged.counts + draft.counts)
        tree = merged.tree and merged.tree.with_chains(merged.widths * ~left, slots)
        leaves = merged.leaves and merged.leaves.widened(int(merged.widths.max()))
        return replace(merged, tree=tree, leaves=leaves, free_source=served_by)

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        if self._main:
            self._main.observe(batch, slots, target_pass)

    def take_proposer_seconds(self) -> tuple[float, ...]:
        return tuple(sum(source.take_proposer_seconds()) for source in self._all)
