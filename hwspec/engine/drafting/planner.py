"""Choosing the draft lengths that give the most expected tokens a second.

A sequence that accepts each token at rate a gains a ** d tokens from level d of its draft. At a = 0.8, three levels and
the bonus token give 1 + 0.8 + 0.64 + 0.51 = 2.95 tokens. If that step takes 1.5 times as long as a plain one, it is
1.97 times as fast. The planner works this out for every depth, from the measured costs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hwspec.config import MAX_NODES
from hwspec.engine.drafting.acceptance import LeafYield
from hwspec.engine.drafting.costs import Costs
from hwspec.engine.sequence import Sequence

# The best of several noisy estimates tends to be too high, so a plan must beat plain decoding by this share.
MARGIN = 0.04
# The same for a free source's draft, in tokens.
FREE_MARGIN = 0.2
# A sequence skips a level that would gain it less than this share of what the best sequence gains from its last.
# A stricter rule would speed up only a few sequences, and leave the others to finish in a small, slow batch.
MIN_GAIN_SHARE = 0.4
# The most tokens that a level beyond the plan is expected to gain, even when the draft model is confident.
MAX_EXTRA_GAIN = 0.7
# No leaf is expected to gain more tokens than this, so no room is kept for one that costs more.
MAX_LEAF_GAIN = 0.5
# A pass with this many times the batch's tokens is taken to be limited by arithmetic, and not by memory.
SATURATION_FACTOR = 4
# A request may stop long before its max_tokens, so a catch-up must pay for itself within this many tokens.
HORIZON = 256


class Plan(NamedTuple):
    """How deep the main source drafts for each of S sequences, and what the step is then expected to give and take."""

    depths: np.ndarray  # [S]
    tokens: float  # from the whole batch
    seconds: float
    draft_seconds: float  # the main source's part of those
    # What is expected of each sequence that drafts: its leaves, and their part of `tokens`.
    leaves: float = 0.0
    leaf_tokens: float = 0.0

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Planner:
    """Plans one step for a batch of `batch_size` decoding sequences, which counts those that cannot draft too."""

    def __init__(self, costs: Costs, batch_size: int, max_depth: int, topk: int, leaves: LeafYield) -> None:
        self._leaves = leaves
        self._costs, self._batch_size, self._max_depth, self._topk = costs, batch_size, max_depth, topk

    def is_saturated(self, acceptance_rate: float) -> bool:
        """Whether a plain token is already about as cheap as one in a far longer pass, so that no draft can gain.

        The costs of nearby sizes cannot show this: their differences are within the noise, and each try is a loss.
        """
        # One token never fills a machine, even if a slow first prefill makes it look so. But a plain step must be timed
        # before any draft, or there is nothing to compare with.
        if self._batch_size == 1 and self._costs.target.has_timed(1):
            return False
        cheapest_token = self._costs.target.cheapest_token(least_size=SATURATION_FACTOR * self._batch_size)
        return (
            cheapest_token is not None and (1 - MARGIN) * acceptance_rate * self._plain_token_seconds() < cheapest_token
        )

    def plain(self, num_sequences: int = 0) -> Plan:
        """The plan in which no sequence drafts."""
        return Plan(np.zeros(num_sequences, int), self._batch_size, self._costs.step(self._batch_size), 0.0)

    def fastest(self, rates: np.ndarray, limits: np.ndarray, optimistic: bool = False) -> Plan:
        """The best plan for sequences with these acceptance rates and greatest depths. It may be the plain one."""
        plain = self.plain(len(rates))
        if not len(rates):
            return plain
        # There is one candidate for each depth: candidate i drafts at most `levels[i]` deep.
        levels = np.arange(1, min(self._max_depth, limits.max()) + 1)
        gains = rates[:, None] ** levels * (levels <= limits[:, None])  # [S, levels]
        least_gain = MIN_GAIN_SHARE * gains.max(axis=0)  # [candidates]
        drafted = (levels <= levels[:, None, None]) & (gains > least_gain[:, None, None])  # [candidates, S, levels]

        depths = drafted.sum(axis=2)
        nodes, drafting = depths.sum(axis=1) * self._topk, (depths > 0).sum(axis=1)
        draft_seconds = self._costs.drafting(levels, nodes, drafting)
        # Each candidate stands in row 0 as it is, and in row 1 with leaves. Those gain where a chain is rejected.
        leaves = np.array([[0.0], [self._leaves.per_draft]])
        leaf_tokens = np.array([[0.0], [self._leaves.rescue_rate]]) * (1 - rates**depths).sum(axis=1)
        tokens = self._batch_size + (drafted * gains).sum(axis=(1, 2)) + leaf_tokens
        target_seconds = self._costs.target(self._batch_size + nodes + leaves * drafting, optimistic)
        seconds = self._costs.overhead + target_seconds + draft_seconds
        row, column = best = divmod(int((tokens / np.maximum(seconds, 1e-9)).argmax()), len(levels))
        if tokens[best] * plain.seconds <= plain.tokens * seconds[best]:
            return plain
        each = leaves[row, 0], leaf_tokens[best] / drafting[column]
        return Plan(depths[column], tokens[best], seconds[best], draft_seconds[column], *each)

    def saving(self, plan: Plan) -> float:
        """The seconds for each token that a plan saves over plain decoding, less the margin. It may be negative."""
        return (1 - MARGIN) * self._plain_token_seconds() - plan.seconds / plan.tokens

    def is_worth_catching_up(self, sequence: Sequence, saving: float) -> bool:
        """Whether the sequence has enough tokens to go for `saving` to cover the draft model's catch-up."""
        return self._costs.catch_up(sequence) < saving * min(sequence.max_len - len(sequence), HORIZON)

    def early_stopping(self, plan: Plan, acceptance_rate: float) -> tuple[int, float]:
        """For a source that can end a chain early: the levels it may add to the plan, and `Work.min_confidence`."""
        depth = int(plan.depths.max())
        affordable = self._level_prices(plan, optimistic=True)[depth - 1 :] < MAX_EXTRA_GAIN
        extra = int(np.cumprod(affordable).sum())
        prices = self._level_prices(plan)[: depth - 1 + extra]
        # One more level gains the chain's confidence times the acceptance rate, and that must cover its price.
        return extra, float(prices.mean() / acceptance_rate) if len(prices) else 0.0

    def node_prices(self, plan: Plan) -> tuple[float, ...]:
        """`Work.node_prices`, if every sequence that drafts took as many nodes. A plain plan's are for one probe."""
        drafting = max(int(np.count_nonzero(plan.depths)), 1)
        seconds = self._costs.target(self._batch_size + drafting * np.arange(MAX_NODES + 1), optimistic=True)
        prices = (plan.rate / drafting * (seconds[1:] - seconds[:-1])).tolist()
        # The first node is the chain's, whatever it costs.
        count = next((node for node in range(1, MAX_NODES) if prices[node] > MAX_LEAF_GAIN), MAX_NODES)
        return tuple(prices[:count]) if count > 1 else ()

    def free_lengths(
        self,
        plan: Plan,
        source: int,
        limits: np.ndarray,
        rates: np.ndarray,
        main_depths: np.ndarray,
        main_rates: np.ndarray,
    ) -> np.ndarray:
        """[S] for each sequence, the length of a free source's draft that would best replace its part of `plan`.

        It is 0 where no length would beat the plan. `rates` are that source's, and all arrays are [S].
        """
        lengths = np.arange(1, limits.max() + 1)
        main_depths = main_depths[:, None]
        given_up = (main_rates[:, None] ** lengths * (lengths <= main_depths)).sum(axis=1, keepdims=True)
        given_up += plan.leaf_tokens * (main_depths > 0)
        tokens = plan.tokens - given_up + (rates[:, None] ** lengths).cumsum(axis=1)  # [S, lengths]
        tokens *= lengths <= limits[:, None]

        costs, nodes = self._costs, int(plan.depths.sum())
        planned_size = self._batch_size + nodes + plan.leaves * np.count_nonzero(plan.depths)
        sizes = planned_size - main_depths - plan.leaves * (main_depths > 0) + lengths
        others_draft = main_depths < nodes
        outside_target = costs.overhead + costs.asking[source].per_draft + plan.draft_seconds * others_draft
        timed, optimistic = costs.target(sizes), costs.target(sizes, optimistic=True)
        planned_rate = plan.tokens / (costs.step(planned_size) + plan.draft_seconds)
        beats_plan = ((tokens - FREE_MARGIN) > planned_rate * (timed + outside_target)).any(axis=1)
        # Trying a new size risks the whole batch's time, so each sequence gets only its share of the discount.
        seconds = timed + (optimistic - timed) / self._batch_size + outside_target
        return beats_plan * lengths[(tokens / seconds).argmax(axis=1)]

    def _plain_token_seconds(self) -> float:
        return self._costs.step(self._batch_size) / self._batch_size

    def _level_prices(self, plan: Plan, optimistic: bool = False) -> np.ndarray:
        """For level 2 and each deeper one of the plan's deepest chains: the tokens that the plan gives in its time."""
        depth = int(plan.depths.max())
        chains = np.count_nonzero(plan.depths == depth)
        levels = np.arange(1, self._max_depth + 1)
        sizes = self._batch_size + plan.depths.sum() + chains * (levels - depth)
        seconds = np.diff(self._costs.target(sizes, optimistic)) + self._costs.per_level(plan.draft_seconds, depth)
        return plan.rate * seconds / chains
