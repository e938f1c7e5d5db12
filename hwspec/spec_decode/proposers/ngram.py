"""Proposing what followed the same tokens earlier in the text."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hwspec.workers.step.drafts import Batch, Draft, DraftSource
from hwspec.workers.step.indices import Indices, spread
from hwspec.workers.step.slots import Slots

STRONG_MATCH = range(5, 9)  # after a shorter match, a draft model guesses better than the text does


@dataclass(frozen=True)
class _Shape:
    num_rows: int
    max_context: int


class NgramSource(DraftSource):
    """Finds the longest, then latest, earlier match of each sequence's end, and proposes what came after it."""

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        active = np.flatnonzero(batch.max_draft)
        if not len(active) or (slots.on_host and not self._may_match(batch.slot[active], slots)):
            return None
        widths = batch.max_draft[active]
        owner, offset = spread(widths)
        arrays = {"row": active, "slot": batch.slot[active], "width": widths, "owner": owner, "offset": offset}
        shape = _Shape(len(batch.slot), slots.context_bound(int(batch.max_context[active].max())))
        counts = slots.run(self._look_up, shape, arrays, {})
        return Draft(counts.numpy().copy() if slots.on_host else batch.max_draft, counts)

    def _may_match(self, active_slots: np.ndarray, slots: Slots) -> bool:
        """Most steps have no match, and on the host a search of bytes tells that far sooner than the section."""
        tokens, lengths = slots.tokens.numpy(), slots.lengths.numpy()
        texts = (tokens[slot, : lengths[slot]] for slot in active_slots.tolist())
        return any(text[-self._lengths[0] :].tobytes() in text[:-1].tobytes() for text in texts)

    def _look_up(self, slots: Slots, shape: _Shape, given: Indices) -> Tensor:
        """The section, which writes the drafts into the slots. Returns `Draft.counts`."""
        lengths = slots.lengths[given.slot]
        history = slots.tokens[given.slot, : shape.max_context]
        source, found = self._match(history, lengths)
        # A match near the end has few tokens after it. They are proposed over and over, since the text is looping.
        period = (lengths - source).clamp(min=1)
        proposed = history[given.owner, source[given.owner] + given.offset % period[given.owner]]
        slots.tokens[given.slot[given.owner], lengths[given.owner] + given.offset] = proposed
        return lengths.new_zeros(shape.num_rows).index_copy_(0, given.row, given.width * found)

    def _match(self, history: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[A] each: the position right after the best match, and whether there is one that is long enough."""
        width = history.shape[1]
        after = torch.arange(width, device=history.device)
        matching = after < lengths[:, None]
        matched = torch.zeros_like(history)
        for back in range(1, min(self._lengths[-1], width) + 1):
            wanted = history.gather(1, (lengths[:, None] - back).clamp(min=0))
            matching = matching & (after >= back) & (history.roll(back, dims=1) == wanted)
            matched += matching
        best = torch.where(matched > 0, matched * width + after, 0).amax(dim=1)
        return best % width, best // width >= self._lengths[0]
