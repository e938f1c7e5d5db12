"""Proposing with a block drafter: DFlash or DSpark."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hwspec.models.drafters.block.network import BlockDrafter
from hwspec.models.drafters.block.spec import BlockSpec
from hwspec.ops.window import Window
from hwspec.sampling.sampler import NEEDS_HOST, Rows, Stage
from hwspec.spec_decode.proposers.following import came_with_blocks, new_entries, pass_tensors, target_states
from hwspec.spec_decode.proposers.shapes import DraftBuilder, Level, LevelShape
from hwspec.workers.info import logit_rows
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.indices import Indices, spread
from hwspec.workers.step.model import logits_at
from hwspec.workers.step.slots import Slots, WindowShape, window_arrays


@dataclass(frozen=True)
class _Blocks:
    """A step's block pass."""

    batch_rows: np.ndarray  # [A] host, ascending; those that draft
    hidden: Tensor  # [A * block_rows, hidden_size] on the drafter's device


@dataclass(frozen=True)
class _Prediction:
    """The drafter's logits for one level, before the Markov head's bias."""

    level: int
    batch_rows: np.ndarray  # [N] host, ascending
    logits: Tensor  # [N, V] device


@dataclass(frozen=True)
class _Shape:
    """Of the section that chooses one level."""

    previous: WindowShape  # of the token before each one to choose
    level: LevelShape
    stages: Stage


class BlockSource(DraftSource):
    """Drafts every level from one pass over a block: the last known token, called the anchor, and masks after it.

    The cache holds the target's hidden state of each position before the anchor. For the text 11 12 13, of which the
    target has computed two tokens, a block of four rows gives:

        entry                       0     1     2     3       4       5
        holds                       h0    h1    13    mask    mask    mask
        predicts position                       -     3       4       5
        with `sample_from_anchor`               3     4       5       6

    The block is always whole, since its rows see each other, and its entries are replaced as the target moves on.
    Tokens are still chosen level by level: penalties, a grammar and the Markov head depend on the tokens before.
    """

    def __init__(self, worker: ModelWorker, builder: DraftBuilder, spec: BlockSpec) -> None:
        self._worker, self._builder, self._spec = worker, builder, spec
        self._max_model_len, self._max_logit_rows = worker.max_model_len, logit_rows(worker.max_num_seqs)

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        if not len(drafting := np.flatnonzero(batch.max_draft)):
            return None
        self._builder.start(batch, slots)
        blocks, stages = self._run_blocks(batch, slots, drafting), slots.sampler.stages(batch.slot[drafting])
        # A small batch reads `lm_head` once for all levels. A large one has no memory for all of their logits.
        depth, at_once = int(batch.max_draft.max()), self._max_logit_rows // len(drafting)
        for first in range(0, depth, at_once):
            for prediction in self._predict(slots, blocks, range(first, min(first + at_once, depth))):
                self._draft_level(batch, slots, stages, blocks, prediction)
        return self._builder.draft(slots)

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:
        """Cache the states of the tokens that the target has kept."""
        new = new_entries(batch, slots, target_pass, came_with_blocks(batch, slots))
        if not len(new.rows):
            return
        owner, offset = spread(new.widths)
        arrays = {
            **window_arrays(batch.slot[new.rows], new.widths),
            "row": new.rows,
            "skipped": new.skipped,
            "state_row": (target_pass.first_rows[new.rows] + new.skipped)[owner] + offset,
        }
        shape = self._window_shape(slots, new.widths, new.max_context)
        tensors = pass_tensors(target_pass, self._spec.state_width)
        slots.run(self._context_pass, shape, arrays, tensors, model=self._worker)

    # Planning, on the host

    def _run_blocks(self, batch: Batch, slots: Slots, drafting: np.ndarray) -> _Blocks:
        widths = np.full_like(drafting, self._spec.block_rows)
        shape = self._window_shape(slots, widths, int(batch.max_context[drafting].max()) + self._spec.block_rows - 1)
        arrays = window_arrays(batch.slot[drafting], widths)
        return _Blocks(drafting, slots.run(self._block_pass, shape, arrays, {}, model=self._worker))

    def _predict(self, slots: Slots, blocks: _Blocks, levels: range) -> list[_Prediction]:
        """For those of `levels` that any chain still reaches."""
        reaching = {level: rows for level in levels if len(rows := self._builder.rows_reaching(level))}
        if not reaching:
            return []
        hidden_rows = np.concatenate([self._hidden_rows(blocks, level, rows) for level, rows in reaching.items()])
        logits = slots.run(
            self._logits, None, {"hidden_row": hidden_rows}, {"hidden": blocks.hidden}, model=self._worker
        )
        parts = logits.split([len(rows) for rows in reaching.values()])
        return [_Prediction(level, rows, part) for (level, rows), part in zip(reaching.items(), parts, strict=True)]

    def _draft_level(self, batch: Batch, slots: Slots, stages: Stage, blocks: _Blocks, prediction: _Prediction) -> None:
        level = prediction.level
        if not len(active := self._builder.rows_reaching(level)):  # Chains may have ended since the prediction.
            return
        ones = np.ones_like(active)
        arrays = {
            **window_arrays(batch.slot[active], ones),
            "level_row": active,
            "level": ones * level,
            "logit_row": prediction.batch_rows.searchsorted(active),
            "hidden_row": self._hidden_rows(blocks, level, active),
        }
        tensors = {"logits": prediction.logits}
        if self._spec.confidence_width and self._builder.stops_early:
            tensors["hidden"] = blocks.hidden
        previous = self._window_shape(slots, ones, int(batch.max_context[active].max()) + level)
        shape, needs_host = _Shape(previous, self._builder.shape(level), stages), bool(stages & NEEDS_HOST)
        probs = slots.run(self._level, shape, arrays, tensors, model=self._worker, needs_host=needs_host)
        if probs is not None:
            self._builder.keep_probs(slots, level, active, probs)

    def _hidden_rows(self, blocks: _Blocks, level: int, batch_rows: np.ndarray) -> np.ndarray:
        """The row of `blocks.hidden` that predicts this level, for each of `batch_rows`."""
        return blocks.batch_rows.searchsorted(batch_rows) * self._spec.block_rows + self._spec.first_draft_row + level

    def _window_shape(self, slots: Slots, widths: np.ndarray, max_context: int) -> WindowShape:
        return WindowShape.of(widths, slots.context_bound(max_context, self._worker, self._max_model_len))

    # The sections

    def _context_pass(self, slots: Slots, shape: WindowShape, given: Indices) -> None:
        window = slots.window_from(given.starts[given.row] + given.skipped, shape, given)
        self._forward(replace(window, states=target_states(given, given.state_row), kv_only=True))
        slots.draft_computed[given.slot] = slots.computed[given.slot]

    def _block_pass(self, slots: Slots, shape: WindowShape, given: Indices) -> Tensor:
        window = slots.window_from(slots.lengths[given.slot] - 1, shape, given)
        token_ids = window.token_ids.masked_fill(given.token_offset > 0, self._spec.mask_token_id)
        return self._forward(replace(window, token_ids=token_ids))

    def _logits(self, slots: Slots, shape: None, given: Indices) -> Tensor:
        return logits_at(self._worker, given.hidden, given.hidden_row)

    def _level(self, slots: Slots, shape: _Shape, given: Indices) -> Tensor | None:
        positions = slots.lengths[given.slot] + given.level
        logits, confidence = given.logits[given.logit_row], None
        if self._spec.method == "dspark":
            previous = slots.window_from(positions - 1, shape.previous, given)
            logits, confidence = self._with_heads(logits, previous, given)
        rows = Rows(shape.stages, shape.previous.max_context_len, given.slot, positions)
        scores = slots.sampler.scores(logits, rows)
        level = Level(shape.level, given.level_row, given.slot, given.level, rows, scores, confidence)
        return self._builder.add(slots, level)

    def _with_heads(self, logits: Tensor, previous: Window, given: Indices) -> tuple[Tensor, Tensor | None]:
        """The logits with the Markov head's bias, and the confidence if the section was given `hidden` for it."""
        drafter = cast(BlockDrafter, self._worker.decoder)
        previous = previous.to(drafter.ops.device)
        if self._spec.markov:
            logits = logits + drafter.markov_bias(previous).to(logits.device)
        if (hidden := given.get("hidden")) is None:
            return logits, None
        return logits, drafter.confidence(hidden[given.hidden_row.to(hidden.device)], previous).to(logits.device)

    def _forward(self, window: Window) -> Tensor:
        return torch.as_tensor(self._worker.forward(window.to(self._worker.state_device)))
