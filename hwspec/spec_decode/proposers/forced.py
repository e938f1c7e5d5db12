"""Drafting with the help of a grammar. What it forces is still only a draft, which the target verifies."""

from __future__ import annotations

from collections.abc import Sequence

from hwspec.spec_decode.proposers.listed import Known, ListedSource, write_drafts
from hwspec.workers.messages import SequenceEvent
from hwspec.workers.step.drafts import Batch, Draft, DraftSource
from hwspec.workers.step.slots import Slots


class ForcedSource(ListedSource):
    """Proposes the tokens that a sequence's grammar leaves no choice in, such as the next key of an object."""

    def guess(self, sequences: Sequence[Known], slots: Slots) -> list[list[int]]:
        return [slots.sampler.cursors[each.admit.slot].with_forced([], each.max_tokens) for each in sequences]


class FittedSource(DraftSource):
    """Fits the chains of a source that knows no grammar: cuts each where it breaks one, and adds what is forced."""

    def __init__(self, inner: DraftSource) -> None:
        self._inner = inner

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        self._inner.hear(events)

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        draft, cursors = self._inner.propose(batch, slots), slots.sampler.cursors
        if draft is None or cursors.keys().isdisjoint(batch.slot.tolist()):
            return draft
        counts, fitted = draft.counts.cpu().numpy(), {}
        for row, slot in enumerate(batch.slot.tolist()):
            if counts[row] and (cursor := cursors.get(slot)):
                allowed = cursor.allowed_part(slots.tokens[slot, cursor.length : cursor.length + counts[row]].tolist())
                fitted[row] = allowed and cursor.with_forced(allowed, int(batch.max_draft[row]))
        return write_drafts(batch, slots, counts, fitted) if fitted else draft

    def take_proposer_seconds(self) -> tuple[float, ...]:
        return self._inner.take_proposer_seconds()
