"""What a step and its parts cost, as timed on the running engine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hwspec.engine.drafting.curve import CostCurve
from hwspec.engine.drafting.levels import BlockTiming, LevelCost
from hwspec.engine.sequence import Sequence
from hwspec.workers.info import SpeculationInfo, WorkerInfo
from hwspec.workers.messages import StepResult, Work, WorkResult

# How far each step moves the estimate of the driver's own time.
OVERHEAD_SMOOTHING = 0.1
# After a draft that was accepted whole, the draft model lacks its last token and the bonus token.
USUAL_LAG = 2
# At each step, the time that a source on the host has taken keeps this share of its weight. Otherwise a slow one that
# had no guess for a while would never be asked again.
ASKING_DECAY = 0.995


@dataclass
class AskingCost:
    """What a source on the host takes for each draft that it gives. The calls in which it has no guess count too."""

    seconds: float = 0.0
    drafts: float = 0.0

    def add(self, seconds: float, drafts: int) -> None:
        self.seconds = ASKING_DECAY * self.seconds + seconds
        self.drafts = ASKING_DECAY * self.drafts + drafts

    @property
    def per_draft(self) -> float:
        return self.seconds / (self.drafts + 1)  # as if the next call will give one


class Costs:
    """Estimates in seconds, for the target's pass, the main source's passes and the driver's share of a step."""

    def __init__(self, target: WorkerInfo, speculation: SpeculationInfo) -> None:
        self._traits, self._topk = speculation.traits, speculation.topk
        # Guessing low for a wider pass than any timed gets it tried. A long catch-up cannot be tried cheaply, so the
        # guess for the draft is high.
        self.target, self.draft = CostCurve(growth=0.5, model=target), CostCurve(growth=1)
        self._levels = LevelCost()  # of a block drafter, whose curve is for drafts of one level
        self.overhead = 0.0  # of a step, outside the worker
        self.last_pass_tokens = 0  # of the target
        # One for each free source, then the main source's. Only those on the host are timed, so the others stay 0.
        self.asking = [AskingCost() for _ in range(self._traits.num_free_sources + 1)]

    def step(self, tokens: float) -> float:
        """A step in which the target computes this many tokens, without the drafting."""
        return self.overhead + float(self.target(tokens))

    def drafting(self, levels: np.ndarray, nodes: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """For each plan: drafting `nodes` tokens in all, for so many sequences, at most `levels` deep."""
        if self._traits.block_rows:
            return self.draft(sequences) * self._levels.factor(levels)
        if not self._traits.has_pass_per_level:  # Then the curve is by the number of sequences.
            return np.maximum(self.draft(sequences), self.asking[-1].per_draft * sequences)
        # The first pass reads one known token of each sequence, and at times two if it catches up. The others read all
        # but the last level.
        inputs = (1.5 if self._traits.catches_up else 1) * sequences + nodes - self._topk * sequences
        return levels * self.draft(inputs / levels)

    def per_level(self, draft_seconds: float, depth: int) -> float:
        """What the main source takes for one level more, if it takes `draft_seconds` for `depth` of them."""
        if self._traits.block_rows:
            return float(draft_seconds * self._levels.share / self._levels.factor(depth))
        return draft_seconds / depth if self._traits.has_pass_per_level else 0.0

    def shortest_draft(self) -> float:
        """What the main source takes for one level of one sequence."""
        return float(self.draft(USUAL_LAG if self._traits.catches_up else 1))

    def catch_up(self, sequence: Sequence) -> float:
        """What the sequence's next draft costs more than usual, because the draft model lags behind."""
        lag = sequence.draft_lag
        if not self._traits.catches_up or lag <= USUAL_LAG:
            return 0.0
        return float(self.draft(lag) - self.draft(USUAL_LAG))

    def record(self, rows: Iterable[tuple[Sequence, Work, WorkResult]], result: StepResult) -> None:
        """Learn from a step's timings. The sequences must not have advanced over it yet."""
        target_tokens = draft_tokens = passes = depth = 0
        for sequence, work, outcome in rows:
            target_tokens += work.num_tokens + outcome.draft_width
            if outcome.free_source is None and (work.max_draft or work.num_draft_inputs):
                own_passes, own_tokens = self._main_source_work(sequence, work, outcome)
                passes = max(passes, own_passes)
                draft_tokens += own_tokens
                depth = max(depth, outcome.width_without_leaves)
        self.last_pass_tokens = target_tokens
        self.target.add(target_tokens, result.seconds - result.draft_seconds)
        if passes:
            main_seconds = result.draft_seconds - sum(result.proposer_seconds[: self._traits.num_free_sources])
            if self._traits.block_rows:
                self._record_block(BlockTiming(draft_tokens, max(depth, 1), max(main_seconds, 0)))
            else:
                self.draft.add(draft_tokens / passes, max(main_seconds, 0) / passes)
        self._record_asking(result)

    def record_wait(self, waited: float, result: StepResult) -> None:
        """Learn from the driver's time for a step that overlapped with no other."""
        # Capped, so that one pause of the driver does not make every step look slow.
        overhead = min(max(waited - result.seconds, 0), result.seconds)
        self.overhead += OVERHEAD_SMOOTHING * (overhead - self.overhead)

    def _record_block(self, timing: BlockTiming) -> None:
        self._levels.add(timing)
        self.draft.add(timing.sequences, float(timing.seconds / self._levels.factor(timing.depth)))

    def _record_asking(self, result: StepResult) -> None:
        for index, seconds in enumerate(result.proposer_seconds):
            free_source = index if index < self._traits.num_free_sources else None
            drafts = sum(each.num_drafted > 0 and each.free_source == free_source for each in result.results)
            self.asking[index].add(seconds, drafts)

    def _main_source_work(self, sequence: Sequence, work: Work, outcome: WorkResult) -> tuple[int, int]:
        """The passes that the main source ran for one sequence, and its tokens in them."""
        if not self._traits.has_pass_per_level:
            return 1, 1
        passes = max(outcome.width_without_leaves // self._topk, 1)
        known = min(work.num_draft_inputs, len(sequence) - sequence.num_draft_computed)  # `work` has only a bound
        return passes, max(known, 1) + (passes - 1) * self._topk
