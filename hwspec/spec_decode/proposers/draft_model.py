"""Proposing with a smaller model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwspec.ops.window import Window
from hwspec.sampling.sampler import Rows, Stage
from hwspec.spec_decode.acceptance import Acceptance
from hwspec.spec_decode.proposers.chances import confidence, likely_children
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import Batch, Draft, Proposer, Verified
from hwspec.workers.step.runner import logits_at
from hwspec.workers.step.slots import Slots, spread
from hwspec.workers.step.tree import Tree


class DraftModelProposer(Proposer):
    """Decodes ahead with a draft model, under the target's block tables and sampling settings.

    With `topk` above 1 it keeps the `topk` likeliest paths on each level. They share a parent where the draft is
    unsure between tokens, and run side by side where it is sure of each continuation.
    """

    _shift = 0  # how many cache entries before its own position a token stands

    def __init__(self, worker: ModelWorker, acceptance: Acceptance, topk: int) -> None:
        self._worker = worker
        self._info = worker.describe()
        self._acceptance = acceptance
        self._topk = topk

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        if not (batch.num_draft_inputs | batch.max_draft).any():
            return None
        hidden, last_rows = self._catch_up(batch, slots)
        if not batch.max_draft.any():
            return None
        grow = self._chain if self._topk == 1 else self._tree
        return grow(batch, slots, hidden, last_rows)

    def observe(self, batch: Batch, slots: Slots, verified: Verified) -> None:
        """Keep the KV of the accepted path, and forget the rest."""
        if verified.moves:
            self._worker.move_kv(*(rows.to(self._worker.state_device) for rows in verified.moves))
        torch.minimum(slots.draft_computed, slots.computed, out=slots.draft_computed)

    def _chain(self, batch: Batch, slots: Slots, hidden: Tensor, last_rows: np.ndarray) -> Draft:
        widths, sampler, group = batch.max_draft.copy(), slots.sampler, self._worker.group
        sureness = np.ones(len(widths)) if slots.on_host and batch.stop_below.any() else None
        first_prob = np.cumsum(widths) - widths
        counts = slots.lengths.new_zeros(len(widths))
        probs = None
        if self._acceptance.needs_probs and Stage.NOISE in sampler.stages(batch.slot[widths > 0]):
            probs = torch.empty(int(widths.sum()), sampler.vocab_size, device=counts.device)
        for level, active, rows, scores in self._levels(
            replace(batch, max_draft=widths), slots, hidden, last_rows, None
        ):
            indices, prob_rows = slots.upload(active, first_prob[active] + level)
            tokens = sampler.sample(scores, rows, self._acceptance.draft_stream)
            if sureness is None:
                tokens = group.broadcast(tokens)
            else:
                sureness[active] *= confidence(sampler, scores, rows, tokens).numpy()
                unsure = torch.from_numpy(sureness[active] < batch.stop_below[active])
                tokens, unsure = group.broadcast(torch.stack((tokens, unsure)))
                widths[active[unsure.numpy() > 0]] = level + 1
            slots.tokens[rows.slots, rows.positions] = tokens.clamp(min=0)
            counts[indices] += (tokens >= 0) & (counts[indices] == level)  # logits that are not numbers end a chain
            if probs is not None:
                probs[prob_rows] = scores.softmax(dim=-1)
        return Draft(widths, counts, probs)

    def _tree(self, batch: Batch, slots: Slots, hidden: Tensor, last_rows: np.ndarray) -> Draft:
        topk = self._topk
        parents = slots.lengths.new_zeros(len(batch.slot), batch.max_draft.max())
        tree = Tree(topk, parents, parents.bool())
        path_chances = torch.zeros(len(batch.slot), topk, device=parents.device)  # logs, for the latest level
        siblings = torch.arange(topk, device=parents.device)
        for level, active, rows, scores in self._levels(batch, slots, hidden, last_rows, tree):
            indices, slot_ids = slots.upload(active, batch.slot[active])
            tokens, chances = likely_children(slots.sampler, scores, rows, topk)
            chances = chances.view(len(active), -1, topk)
            chances = chances + path_chances[indices, : chances.shape[1], None]
            path_chances[indices], best = chances.flatten(1).topk(topk, dim=1)
            tokens = tokens.view(len(active), -1).gather(1, best).masked_fill(path_chances[indices].isinf(), -1)
            tokens, best = self._worker.group.broadcast(torch.stack((tokens, best)))
            nodes = slice(level * topk, (level + 1) * topk)
            parents[indices, nodes] = best // topk + max(level - 1, 0) * topk
            tree.valid[indices, nodes] = tokens >= 0
            slots.tokens[slot_ids[:, None], slots.lengths[slot_ids, None] + nodes.start + siblings] = tokens.clamp(
                min=0
            )
        return Draft(batch.max_draft, tree.valid.sum(dim=1), tree=tree)

    def _levels(
        self, batch: Batch, slots: Slots, hidden: Tensor, last_rows: np.ndarray, tree: Tree | None
    ) -> Iterator[tuple[int, np.ndarray, Rows, Tensor]]:
        """For each level: the batch rows that reach it, and the scores after each node of the level above.

        The caller writes the level's tokens into `slots`, and its shape into `tree`, before asking for the next. It
        may also lower `batch.max_draft`, to end a row there.
        """
        topk, sampler = self._topk, slots.sampler
        stages = sampler.stages(batch.slot[batch.max_draft > 0])
        first_rows = last_rows.copy()  # of each batch row in `hidden`
        for level in range(batch.max_draft.max() // topk):
            active = np.flatnonzero(batch.max_draft > level * topk)
            if not len(active):
                return
            max_context = int(batch.max_context[active].max()) + level * topk
            widths = np.full_like(active, topk if level else 1)
            owner, offset = spread(widths)
            slot_ids, row_slots, owners, nodes, hidden_rows, above = slots.upload(
                batch.slot[active],
                batch.slot[active[owner]],
                active[owner],
                offset + (level - 1) * topk,
                np.arange(len(owner)) if level else last_rows[active],
                first_rows[active[owner]],
            )
            known = slots.lengths[row_slots]
            rows = Rows(stages, max_context, row_slots, known + level)
            if level:
                lengths = slots.lengths[slot_ids]
                starts = lengths + ((level - 1) * topk - self._shift)
                window = slots.window(batch.slot[active], starts, widths, max_context, self._shift)
                if tree:
                    so_far = replace(tree)
                    window = so_far.shape(window, slots, active, widths * level)
                    rows = replace(rows, branch=(known, so_far.ancestors[owners, nodes]))
                    above = above + tree.parents[owners, nodes] % topk
                hidden = self._forward(self._continue(window, hidden, above), sampler.vocab_size)
                first_rows[active] = np.arange(len(active)) * topk
                slots.draft_computed[slot_ids] = lengths + level
            yield level, active, rows, sampler.scores(self._logits(hidden, hidden_rows, sampler.vocab_size), rows)

    def _catch_up(self, batch: Batch, slots: Slots) -> tuple[Tensor, np.ndarray]:
        """Compute known tokens: prompt chunks, text written while drafting was off, and the last round's end.

        Returns their states, and for each batch row the index of its last one.
        """
        inputs = batch.num_draft_inputs  # upper bounds
        if slots.on_host:
            inputs = np.minimum(inputs, (slots.lengths - slots.draft_computed).numpy()[batch.slot])
        fed = np.flatnonzero(inputs)
        slot_ids, widths = slots.upload(batch.slot[fed], inputs[fed])
        # A window that would overshoot starts earlier, and rewrites equal KV.
        ends = torch.minimum(slots.draft_computed[slot_ids] + widths, slots.lengths[slot_ids])
        slots.draft_computed[slot_ids] = ends
        max_context = min(int(batch.max_context[fed].max()), self._info.max_model_len)
        window = slots.window(batch.slot[fed], ends - widths, inputs[fed], max_context)
        return self._forward(window, slots.sampler.vocab_size), np.cumsum(inputs) - 1

    def _continue(self, window: Window, hidden: Tensor, parent_rows: Tensor) -> Window:
        """The window of a level's nodes, given the last pass's result and the row of each node's parent in it."""
        return window

    def _forward(self, window: Window, vocab_size: int) -> Tensor:
        if self._info.vocab_size < vocab_size:
            window = replace(window, token_ids=window.token_ids.clamp(max=self._info.vocab_size - 1))
        return torch.as_tensor(self._worker.forward(window.to(self._worker.state_device)))

    def _logits(self, hidden: Tensor, rows: Tensor, vocab_size: int) -> Tensor:
        """Logits over the target's vocabulary, since publishers pad output heads to different sizes."""
        logits = logits_at(self._worker, hidden, rows)
        missing = vocab_size - logits.shape[1]
        return functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits
