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
from hwspec.spec_decode.proposers.chances import Choices, likely_children
from hwspec.spec_decode.proposers.runners_up import RunnersUp
from hwspec.workers.step.drafts import NONE, Batch, Draft, DraftProbs
from hwspec.workers.step.indices import run_starts
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


@dataclass(frozen=True)
class LevelShape:
    """What a builder's launches depend on, beside the number of rows. A chain's levels all have the same."""

    first_node: int = 0  # in a tree, the nodes on the levels above
    keeps_probs: bool = False


@dataclass(frozen=True)
class Level:
    """The draft model's prediction for one level of a draft, after each of the P nodes of the level above.

    Above level 0 stands each sequence's last known token. A batch rows draft this deep. All tensors are on the device.
    """

    shape: LevelShape
    batch_rows: Tensor  # [A]
    slots: Tensor  # [A]
    index: Tensor  # [A] the level's number, once for each row
    rows: Rows  # [P]
    scores: Tensor  # [P, V]
    confidence: Tensor | None = None  # [P] the model's own estimate that the token is accepted, if it gives one


class DraftBuilder(Protocol):
    """Picks each level's tokens, and writes them into the slots for the draft model's next pass to read.

    `add` and `tree` run within a section, so the draft so far stands in tensors that stay in place.
    """

    topk: int

    @property
    def stops_early(self) -> bool:
        """Whether a chain of this step's draft may end where its confidence is low."""

    def start(self, batch: Batch, slots: Slots) -> None:
        """Begin a step's draft."""

    def rows_reaching(self, level: int) -> np.ndarray:
        """The batch rows that want this level, given the levels that have been added."""

    def shape(self, level: int) -> LevelShape: ...

    def add(self, slots: Slots, level: Level) -> Tensor | None:
        """Returns the distributions that the tokens were drawn from, if the shape says to keep them."""

    def keep_probs(self, slots: Slots, level: int, batch_rows: np.ndarray, probs: Tensor) -> None:
        """Take what `add` returned."""

    def tree(self, shape: LevelShape, batch_rows: Tensor) -> Tree | None:
        """The levels above this one, in these rows. None for a chain."""

    def draft(self, slots: Slots) -> Draft: ...


class ChainBuilder:
    """One token on each level: the one that the draft model would decode. Given prices for them, it adds leaves."""

    topk = 1

    def __init__(self, max_rows: int, device: torch.device, group: Group, acceptance: Acceptance) -> None:
        self._group, self._acceptance = group, acceptance
        self._counts = torch.zeros(max_rows, dtype=torch.int64, device=device)

    @property
    def stops_early(self) -> bool:
        return self._confidence is not None

    def start(self, batch: Batch, slots: Slots) -> None:
        self._widths, self._min_confidence = batch.max_draft.copy(), batch.min_confidence
        self._counts.zero_()
        # The chance that each chain is accepted whole. Ending a chain by it means reading it, so only the host does.
        weighs = slots.on_host and (batch.min_confidence.any() or batch.node_prices.size)
        self._confidence = np.ones(len(batch.slot)) if weighs else None
        self._runners_up = RunnersUp(batch, self._group) if weighs and batch.node_prices.size else None
        self._probs: DraftProbs | None = None
        if self._acceptance.needs_probs and Stage.NOISE in slots.sampler.stages(batch.slot[self._widths > 0]):
            values = torch.empty(int(self._widths.sum()), slots.sampler.vocab_size, device=self._counts.device)
            self._probs = DraftProbs(values, np.where(self._widths > 0, run_starts(self._widths), NONE))

    def rows_reaching(self, level: int) -> np.ndarray:
        return np.flatnonzero(self._widths > level)

    def shape(self, level: int) -> LevelShape:
        return LevelShape(keeps_probs=self._probs is not None)

    def add(self, slots: Slots, level: Level) -> Tensor | None:
        tokens = slots.sampler.sample(level.scores, level.rows, self._acceptance.draft_stream)
        if self._confidence is None:
            tokens = self._group.broadcast(tokens)
        else:
            tokens = self._end_unsure_chains(slots, level, tokens)
        self._append(slots, level, tokens)
        return level.scores.softmax(dim=-1) if level.shape.keeps_probs else None

    def keep_probs(self, slots: Slots, level: int, batch_rows: np.ndarray, probs: Tensor) -> None:
        assert self._probs is not None
        self._probs.values[slots.upload(row=self._probs.first[batch_rows] + level).row] = probs

    def tree(self, shape: LevelShape, batch_rows: Tensor) -> None:
        return None

    def draft(self, slots: Slots) -> Draft:
        probs, self._probs = self._probs, None  # they are large, and must not outlive the step
        lengths, counts = self._widths, self._counts[: len(self._widths)]
        leaves = self._runners_up.add_leaves(slots, lengths.tolist(), counts.tolist()) if self._runners_up else None
        return Draft(lengths + leaves.counts if leaves else lengths, counts, probs, leaves=leaves)

    def _end_unsure_chains(self, slots: Slots, level: Level, tokens: Tensor) -> Tensor:
        """Make this the last level of each chain that falls below its `min_confidence`. Returns rank 0's tokens.

        The unsure token itself stays. Were it dropped, the policy would see few rejections, and overrate the drafts.
        """
        assert self._confidence is not None
        active, number = level.batch_rows.numpy(), int(level.index.numpy()[0])
        estimates = None if level.confidence is None else level.confidence.nan_to_num().tolist()
        choices = Choices(slots.sampler, level.scores, level.rows, tokens)
        for place, row in enumerate(active.tolist()):
            chance = estimates[place] if estimates else choices.confidence(place)
            if self._runners_up:
                self._runners_up.note(row, number, choices.runners_up(place), self._confidence[row] * (1 - chance))
            self._confidence[row] *= chance
        ends = self._confidence[active] < self._min_confidence[active]
        if self._group.size > 1:
            tokens, agreed = self._group.broadcast(torch.stack((tokens, torch.from_numpy(ends))))
            ends = agreed.numpy() > 0
        self._widths[active[ends]] = number + 1
        return tokens

    def _append(self, slots: Slots, level: Level, tokens: Tensor) -> None:
        """A token is -1 where the logits were not numbers. Neither it nor any later token of that chain counts."""
        table, slot, positions, chosen = slots.for_indexing(
            slots.tokens, level.rows.slots, level.rows.positions, tokens
        )
        table[slot, positions] = chosen.clip(0)
        all_counts, rows, index = slots.for_indexing(self._counts, level.batch_rows, level.index)
        counts = all_counts[rows]
        all_counts[rows] = counts + ((chosen >= 0) & (counts == index))


class TreeBuilder:
    """A beam search: each level keeps the `topk` likeliest paths.

    Paths share a parent where the draft is unsure between tokens, and run side by side where it is sure of each.
    """

    stops_early = False

    def __init__(self, max_rows: int, device: torch.device, group: Group, topk: int, max_depth: int) -> None:
        self._group, self.topk = group, topk
        self._parents = torch.zeros(max_rows, topk * max_depth, dtype=torch.int64, device=device)
        self._valid = self._parents.bool()
        self._path_logprobs = torch.zeros(max_rows, topk, device=device)  # of the latest level
        self._siblings = torch.arange(topk, device=device)

    def start(self, batch: Batch, slots: Slots) -> None:
        self._widths = batch.max_draft
        for tensor in (self._parents, self._valid, self._path_logprobs):
            tensor.zero_()

    def rows_reaching(self, level: int) -> np.ndarray:
        return np.flatnonzero(self._widths > level * self.topk)

    def shape(self, level: int) -> LevelShape:
        return LevelShape(first_node=level * self.topk)

    def add(self, slots: Slots, level: Level) -> None:
        topk, first = self.topk, level.shape.first_node
        tokens, parents = self._group.broadcast(torch.stack(self._extend_paths(slots, level)))
        self._parents[level.batch_rows, first : first + topk] = parents + max(first - topk, 0)
        self._valid[level.batch_rows, first : first + topk] = tokens >= 0
        entries = slots.lengths[level.slots, None] + first + self._siblings
        slots.tokens[level.slots[:, None], entries] = tokens.clamp(min=0)

    def keep_probs(self, slots: Slots, level: int, batch_rows: np.ndarray, probs: Tensor) -> None:
        """A tree's tokens are not drawn, so it has none."""

    def tree(self, shape: LevelShape, batch_rows: Tensor) -> Tree:
        nodes = batch_rows, slice(shape.first_node)
        return Tree(self.topk, self._parents[nodes], self._valid[nodes])

    def draft(self, slots: Slots) -> Draft:
        nodes = slice(len(self._widths)), slice(int(self._widths.max()))
        tree = Tree(self.topk, self._parents[nodes], self._valid[nodes])
        return Draft(self._widths, tree.valid.sum(dim=1), tree=tree)

    def _extend_paths(self, slots: Slots, level: Level) -> tuple[Tensor, Tensor]:
        """[A, topk] each: the likeliest paths' new tokens, or -1 for none, and their parents on the level above."""
        topk, count = self.topk, len(level.batch_rows)
        tokens, logprobs = likely_children(slots.sampler, level.scores, level.rows, topk)
        logprobs = logprobs.view(count, -1, topk)  # [A, parents, children]
        logprobs = logprobs + self._path_logprobs[level.batch_rows, : logprobs.shape[1], None]
        best_logprobs, best = logprobs.flatten(1).topk(topk, dim=1)
        self._path_logprobs[level.batch_rows] = best_logprobs
        return tokens.view(count, -1).gather(1, best).masked_fill(best_logprobs.isinf(), -1), best // topk
