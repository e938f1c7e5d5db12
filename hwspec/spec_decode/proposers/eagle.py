"""Proposing with an EAGLE, EAGLE-3 or MTP head."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.window import Window
from hwspec.sampling.sampler import Rows
from hwspec.spec_decode.alignment import Alignment
from hwspec.spec_decode.proposers.draft_model import DraftModelSource, FirstPass
from hwspec.spec_decode.proposers.following import (
    NewEntries,
    came_with_blocks,
    new_entries,
    pass_tensors,
    target_states,
)
from hwspec.spec_decode.proposers.shapes import DraftBuilder, LevelShape
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, TargetPass
from hwspec.workers.step.indices import Arrays, Indices, spread
from hwspec.workers.step.slots import Slots, WindowShape, as_tensor, window_arrays


class EagleSource(DraftModelSource):
    """A draft model that pairs each token with the hidden state before it: the target's, or within a draft its own.

    EAGLE and MTP heads both draft so. They differ only inside the worker's `forward`.

    The target's states are gone after a step, so the head follows at once. It writes the cache entries that the target
    has just kept, and holds on to each slot's last state, from which the next draft starts. For prompt 11 12 13:

        entry        0         1         2
        shifted      12, h0    13, h1    next token, h2
        unshifted    11, 0     12, h0    13, h1
    """

    def __init__(self, worker: ModelWorker, builder: DraftBuilder, target: ModelWorker, alignment: Alignment) -> None:
        super().__init__(worker, builder)
        spec = alignment.spec
        self._target, self._shared_layers, self._shift = target, alignment.shared_layers, int(alignment.shifted)
        self._state_width = spec.state_width
        self._takes_embeds = spec.hidden_size == target.spec.hidden_size and worker.capabilities.prompt_embeds
        rows, device = self._info.max_num_seqs, target.state_device
        self._last_states = torch.zeros(rows, spec.state_width, device=device)
        self._own_states = torch.zeros(rows * builder.topk, spec.hidden_size, device=device)  # of a draft's last pass

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        written = came_with_blocks(batch, slots)
        if self._shared_layers:
            prompt_lens = np.array([slots.admitted[slot].num_prompt_tokens for slot in batch.slot.tolist()])
            self._share(batch, slots, np.maximum(batch.starts, written), np.minimum(batch.max_context, prompt_lens))
            written = np.maximum(written, prompt_lens)
        self._follow(batch, slots, target_pass, new_entries(batch, slots, target_pass, written))

    # Planning, on the host

    def _follow(self, batch: Batch, slots: Slots, target_pass: TargetPass, new: NewEntries) -> None:
        window, arrays = None, {"batch_slot": batch.slot, "first_row": target_pass.first_rows}
        tensors = pass_tensors(target_pass, self._state_width)
        entries: Arrays = {}
        if len(new.rows):
            slot = batch.slot[new.rows]
            window = self._window_shape(slots, new.widths, new.max_context)
            entries = {**window_arrays(slot, new.widths), **self._state_arrays(target_pass, new)}
            if self._takes_embeds:
                tensors |= slots.embeds(slot, new.starts + self._shift, new.widths)
        slots.run(self._keep_up, window, {**arrays, **entries}, tensors, model=self._worker)

    def _state_arrays(self, target_pass: TargetPass, new: NewEntries) -> Arrays:
        owner, offset = spread(new.widths)
        # Each entry's state, counted from its batch row's first. -1 is the state from before this step.
        state = new.skipped[owner] + offset + (self._shift - 1)
        state_row = target_pass.first_rows[new.rows[owner]] + np.maximum(state, 0)
        return {"row": new.rows, "skipped": new.skipped, "state": state, "state_row": state_row}

    def _share(self, batch: Batch, slots: Slots, starts: np.ndarray, stops: np.ndarray) -> None:
        """Take the target's blocks that hold these prompt positions. The head has no entry of its own in them yet."""
        first = starts // slots.block_size
        owner, offset = spread((-(-stops // slots.block_size) - first) * (starts < stops) * batch.draft_follows)
        if len(owner):
            index = slots.upload(slot=batch.slot[owner], column=first[owner] + offset)
            self._worker.share_kv(self._target, self._shared_layers, slots.block_tables[index.slot, index.column])

    def _plan_first_pass(self, batch: Batch, slots: Slots) -> FirstPass:
        """Only the last token is left to compute, with the state that it came from."""
        drafting = batch.max_draft > 0
        return FirstPass(drafting.astype(np.int64), int(batch.max_context[drafting].max()), {})

    # The sections

    def _keep_up(self, slots: Slots, shape: WindowShape | None, given: Indices) -> None:
        if shape:
            self._write(slots, shape, given)
        computed, draft_computed, last_states = slots.for_indexing(
            slots.computed, slots.draft_computed, self._last_states
        )
        slot, first_row, starts = slots.for_indexing(given.batch_slot, given.first_row, given.starts)
        draft_computed[slot] = ends = computed[slot]
        (last_states[slot],) = slots.for_indexing(target_states(given, as_tensor(first_row + (ends - starts) - 1)))

    def _write(self, slots: Slots, shape: WindowShape, given: Indices) -> None:
        window = slots.window_from(slots.take(given.starts, given.row) + given.skipped, shape, given)
        states = target_states(given, given.state_row)
        if not self._shift:
            states = torch.where(given.state[:, None] < 0, self._last_states[given.token_slot], states)
            states = states.masked_fill(window.positions[:, None] == 0, 0)
        self._forward(replace(window, states=states, kv_only=True), slots)

    def _first_window(self, slots: Slots, shape: WindowShape, given: Indices) -> Window:
        window = slots.window_from(slots.take(slots.computed, given.slot) - self._shift, shape, given)
        return replace(window, states=slots.take(self._last_states, given.slot))

    def _with_parents(self, window: Window, parent_rows: Tensor) -> Window:
        return replace(window, states=self._own_states.index_select(0, parent_rows), own_states=True)

    def _choose(self, slots: Slots, shape: LevelShape, given: Indices, hidden: Tensor, rows: Rows) -> Tensor | None:
        self._own_states[: len(hidden)].copy_(hidden)
        return super()._choose(slots, shape, given, hidden, rows)
