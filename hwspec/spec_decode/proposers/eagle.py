"""Proposing with an EAGLE or EAGLE-3 head."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.spec_decode.acceptance import Acceptance
from hwspec.spec_decode.eagle_alignment import Alignment
from hwspec.spec_decode.proposers.draft_model import DraftModelSource, DraftPass
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, TargetPass
from hwspec.workers.step.indices import spread
from hwspec.workers.step.slots import Slots


class EagleSource(DraftModelSource):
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

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        index = slots.upload(slot=batch.slot, first_row=target_pass.first_rows)
        kept = slots.computed[index.slot] - target_pass.starts
        admitted = [slots.admitted[slot] for slot in batch.slot.tolist()]
        # Entries before these came with the blocks. The target computes the last of them again, only for its state.
        written = np.array([admit.num_draft_computed for admit in admitted])
        if self._shared_layers:
            prompt_lens = np.array([admit.num_prompt_tokens for admit in admitted])
            self._share(batch, slots, np.maximum(batch.starts, written), np.minimum(batch.max_context, prompt_lens))
            written = np.maximum(written, prompt_lens)
        skipped = np.maximum(written - batch.starts, 0)
        widths = ((kept.numpy() if slots.on_host else target_pass.most_kept) - skipped) * batch.draft_follows
        if (widths > 0).any():
            self._write(batch, slots, target_pass, skipped, widths)
        self._last_states[index.slot] = self._states(target_pass, index.first_row + kept - 1)
        slots.draft_computed[index.slot] = slots.computed[index.slot]

    def _write(
        self, batch: Batch, slots: Slots, target_pass: TargetPass, skipped: np.ndarray, widths: np.ndarray
    ) -> None:
        """Write `widths` entries of each batch row, after its first `skipped`. Prompt chunks and drafts are alike."""
        fed = np.flatnonzero(widths > 0)
        slot, skipped, widths = batch.slot[fed], skipped[fed], widths[fed]
        owner, offset = spread(widths)
        # Each entry's state, counted from its batch row's first. -1 is the state from before this step.
        state = skipped[owner] + offset + (self._shift - 1)
        index = slots.upload(
            row=fed,
            skipped=skipped,
            entry_slot=slot[owner],
            state=state,
            state_row=target_pass.first_rows[fed[owner]] + np.maximum(state, 0),
        )
        starts = batch.starts[fed] + skipped
        max_context = int((starts + widths).max())
        window = slots.window(slot, target_pass.starts[index.row] + index.skipped, widths, max_context, self._shift)
        states = self._states(target_pass, index.state_row)
        if not self._shift:
            states = torch.where(index.state[:, None] < 0, self._last_states[index.entry_slot], states)
            states = states.masked_fill(window.positions[:, None] == 0, 0)
        if self._takes_embeds:
            window = slots.with_embeds(window, slot, starts + self._shift)
        self._forward(replace(window, states=states, kv_only=True), slots)

    def _share(self, batch: Batch, slots: Slots, starts: np.ndarray, stops: np.ndarray) -> None:
        """Take the target's blocks that hold these prompt positions. The head has no entry of its own in them yet."""
        first = starts // slots.block_size
        owner, offset = spread((-(-stops // slots.block_size) - first) * (starts < stops) * batch.draft_follows)
        if len(owner):
            index = slots.upload(slot=batch.slot[owner], column=first[owner] + offset)
            self._worker.share_kv(self._target, self._shared_layers, slots.block_tables[index.slot, index.column])

    def _states(self, target_pass: TargetPass, rows: Tensor) -> Tensor:
        hidden = target_pass.hidden[:, self._columns]
        rows = rows if target_pass.order is None else target_pass.order[rows]
        return hidden[rows.to(hidden.device)].to(rows.device, torch.float32)

    def _first_pass(self, batch: Batch, slots: Slots) -> DraftPass:
        """Only the last token is left to compute, with the state that it came from."""
        drafting = batch.max_draft > 0
        slot = batch.slot[drafting]
        slot_ids = slots.upload(slot=slot).slot
        starts, max_context = slots.computed[slot_ids] - self._shift, int(batch.max_context[drafting].max())
        window = slots.window(slot, starts, np.ones_like(slot), max_context, self._shift)
        hidden = self._forward(replace(window, states=self._last_states[slot_ids]), slots)
        return DraftPass(hidden, parent_rows=np.cumsum(drafting) - 1)

    def _with_parents(self, window: Window, hidden: Tensor, parent_rows: Tensor) -> Window:
        return replace(window, states=hidden[parent_rows.to(hidden.device)].to(parent_rows.device), own_states=True)
