"""Proposing with a smaller model."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwspec.ops.window import Window
from hwspec.sampling.sampler import NEEDS_HOST, Rows, Stage
from hwspec.spec_decode.proposers.shapes import DraftBuilder, Level, LevelShape
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.indices import Arrays, Indices
from hwspec.workers.step.model import logits_at
from hwspec.workers.step.slots import Slots, WindowShape, as_tensor, window_arrays, with_recurrent_rows
from hwspec.workers.step.tree import node_arrays


@dataclass(frozen=True)
class FirstPass:
    """The host's plan for the window of known tokens."""

    widths: np.ndarray  # [B] its tokens of each batch row
    max_context: int
    embeds: dict[str, Tensor]  # see `Slots.embeds`


@dataclass(frozen=True)
class _Shape:
    """Of the section that runs one pass of the draft model, and chooses one level."""

    window: WindowShape
    level: LevelShape
    stages: Stage
    max_position: int


class DraftModelSource(DraftSource):
    """Decodes ahead with a draft model, under the target's block tables and sampling settings.

    A draft of depth d takes d passes. The first computes the known tokens that the draft model has not seen, and
    predicts level 0. Each later pass computes the level that was just chosen, and predicts the next. Each pass is a
    section, whose shape leaves out the other levels, so that drafts of any depth can replay the same few.
    """

    _shift = 0  # how many cache entries before its own position a token stands

    def __init__(self, worker: ModelWorker, builder: DraftBuilder, takes_embeds: bool = False) -> None:
        """With `takes_embeds` the draft reads a prompt's given rows, such as an image's, and otherwise their tokens."""
        self._worker, self._info, self._takes_embeds = worker, worker.describe(), takes_embeds
        self._builder = builder

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        if not (batch.num_draft_inputs | batch.max_draft).any():
            return None
        builder, level = self._builder, 1
        builder.start(batch, slots)
        above = builder.rows_reaching(0)
        stages = slots.sampler.stages(batch.slot[above])
        self._draft_first_level(batch, slots, stages, above)
        while len(active := builder.rows_reaching(level)):
            self._draft_level(batch, slots, stages, level, active, above)
            above, level = active, level + 1
        return builder.draft(slots) if len(above) else None

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        """Keep the KV of the accepted path, and forget the rest."""
        if target_pass.moves:
            sources, destinations = target_pass.moves
            slots.run(self._move_kv, None, {}, {"sources": sources, "destinations": destinations}, model=self._worker)
        torch.minimum(slots.draft_computed, slots.computed, out=slots.draft_computed)

    # Planning, on the host

    def _plan_first_pass(self, batch: Batch, slots: Slots) -> FirstPass:
        """Catch up on known tokens: prompt chunks, text written while drafting was off, and the last step's output."""
        inputs = batch.num_draft_inputs  # upper bounds, since the driver does not know what is accepted in flight
        if slots.on_host or slots.after_free_source[batch.slot].any():  # Then the bound can exceed the whole text.
            inputs = np.minimum(inputs, (slots.lengths - slots.draft_computed).cpu().numpy()[batch.slot])
        fed, embeds = np.flatnonzero(inputs), {}
        # A device's starts are read only for a prompt's chunks: reading waits, and decoding feeds at most two tokens.
        if self._takes_embeds and (slots.on_host or inputs.max() > 2) and slots.has_embeds(batch.slot[fed]):
            index = slots.upload(slot=batch.slot[fed], width=inputs[fed])
            starts = _caught_up_to(slots, index) - index.width
            embeds = slots.embeds(batch.slot[fed], starts.cpu().numpy(), inputs[fed])
        return FirstPass(inputs, min(int(batch.max_context[fed].max()), self._info.max_model_len), embeds)

    def _draft_first_level(self, batch: Batch, slots: Slots, stages: Stage, active: np.ndarray) -> None:
        plan = self._plan_first_pass(batch, slots)
        fed = np.flatnonzero(plan.widths)
        window = self._window_shape(slots, plan.widths[fed], plan.max_context)
        max_position = slots.context_bound(int(batch.max_context[active].max(initial=0)), self._worker)
        arrays = {
            **window_arrays(batch.slot[fed], plan.widths[fed]),
            **_level_arrays(batch, 0, active),
            "hidden_row": np.cumsum(plan.widths)[active] - 1,
        }
        shape, needs_host = _Shape(window, self._builder.shape(0), stages, max_position), bool(stages & NEEDS_HOST)
        probs = slots.run(self._first_level, shape, arrays, plan.embeds, model=self._worker, needs_host=needs_host)
        if probs is not None:
            self._builder.keep_probs(slots, 0, active, probs)

    def _draft_level(
        self, batch: Batch, slots: Slots, stages: Stage, level: int, active: np.ndarray, above: np.ndarray
    ) -> None:
        """In the batch rows `active`, which are among those that drafted the level `above`."""
        topk = self._builder.topk
        widths = np.full_like(active, topk)
        window = self._window_shape(slots, widths, int(batch.max_context[active].max()) + level * topk)
        arrays = {
            **window_arrays(batch.slot[active], widths),
            **_level_arrays(batch, level, active),
            **(node_arrays(widths, widths * level, widths) if topk > 1 else {}),
            "start_offset": [(level - 1) * topk - self._shift] * len(active),
            "hidden_row": np.arange(len(active) * topk),
            # The first pass of an EAGLE head has one token for each batch row, and the later ones have `topk`.
            "first_parent_row": (above.searchsorted(active) * (1 if level == 1 else topk)).repeat(topk),
        }
        shape = _Shape(window, self._builder.shape(level), stages, window.max_context_len)
        probs = slots.run(
            self._later_level, shape, arrays, {}, model=self._worker, needs_host=bool(stages & NEEDS_HOST)
        )
        if probs is not None:
            self._builder.keep_probs(slots, level, active, probs)

    def _window_shape(self, slots: Slots, widths: np.ndarray, max_context: int) -> WindowShape:
        bound = slots.context_bound(max_context, self._worker, self._info.max_model_len)
        return WindowShape.of(widths, bound, self._shift)

    # The sections

    def _first_level(self, slots: Slots, shape: _Shape, given: Indices) -> Tensor | None:
        hidden = self._forward(self._first_window(slots, shape.window, given), slots)
        if not len(given.level_row):
            return None
        rows = Rows(shape.stages, shape.max_position, given.level_slot, slots.take(slots.lengths, given.level_slot))
        return self._choose(slots, shape.level, given, hidden, rows)

    def _later_level(self, slots: Slots, shape: _Shape, given: Indices) -> Tensor | None:
        """Run the draft model on the nodes of the level above."""
        lengths = slots.take(slots.lengths, given.slot)
        window, ends = slots.window_from(lengths + given.start_offset, shape.window, given), lengths + given.level
        if self._worker.spec.recurrence:
            window = with_recurrent_rows(window, given.slot, lengths)
        rows = Rows(shape.stages, shape.max_position, given.token_slot, slots.take(ends, given.token_owner))
        parent_rows = given.first_parent_row
        if tree := self._builder.tree(shape.level, given.level_row):
            window = tree.apply_to(window, shape.level.first_node, given)
            rows = replace(rows, branch=(lengths[given.token_owner], tree.ancestors[given.token_owner, given.node]))
            parent_rows = parent_rows + tree.parents[given.token_owner, given.node] % tree.topk
        hidden = self._forward(self._with_parents(window, parent_rows), slots)
        _note_computed(slots, given, ends)
        return self._choose(slots, shape.level, given, hidden, rows)

    def _move_kv(self, slots: Slots, shape: None, given: Indices) -> None:
        device = self._worker.state_device
        self._worker.move_kv(given.sources.to(device), given.destinations.to(device))

    def _first_window(self, slots: Slots, shape: WindowShape, given: Indices) -> Window:
        ends = _caught_up_to(slots, given)
        _note_computed(slots, given, ends)
        window = slots.window_from(ends - given.width, shape, given)
        return with_recurrent_rows(window, given.slot, ends) if self._worker.spec.recurrence else window

    def _with_parents(self, window: Window, parent_rows: Tensor) -> Window:
        """For a model that reads the hidden state of each node's parent: these are its rows in the last pass."""
        return window

    def _choose(self, slots: Slots, shape: LevelShape, given: Indices, hidden: Tensor, rows: Rows) -> Tensor | None:
        scores = self._scores(slots, hidden, given.hidden_row, rows)
        return self._builder.add(slots, Level(shape, given.level_row, given.level_slot, given.level, rows, scores))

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


def _level_arrays(batch: Batch, level: int, active: np.ndarray) -> Arrays:
    return {"level_row": active, "level_slot": batch.slot[active], "level": np.full_like(active, level)}


def _caught_up_to(slots: Slots, given: Indices) -> Tensor:
    """A window that would pass the last known token starts earlier instead, and writes the same KV again."""
    computed, lengths, slot, width = slots.for_indexing(slots.draft_computed, slots.lengths, given.slot, given.width)
    return as_tensor((computed[slot] + width).clip(max=lengths[slot]))


def _note_computed(slots: Slots, given: Indices, ends: Tensor) -> None:
    computed, slot, new = slots.for_indexing(slots.draft_computed, given.slot, ends)
    computed[slot] = new
