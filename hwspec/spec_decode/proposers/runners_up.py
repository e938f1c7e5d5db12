"""Choosing a chain's leaves among the draft's second, third and fourth choices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch

from hwspec.ops.group import Group
from hwspec.workers.step.drafts import NONE, Batch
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
        self._slots, self._prices, self._group = batch.slot.tolist(), batch.node_prices.tolist(), group
        self._candidates: list[list[_Candidate]] = [[] for _ in batch.slot]

    def note(self, row: int, level: int, others: Iterator[tuple[int, float]], ends_here: float) -> None:
        """`others` is `Choices.runners_up`, and `ends_here` the chance that the chain first errs on this level."""
        least = max(min(self._prices[row][level + 1 :], default=math.inf), LEAST_GAIN)
        if ends_here <= least:
            return
        for token, share in islice(others, MOST_ON_A_LEVEL):
            if (gain := ends_here * share) <= least:
                return
            self._candidates[row].append(_Candidate(gain, level, token))
            ends_here -= gain

    def add_leaves(self, slots: Slots, lengths: list[int], counts: list[int]) -> Leaves | None:
        """Write the leaves after the chains of these lengths. A chain with fewer real tokens, after NaN, gets none."""
        chosen = [self._best(row, length) if counts[row] == length else [] for row, length in enumerate(lengths)]
        if self._group.size > 1:
            chosen = self._from_rank_zero(chosen)
        if not any(chosen):
            return None
        widths = (length + len(own) for length, own in zip(lengths, chosen, strict=True))
        leaves, tokens, known = Leaves.none(len(lengths), max(widths)), slots.tokens.numpy(), slots.lengths.numpy()
        for row, (slot, length) in enumerate(zip(self._slots, lengths, strict=True)):
            for node, leaf in enumerate(chosen[row], length):
                leaves.levels[row, node], tokens[slot, known[slot] + node] = leaf.level, leaf.token
        return leaves

    def _from_rank_zero(self, chosen: list[list[_Candidate]]) -> list[list[_Candidate]]:
        """Ranks may round differently, and so choose other leaves."""
        width = len(self._prices[0])
        padded = [[leaf[1:] for leaf in own] + [(NONE, NONE)] * (width - len(own)) for own in chosen]
        agreed = self._group.broadcast(torch.tensor(padded)).tolist()
        return [[_Candidate(0.0, level, token) for level, token in own if level != NONE] for own in agreed]

    def _best(self, row: int, length: int) -> list[_Candidate]:
        """So many of the likeliest that their gains exceed their prices by the most. Prices need not rise evenly."""
        ranked = sorted(self._candidates[row], reverse=True)
        profit, best_profit, best_count = 0.0, 0.0, 0
        for count, (leaf, price) in enumerate(zip(ranked, self._prices[row][length:], strict=False), 1):
            profit += leaf.gain - price
            if profit > best_profit:
                best_profit, best_count = profit, count
        return ranked[:best_count]
