"""Proposing with a smaller model."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwspec.ops.window import Window
from hwspec.sampling.sampler import Rows
from hwspec.spec_decode.acceptance import Acceptance
from hwspec.spec_decode.proposers.shapes import ChainBuilder, DraftBuilder, Level, TreeBuilder
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.indices import spread
from hwspec.workers.step.model import logits_at
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


@dataclass(frozen=True)
class DraftPass:
    """What one pass of the draft model returned."""

    hidden: Tensor  # [T, any width] device
    parent_rows: np.ndarray  # [B] host; for each batch row that goes on, where the next level's parents start in it


class DraftModelSource(DraftSource):
    """Decodes ahead with a draft model, under the target's block tables and sampling settings.

    A draft of depth d takes d passes. The first computes the known tokens that the draft model has not seen, and
    predicts level 0. Each later pass computes the level that was just chosen, and predicts the next.
    """

    _shift = 0  # how many cache entries before its own position a token stands

    def __init__(self, worker: ModelWorker, acceptance: Acceptance, topk: int, takes_embeds: bool = False) -> None:
        """With `takes_embeds` the draft reads a prompt's given rows, such as an image's, and otherwise their tokens."""
        self._worker, self._info, self._takes_embeds = worker, worker.describe(), takes_embeds
        self._acceptance, self._topk = acceptance, topk

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        if not (batch.num_draft_inputs | batch.max_draft).any():
            return None
        last_pass = self._first_pass(batch, slots)
        if not batch.max_draft.any():
            return None
        builder = self._builder(batch, slots)
        level = self._first_level(batch, slots, last_pass)
        builder.add(level)
        while len(active := builder.rows_reaching(level.index + 1)):
            last_pass, level = self._next_level(batch, slots, last_pass, level, active, builder.tree())
            builder.add(level)
        return builder.draft()

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        """Keep the KV of the accepted path, and forget the rest."""
        if target_pass.moves:
            self._worker.move_kv(*(rows.to(self._worker.state_device) for rows in target_pass.moves))
        torch.minimum(slots.draft_computed, slots.computed, out=slots.draft_computed)

    def _builder(self, batch: Batch, slots: Slots) -> DraftBuilder:
        if self._topk == 1:
            return ChainBuilder(batch, slots, self._worker.group, self._acceptance)
        return TreeBuilder(batch, slots, self._worker.group, self._topk)

    def _first_pass(self, batch: Batch, slots: Slots) -> DraftPass:
        """Catch up on known tokens: prompt chunks, text written while drafting was off, and the last step's output."""
        inputs = batch.num_draft_inputs  # upper bounds, since the driver does not know what is accepted in flight
        if slots.on_host or slots.after_free_source[batch.slot].any():  # Then the bound can exceed the whole text.
            inputs = np.minimum(inputs, (slots.lengths - slots.draft_computed).cpu().numpy()[batch.slot])
        fed = np.flatnonzero(inputs)
        index = slots.upload(slot=batch.slot[fed], width=inputs[fed])
        # A window that would pass the last known token starts earlier instead, and writes the same KV again.
        ends = torch.minimum(slots.draft_computed[index.slot] + index.width, slots.lengths[index.slot])
        slots.draft_computed[index.slot] = ends
        max_context = min(int(batch.max_context[fed].max()), self._info.max_model_len)
        window = slots.window(batch.slot[fed], ends - index.width, inputs[fed], max_context)
        # A device's starts are read only for a prompt's chunks: reading waits, and decoding feeds at most two tokens.
        if self._takes_embeds and (slots.on_host or inputs.max() > 2) and slots.has_embeds(batch.slot[fed]):
            window = slots.with_embeds(window, batch.slot[fed], (ends - index.width).cpu().numpy())
        return DraftPass(self._forward(window, slots), parent_rows=np.cumsum(inputs) - 1)

    def _first_level(self, batch: Batch, slots: Slots, first_pass: DraftPass) -> Level:
        active = np.flatnonzero(batch.max_draft)
        index = slots.upload(slot=batch.slot[active], hidden_row=first_pass.parent_rows[active])
        stages = slots.sampler.stages(batch.slot[active])
        rows = Rows(stages, int(batch.max_context[active].max()), index.slot, slots.lengths[index.slot])
        return Level(0, active, rows, self._scores(slots, first_pass.hidden, index.hidden_row, rows))

    def _next_level(
        self, batch: Batch, slots: Slots, last_pass: DraftPass, last: Level, active: np.ndarray, tree: Tree | None
    ) -> tuple[DraftPass, Level]:
        """Run the draft model on the nodes that were chosen for level `last`, in the batch rows `active`."""
        topk, level = self._topk, last.index + 1
        widths = np.full_like(active, topk)
        owner, sibling = spread(widths)
        index = slots.upload(
            slot=batch.slot[active],
            node_slot=batch.slot[active[owner]],
            node_row=active[owner],
            node=last.index * topk + sibling,
            hidden_row=np.arange(len(owner)),
            first_parent_row=last_pass.parent_rows[active[owner]],
        )
        lengths, node_lengths = slots.lengths[index.slot], slots.lengths[index.node_slot]
        max_context = int(batch.max_context[active].max()) + level * topk
        starts = lengths + (last.index * topk - self._shift)
        window = slots.window(batch.slot[active], starts, widths, max_context, self._shift)
        rows = Rows(last.rows.stages, max_context, index.node_slot, node_lengths + level)
        parent_rows = index.first_parent_row
        if tree:
            window = tree.apply_to(window, slots, active, widths * level)
            rows = replace(rows, branch=(node_lengths, tree.ancestors[index.node_row, index.node]))
            parent_rows = parent_rows + tree.parents[index.node_row, index.node] % topk

        hidden = self._forward(self._with_parents(window, last_pass.hidden, parent_rows), slots)
        slots.draft_computed[index.slot] = lengths + level
        next_parent_rows = np.zeros_like(batch.slot)
        next_parent_rows[active] = np.arange(len(active)) * topk
        scores = self._scores(slots, hidden, index.hidden_row, rows)
        return DraftPass(hidden, next_parent_rows), Level(level, active, rows, scores)

    def _with_parents(self, window: Window, hidden: Tensor, parent_rows: Tensor) -> Window:
        """For a model that reads the hidden state of each node's parent: those are `hidden[parent_rows]`."""
        return window

    def _forward(self, window: Window, slots: Slots) -> Tensor:
        if self._info.vocab_size < slots.sampler.vocab_size:  # The target may choose a token that the draft lacks.
            window = replace(window, token_ids=window.token_ids.clamp(max=self._info.vocab_size - 1))
        return torch.as_tensor(self._worker.forward(window.to(self._worker.state_device)))

    def _scores(self, slots: Slots, hidden: Tensor, hidden_rows: Tensor, rows: Rows) -> Tensor:
        """Processed logits over the target's vocabulary. Publishers pad `lm_head` to different sizes."""
        logits = logits_at(self._worker, hidden, hidden_rows)
        if missing := slots.sampler.vocab_size - logits.shape[1]:
            logits = functional.pad(logits, (0, missing), value=-torch.inf)
        return slots.sampler.scores(logits, rows)
