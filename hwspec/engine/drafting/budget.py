"""Fitting a step's drafts into its budgets."""

from __future__ import annotations

from hwspec.engine.drafting.policy import LengthPolicy
from hwspec.engine.sequence import Sequence
from hwspec.workers.info import WorkerInfo, logit_rows


class DraftPlan:
    """One step's drafting. A draft model has a token budget of its own, as large as the target's."""

    def __init__(self, info: WorkerInfo, policy: LengthPolicy, num_running: int) -> None:
        speculation = info.speculation
        self.depths: dict[Sequence, int] = {}  # the most levels to propose
        self.lookups: dict[Sequence, int] = {}  # the most tokens that an n-gram match may propose in their place
        self.inputs: dict[Sequence, int] = {}  # known tokens for the draft model to compute
        self.stop_below = 0.0
        self.topk = speculation.topk if speculation else 1
        self._info, self._policy, self._num_running = info, policy, num_running
        self._budget = info.max_num_batched_tokens
        self._has_head = bool(speculation and speculation.has_head)
        # A head is never fed: it follows the target, through the same context.
        self._draft = speculation.draft if speculation and not self._has_head else None
        self._looks_up = bool(speculation and speculation.looks_up)
        self._max_depth = 0
        if speculation and num_running < (speculation.disable_by_batch_size or num_running + 1):
            self._max_depth = speculation.max_depth

    def add_decoding(self, sequences: list[Sequence], room: int) -> None:
        """Share `room` tokens of the target's budget equally. A sequence drafts once the draft has caught up."""
        useful = {sequence: depth for sequence in sequences if (depth := self._useful_depth(sequence)) > 0}
        if not useful or not (share := room // len(useful)):
            return
        reaches = {
            sequence: min(depth, share // self.topk, self._reach(sequence)) for sequence, depth in useful.items()
        }
        lengths = self._policy.choose(
            {sequence: reach for sequence, reach in reaches.items() if reach > 0},
            {sequence: min(depth, share) for sequence, depth in useful.items() if self._looks_up},
            len(sequences),
        )
        self.lookups, self.stop_below = lengths.lookups, lengths.stop_below
        # Those that lag least go first, so that one long catch-up stops nobody else from drafting.
        drafting = sorted(filter(lengths.depths.get, lengths.depths), key=lambda sequence: sequence.draft_lag)
        for sequence in drafting[: logit_rows(self._info.max_num_seqs) // self.topk]:
            if self._feed(sequence, sequence.draft_lag):
                self.depths[sequence] = lengths.depths[sequence]

    def add_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        """Let the draft follow the target through a prompt chunk."""
        can_draft = self._draft and min(self._useful_depth(sequence), self._reach(sequence)) > 0
        if can_draft and self._policy.wants_prompt(sequence, self._num_running):
            self._feed(sequence, sequence.draft_lag - (sequence.num_uncomputed - num_tokens))

    def _useful_depth(self, sequence: Sequence) -> int:
        """No request needs a draft that, with the target's own token, goes past its end."""
        return min(self._max_depth, sequence.max_len - sequence.len_bound - 1) if sequence.params.speculative else 0

    def _reach(self, sequence: Sequence) -> int:
        """The levels that fit into both models' contexts. The draft reads all but the last."""
        if self._has_head and sequence.len_bound == sequence.num_prompt_tokens:
            return 0  # a head starts from the target's first token
        reach = (self._info.max_model_len - sequence.len_bound) // self.topk
        return min(reach, (self._draft.max_model_len - sequence.len_bound) // self.topk + 1) if self._draft else reach

    def _feed(self, sequence: Sequence, lag: int) -> bool:
        """Give the draft model up to `lag` tokens, and say whether that is all of them."""
        if self._draft is None:
            return True
        self.inputs[sequence] = min(lag, self._budget)
        self._budget -= self.inputs[sequence]
        return self.inputs[sequence] == lag
