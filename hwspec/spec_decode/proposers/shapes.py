"""The two shapes of a draft model's draft, each built one level at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.group import Group
from hwspec.sampling.sampler import Rows, Stage
from hwspec.spec_decode.acceptance import Acceptance
from hwspec.spec_decode.proposers.chances import confidence, likely_children
from hwspec.workers.step.drafts import NONE, Batch, Draft, DraftProbs
from hwspec.workers.step.indices import run_starts
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


@dataclass(frozen=True)
class Level:
    """The draft model's prediction for one level of a draft, after each of the P nodes of the level above.

    Above level 0 stands each sequence's last known token.
    """

    index: int
    active: np.ndarray  # [A] host; the batch rows that draft this deep
    rows: Rows  # [P]
    scores: Tensor  # [P, V] device


class DraftBuilder(Protocol):
    """Picks each level's tokens, and writes them into the slots for the draft model's next pass to read."""

    def rows_reaching(self, level: int) -> np.ndarray:
        """The batch rows that want this level, given the levels that have been added."""

    def add(self, level: Level) -> None: ...

    def tree(self) -> Tree | None:
        """The shape of the levels that have been added. None for a chain."""

    def draft(self) -> Draft: ...


class ChainBuilder:
    """One token on each level: the one that the draft model would decode."""

    def __init__(self, batch: Batch, slots: Slots, group: Group, acceptance: Acceptance) -> None:
        self._slots, self._group, self._stream = slots, group, acceptance.draft_stream
        self._widths = batch.max_draft.copy()
        self._counts = slots.lengths.new_zeros(len(batch.slot))
        self._min_confidence = batch.min_confidence
        # The chance that each chain is accepted whole. Ending a chain by it means reading it, so only the host does.
        self._confidence = np.ones(len(batch.slot)) if slots.on_host and batch.min_confidence.any() else None
        self._first_prob = run_starts(self._widths)
        self._probs = None
        if acceptance.needs_probs and Stage.NOISE in slots.sampler.stages(batch.slot[self._widths > 0]):
            self._probs = torch.empty(int(self._widths.sum()), slots.sampler.vocab_size, device=self._counts.device)

    def rows_reaching(self, level: int) -> np.ndarray:
        return np.flatnonzero(self._widths > level)

    def add(self, level: Level) -> None:
        slots = self._slots
        tokens = slots.sampler.sample(level.scores, level.rows, self._stream)
        tokens = self._group.broadcast(tokens) if self._confidence is None else self._end_unsure_chains(level, tokens)
        slots.tokens[level.rows.slots, level.rows.positions] = tokens.clamp(min=0)
        index = slots.upload(row=level.active, prob_row=self._first_prob[level.active] + level.index)
        # The token is -1 where the logits were not numbers. Neither it nor any later token of that chain counts.
        self._counts[index.row] += (tokens >= 0) & (self._counts[index.row] == level.index)
        if self._probs is not None:
            self._probs[index.prob_row] = level.scores.softmax(dim=-1)

    def tree(self) -> None:
        return None

    def draft(self) -> Draft:
        if self._probs is None:
            return Draft(self._widths, self._counts)
        probs = DraftProbs(self._probs, np.where(self._widths > 0, self._first_prob, NONE))
        return Draft(self._widths, self._counts, probs)

    def _end_unsure_chains(self, level: Level, tokens: Tensor) -> Tensor:
        """Make this the last level of each chain that falls below its `min_confidence`. Returns rank 0's tokens."""
        assert self._confidence is not None
        active = level.active
        self._confidence[active] *= confidence(self._slots.sampler, level.scores, level.rows, tokens).numpy()
        ends = torch.from_numpy(self._confidence[active] < self._min_confidence[active])
        tokens, ends = self._group.broadcast(torch.stack((tokens, ends)))
        self._widths[active[ends.numpy() > 0]] = level.index + 1
        return tokens


class TreeBuilder:
    """A beam search: each level keeps the `topk` likeliest paths.

    Paths share a parent where the draft is unsure between tokens, and run side by side where it is sure of each.
    """

    def __init__(self, batch: Batch, slots: Slots, group: Group, topk: int) -> None:
        self._batch, self._slots, self._group, self._topk = batch, slots, group, topk
        self._parents = slots.lengths.new_zeros(len(batch.slot), batch.max_draft.max())
        self._valid = self._parents.bool()
        self._path_logprobs = torch.zeros(len(batch.slot), topk, device=self._parents.device)  # of the latest level
        self._siblings = torch.arange(topk, device=self._parents.device)

    def rows_reaching(self, level: int) -> np.ndarray:
        return np.flatnonzero(self._batch.max_draft > level * self._topk)

    def add(self, level: Level) -> None:
        slots, topk = self._slots, self._topk
        index = slots.upload(row=level.active, slot=self._batch.slot[level.active])
        tokens, parents = self._group.broadcast(torch.stack(self._extend_paths(level, index.row)))
        first = level.index * topk
        self._parents[index.row, first : first + topk] = parents + max(first - topk, 0)
        self._valid[index.row, first : first + topk] = tokens >= 0
        entries = slots.lengths[index.slot, None] + first + self._siblings
        slots.tokens[index.slot[:, None], entries] = tokens.clamp(min=0)

    def tree(self) -> Tree:
        return Tree(self._topk, self._parents, self._valid)

    def draft(self) -> Draft:
        return Draft(self._batch.max_draft, self._valid.sum(dim=1), tree=self.tree())

    def _extend_paths(self, level: Level, batch_rows: Tensor) -> tuple[Tensor, Tensor]:
        """[A, topk] each: the likeliest paths' new tokens, or -1 for none, and their parents on the level above."""
        topk, count = self._topk, len(level.active)
        tokens, logprobs = likely_children(self._slots.sampler, level.scores, level.rows, topk)
        logprobs = logprobs.view(count, -1, topk)  # [A, parents, children]
        logprobs = logprobs + self._path_logprobs[batch_rows, : logprobs.shape[1], None]
        best_logprobs, best = logprobs.flatten(1).topk(topk, dim=1)
        self._path_logprobs[batch_rows] = best_logprobs
        return tokens.view(count, -1).gather(1, best).masked_fill(best_logprobs.isinf(), -1), best // topk
