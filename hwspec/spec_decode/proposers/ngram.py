"""Proposing what followed the same tokens earlier in the text."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.workers.step.drafts import Batch, Draft, Proposer, Verified
from hwspec.workers.step.slots import Slots, spread

STRONG_MATCH = range(5, 9)  # after a shorter match, a draft model guesses better than the text does


class NgramProposer(Proposer):
    """Finds the longest, then latest, earlier match of each sequence's end, and proposes what came after it."""

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        active = np.flatnonzero(batch.max_draft)
        if not len(active):
            return None
        owner, offset = spread(batch.max_draft[active])
        indices, slot_ids, caps, owners, offsets = slots.upload(
            active, batch.slot[active], batch.max_draft[active], owner, offset
        )
        lengths = slots.lengths[slot_ids]
        history = slots.tokens[slot_ids, : int(batch.max_context[active].max())]
        if (match := self._match(history, lengths)) is None:
            return None
        source, found = match
        # A match near the end has little after it, so its continuation repeats, as the text has been doing.
        period = (lengths - source).clamp(min=1)
        proposed = history[owners, source[owners] + offsets % period[owners]]
        slots.tokens[slot_ids[owners], lengths[owners] + offsets] = proposed
        counts = lengths.new_zeros(len(batch.slot)).index_copy_(0, indices, caps * found)
        return Draft(counts.numpy().copy() if slots.on_host else batch.max_draft, counts)

    def _match(self, history: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor] | None:
        """[A] each: the position right after the best match, and whether there is one that is long enough.

        On the host, where looking is free, it is None as soon as no sequence can have one.
        """
        width = history.shape[1]
        after = torch.arange(width, device=history.device)
        matching = after < lengths[:, None]
        matched = torch.zeros_like(history)
        for back in range(1, min(self._lengths[-1], width) + 1):
            wanted = history.gather(1, (lengths[:, None] - back).clamp(min=0))
            matching = matching & (after >= back) & (history.roll(back, dims=1) == wanted)
            if history.is_cpu and back <= self._lengths[0] and not matching.any():
                return None
            matched += matching
        best = torch.where(matched > 0, matched * width + after, 0).amax(dim=1)
        return best % width, best // width >= self._lengths[0]


class LookupFirstProposer(Proposer):
    """Lets a strong n-gram match take a draft model's place, for free. It reads the match, so slots are on the host."""

    def __init__(self, model: Proposer) -> None:
        self._lookup, self._model = NgramProposer(STRONG_MATCH), model

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        found = self._lookup.propose(replace(batch, max_draft=batch.max_lookup), slots)
        if found is None or not found.widths.any():
            return self._model.propose(batch, slots)
        missed = found.widths == 0
        rest = replace(batch, max_draft=batch.max_draft * missed, num_draft_inputs=batch.num_draft_inputs * missed)
        if drafted := self._model.propose(rest, slots):
            found = Draft(found.widths + drafted.widths, found.counts + drafted.counts)
        return replace(found, looked_up=~missed)

    def observe(self, batch: Batch, slots: Slots, verified: Verified) -> None:
        self._model.observe(batch, slots, verified)
