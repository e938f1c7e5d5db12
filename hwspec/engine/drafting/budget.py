"""Fitting a step's drafts into its budgets."""

from __future__ import annotations

from hwspec.engine.drafting.policy import LengthPolicy
from hwspec.engine.sequence import Sequence
from hwspec.sampling.params import rules_of
from hwspec.workers.info import WorkerInfo, logit_rows


class DraftPlan:
    """One step's drafting. A draft model has a token budget of its own, as large as the target's."""

    def __init__(self, info: WorkerInfo, policy: LengthPolicy, num_running: int) -> None:
        speculation = info.speculation
        self.depths: dict[Sequence, int] = {}  # the most levels for the main source to propose
        self.free: dict[Sequence, tuple[int, ...]] = {}  # the most tokens for each free source to propose instead
        self.inputs: dict[Sequence, int] = {}  # known tokens for the draft model to compute
        self.node_prices: dict[Sequence, tuple[float, ...]] = {}  # see `Work`
        self.min_confidence = 0.0
        self.topk = speculation.topk if speculation else 1
        # The cache entries after the known tokens that the main source needs for a draft, however short that is.
        self.least_room = max(info.proposer_traits.block_rows - 1, 0)
        self._info, self._traits, self._policy, self._num_running = info, info.proposer_traits, policy, num_running
        self._draft_budget = info.max_num_batched_tokens
        self._max_depth = 0
        if speculation and num_running < (speculation.disable_by_batch_size or num_running + 1):
            self._max_depth = speculation.max_depth

    def add_decoding(self, sequences: list[Sequence], room: int) -> None:
        """Share `room` tokens of the target's budget equally among the sequences that some source can draft for.

        A sequence drafts once the draft has caught up.
        """
        useful = {sequence: depth for sequence in sequences if (depth := self._useful_depth(sequence)) > 0}
        main = self._main_depths(useful)
        free = [sequence for sequence in useful if self._traits.has_free_source(rules_of(sequence.params))]
        takers = {*main, *free}
        if not takers or not (share := room // len(takers)):
            return
        limits = {sequence: limit for sequence, depth in main.items() if (limit := min(depth, share // self.topk))}
        free_limits = {sequence: min(useful[sequence], share) for sequence in free}
        lengths = self._policy.choose(limits, free_limits, len(sequences))
        self.free, self.min_confidence = lengths.free, lengths.min_confidence

        drafting = [sequence for sequence, depth in lengths.depths.items() if depth]
        # Those that lag least go first, so that one long catch-up stops nobody else from drafting.
        drafting.sort(key=lambda sequence: sequence.draft_lag)
        for sequence in drafting[: logit_rows(self._info.max_num_seqs) // self.topk]:
            if not self._traits.catches_up or self._feed(sequence, sequence.draft_lag):
                self.depths[sequence] = lengths.depths[sequence]
                most_nodes = min(share, self._info.max_model_len - sequence.len_bound)
                self.node_prices[sequence] = lengths.node_prices[:most_nodes]

    def add_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        """Let a draft model keep up with the target through a prompt chunk."""
        can_draft = self._traits.catches_up and min(self._useful_depth(sequence), self._fitting_depth(sequence)) > 0
        if can_draft and self._policy.wants_prompt(sequence, self._num_running):
            after_chunk = sequence.num_uncomputed - num_tokens
            self._feed(sequence, sequence.draft_lag - after_chunk)

    def _main_depths(self, useful: dict[Sequence, int]) -> dict[Sequence, int]:
        """The most levels for each sequence that the main source can serve. Blocks go to the oldest."""
        served = [
            (sequence, limit)
            for sequence, depth in useful.items()
            if (limit := min(depth, self._traits.max_depth, self._fitting_depth(sequence))) > 0
        ]
        block_rows = self._traits.block_rows
        return dict(served[: self._draft_budget // block_rows] if block_rows else served)

    def _useful_depth(self, sequence: Sequence) -> int:
        """No request needs a draft that, with the bonus token, goes past its end."""
        return min(self._max_depth, sequence.max_len - sequence.len_bound - 1) if sequence.params.speculative else 0

    def _fitting_depth(self, sequence: Sequence) -> int:
        """The levels that fit into both models' contexts."""
        if self._traits.follows_target and sequence.len_bound == sequence.num_prompt_tokens:
            return 0  # It has no hidden state to start from before the target's first token.
        room = self._info.max_model_len - sequence.len_bound
        depth = room // self.topk if room >= self.least_room else 0
        if self._traits.max_context is None:
            return depth
        # The draft model never reads its last level, so that one needs no room.
        return min(depth, (self._traits.max_context - sequence.len_bound) // self.topk + 1)

    def _feed(self, sequence: Sequence, lag: int) -> bool:
        """Give the draft model up to `lag` tokens, and say whether that is all of them."""
        self.inputs[sequence] = min(lag, self._draft_budget)
        self._draft_budget -= self.inputs[sequence]
        return self.inputs[sequence] == lag
