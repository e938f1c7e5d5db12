"""Sources that guess in Python, from the tokens on the host."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwspec.workers.messages import Admit
from hwspec.workers.step.drafts import Batch, Draft, DraftSource
from hwspec.workers.step.indices import spread
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Known:
    """One sequence to draft for."""

    admit: Admit
    tokens: np.ndarray  # the prompt and the output so far; it may be a view of the slots
    max_tokens: int  # of the draft; at least 1


class ListedSource(DraftSource):
    """Its drafts are lists. With slots on a device, asking it waits for the step before."""

    _seconds = 0.0

    @abstractmethod
    def guess(self, sequences: Sequence[Known], slots: Slots) -> list[list[int]]:
        """A draft for each sequence, empty for no guess."""

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        active = np.flatnonzero(batch.max_draft)
        if not len(active):
            return None
        lengths = slots.lengths.tolist()
        sequences = [
            Known(slots.admitted[slot], slots.tokens[slot, : lengths[slot]].cpu().numpy(), cap)
            for slot, cap in zip(batch.slot[active].tolist(), batch.max_draft[active].tolist(), strict=True)
        ]
        started = time.perf_counter()
        drafts = self.guess(sequences, slots)
        self._seconds += time.perf_counter() - started
        if not any(drafts):
            return None
        widths = np.zeros_like(batch.slot)
        return write_drafts(batch, slots, widths, dict(zip(active.tolist(), drafts, strict=True)))

    def take_proposer_seconds(self) -> tuple[float, ...]:
        seconds, self._seconds = self._seconds, 0.0
        return (seconds,)


def write_drafts(batch: Batch, slots: Slots, widths: np.ndarray, drafts: dict[int, list[int]]) -> Draft:
    """Put `drafts`, by batch row, after the known tokens. The other rows keep the `widths` tokens that stand there."""
    rows, sizes = np.array(list(drafts)), np.array([len(draft) for draft in drafts.values()])
    widths = widths.copy()
    widths[rows] = sizes
    owner, offset = spread(sizes)
    tokens = [token for draft in drafts.values() for token in draft]
    index = slots.upload(count=widths, slot=batch.slot[rows[owner]], offset=offset, token=tokens)
    slots.tokens[index.slot, slots.lengths[index.slot] + index.offset] = index.token
    return Draft(widths, index.count)
