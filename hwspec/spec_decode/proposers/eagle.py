"""Proposing with an EAGLE or EAGLE-3 head."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.spec_decode.acceptance import Acceptance
from hwspec.spec_decode.eagle_alignment import Alignment
from hwspec.spec_decode.proposers.draft_model import DraftModelProposer
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, Verified
from hwspec.workers.step.slots import Slots, spread


class EagleProposer(DraftModelProposer):
    """A draft model that pairs each token with the hidden state before it: the target's, or within a draft its own.

    The target's states are gone after a step, so the head follows at once. It writes the cache entries that the target
    has just kept, and holds on to each slot's last state, from which the next draft starts. For prompt 11 12 13:

        entry        0         1         2
        shifted      12, h0    13, h1    next token, h2
        unshifted    11, 0     12, h0    13, h1
    """

    def __init__(
        self, worker: ModelWorker, acceptance: Acceptance, topk: int, target: ModelWorker, alignment: Alignment
    ) -> None:
        super().__init__(worker, acceptance, topk)
        spec = alignment.spec
        self._target, self._shared_layers, self._shift = target, alignment.shared_layers, int(alignment.shifted)
        self._columns = slice(-spec.state_width, None)  # of what the target's `forward` returns
        self._takes_embeds = spec.hidden_size == target.spec.hidden_size and worker.capabilities.prompt_embeds
        self._last_states = torch.zeros(self._info.max_num_seqs, spec.state_width, device=target.state_device)

    def observe(self, batch: Batch, slots: Slots, verified: Verified) -> None:
        (slot_ids, first_rows) = slots.upload(batch.slot, verified.first_rows)
        kept = slots.computed[slot_ids] - verified.starts
        admitted = [slots.admitted[slot] for slot in batch.slot.tolist()]
        # Entries before these came with the blocks. The target computes the last of them again, only for its state.
        written = np.array([admit.num_draft_computed for admit in admitted])
        if self._shared_layers:
            prompt_lens = np.array([admit.num_prompt_tokens for admit in admitted])
            self._share(batch, slots, np.maximum(batch.starts, written), np.minimum(batch.max_context, prompt_lens))
            written = np.maximum(written, prompt_lens)
        skipped = np.maximum(written - batch.starts, 0)
        widths = ((kept.numpy() if slots.on_host else verified.most_kept) - skipped) * batch.head_follows
        if (widths > 0).any():
            self._write(batch, slots, verified, np.flatnonzero(widths > 0), skipped, widths)
        self._last_states[slot_ids] = self._states(verified, first_rows + kept - 1)
        slots.draft_computed[slot_ids] = slots.computed[slot_ids]

    def _write(
        self, batch: Batch, slots: Slots, verified: Verified, fed: np.ndarray, skipped: np.ndarray, widths: np.ndarray
    ) -> None:
        """Write `widths` entries of the batch rows `fed`, after their first `skipped`. Chunks and drafts are alike."""
        slot, skipped, widths = batch.slot[fed], skipped[fed], widths[fed]
        owner, offset = spread(widths)
        # Each entry's state, counted from its batch row's first. -1 is the state from before this step.
        source = skipped[owner] + offset + (self._shift - 1)
        indices, skips, entry_slots, sources, rows = slots.upload(
            fed, skipped, slot[owner], source, verified.first_rows[fed[owner]] + np.maximum(source, 0)
        )
        starts = batch.starts[fed] + skipped
        window = slots.window(slot, verified.starts[indices] + skips, widths, int((starts + widths).max()), self._shift)
        states = self._states(verified, rows)
        if not self._shift:
            states = torch.where(sources[:, None] < 0, self._last_states[entry_slots], states)
            states = states.masked_fill(window.positions[:, None] == 0, 0)
        if self._takes_embeds:
            window = slots.with_embeds(window, slot, starts + self._shift)
        self._forward(replace(window, states=states, kv_only=True), slots.sampler.vocab_size)

    def _share(self, batch: Batch, slots: Slots, starts: np.ndarray, stops: np.ndarray) -> None:
        """Take the target's blocks that hold these prompt positions. The head has no entry of its own in them yet."""
        first = starts // slots.block_size
        owner, offset = spread((-(-stops // slots.block_size) - first) * (starts < stops) * batch.head_follows)
        if len(owner):
            slot_ids, indices = slots.upload(batch.slot[owner], first[owner] + offset)
            self._worker.share_kv(self._target, self._shared_layers, slots.block_tables[slot_ids, indices])

    def _states(self, verified: Verified, rows: Tensor) -> Tensor:
        hidden = verified.hidden[:, self._columns]
        rows = rows if verified.order is None else verified.order[rows]
        return hidden[rows.to(hidden.device)].to(rows.device, torch.float32)

    def _catch_up(self, batch: Batch, slots: Slots) -> tuple[Tensor, np.ndarray]:
        """Only the last token is left to compute, with the state that it came from."""
        drafting = batch.max_draft > 0
        slot = batch.slot[drafting]
        (slot_ids,) = slots.upload(slot)
        starts, max_context = slots.computed[slot_ids] - self._shift, int(batch.max_context[drafting].max())
        window = slots.window(slot, starts, np.ones_like(slot), max_context, self._shift)
        hidden = self._forward(replace(window, states=self._last_states[slot_ids]), slots.sampler.vocab_size)
        return hidden, np.cumsum(drafting) - 1

    def _continue(self, window: Window, hidden: Tensor, parent_rows: Tensor) -> Window:
        return replace(window, states=hidden[parent_rows.to(hidden.device)].to(parent_rows.device), own_states=True)
