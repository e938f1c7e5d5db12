"""Choosing a chain's leaves among the draft's second, third and fourth choices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from hwspec.ops.group import Group
from hwspec.spec_decode.proposers.chances import RankedChoices
from hwspec.workers.step.drafts import Batch
from hwspec.workers.step.leaves import Leaves
from hwspec.workers.step.slots import Slots

MOST_ON_A_LEVEL = 3
# Timings can make a node look free. A leaf that gains less than this many tokens is still not worth finding.
LEAST_GAIN = 0.03


class _Candidate(NamedTuple):
    gain: float  # the chance that it is accepted, which adds one token to the step
    level: int
    token: int


class RunnersUp:
    """Collects candidates while one step's chains are drafted, and then keeps those that gain more than they cost.

    Say that the chain is accepted up to a level with chance 0.8, its token there is then wrong with chance 0.5, and the
    second choice has 0.4 of the other tokens' probability. That leaf gains 0.8 * 0.5 * 0.4 = 0.16 tokens.
    """

    def __init__(self, batch: Batch, group: Group) -> None:
        self._slot, self._prices, self._group = batch.slot, batch.node_prices, group
        self._candidates: list[list[_Candidate]] = [[] for _ in batch.slot]

    def note(self, level: int, batch_rows: np.ndarray, choices: RankedChoices, ends_here: np.ndarray) -> None:
        """`ends_here` is each of these rows' chance that this level has its first wrong token."""
        least = np.maximum(self._prices[batch_rows, level + 1 :].min(axis=1, initial=np.inf), LEAST_GAIN)
        for _ in range(MOST_ON_A_LEVEL):
            if not (ends_here > least).any():
                return
            tokens, shares = choices.next()
            gains = ends_here * shares
            if not (worthy := np.flatnonzero(gains > least)).size:
                return
            for index in worthy:
                self._candidates[batch_rows[index]].append(_Candidate(gains[index], level, tokens[index]))
            ends_here = ends_here - gains

    def add_leaves(self, slots: Slots, lengths: np.ndarray, is_whole: np.ndarray) -> Leaves | None:
        """Write the leaves after the chains of these lengths. A chain that is not whole, as after NaN, gets none."""
        levels = Leaves.none(len(lengths), max(self._prices.shape[1], lengths.max())).levels
        tokens = np.zeros_like(levels)
        for row in np.flatnonzero(is_whole).tolist():
            for node, leaf in enumerate(self._best(row, lengths[row]), lengths[row]):
                levels[row, node], tokens[row, node] = leaf.level, leaf.token
        if self._group.size > 1:  # Ranks may round differently.
            levels, tokens = self._group.broadcast(torch.from_numpy(np.stack((levels, tokens)))).numpy()
        rows, nodes = np.nonzero(Leaves(levels).is_leaf)
        if not len(rows):
            return None
        slot = self._slot[rows]
        slots.tokens.numpy()[slot, slots.lengths.numpy()[slot] + nodes] = tokens[rows, nodes]
        return Leaves(levels[:, : max(nodes.max() + 1, lengths.max())])

    def _best(self, row: int, length: int) -> list[_Candidate]:
        """So many of the likeliest that their gains exceed their prices by the most. Prices need not rise evenly."""
        ranked = sorted(self._candidates[row], reverse=True)
        profit, best_profit, best_count = 0.0, 0.0, 0
        for count, (leaf, price) in enumerate(zip(ranked, self._prices[row, length:].tolist(), strict=False), 1):
            profit += leaf.gain - price
            if profit > best_profit:
                best_profit, best_count = profit, count
        return ranked[:best_count]
