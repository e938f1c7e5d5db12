"""How likely a draft token is to be accepted, estimated from recent steps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from hwspec.engine.sequence import Sequence
from hwspec.workers.messages import WorkResult

# The acceptance rate assumed before any draft is seen. Both are high, so that each source gets tried.
MAIN_PRIOR, FREE_PRIOR = 0.7, 0.8
# How many observed tokens a prior counts as. Without it, one rejection would put a rate at zero.
PRIOR_TOKENS = 6
# At each new draft, earlier ones keep this share of their weight. One request's text changes faster than all traffic.
ENGINE_DECAY, SEQUENCE_DECAY = 0.99, 0.92
# The same as steps pass: for the main source at each plain step of a sequence, and for a free source at every step.
# Otherwise a few rejections would switch a source off for good.
MAIN_IDLE_DECAY, FREE_IDLE_DECAY = 0.97, 0.99


@dataclass
class Tally:
    """Of the draft tokens whose predecessors were accepted, how many were accepted too. Older ones weigh less."""

    accepted: float = 0.0
    tried: float = 0.0

    def add(self, accepted: int, depth: int, decay: float) -> None:
        self.fade(decay)
        self.accepted += accepted
        self.tried += min(accepted + 1, depth)  # tokens after the first rejection say nothing

    def fade(self, decay: float) -> None:
        self.accepted *= decay
        self.tried *= decay

    def rate(self, prior: float) -> float:
        return (self.accepted + prior * PRIOR_TOKENS) / (self.tried + PRIOR_TOKENS)


class SourceAcceptance:
    """The acceptance rate of one source of drafts, over all traffic and for each sequence."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._overall = Tally()
        self._by_sequence: WeakKeyDictionary[Sequence, Tally] = WeakKeyDictionary()

    @property
    def rate(self) -> float:
        return self._overall.rate(self._prior)

    @property
    def seen_rate(self) -> float:
        """`rate` without the hopeful prior."""
        return self._overall.rate(0.0)

    def rates(self, sequences: Iterable[Sequence], priors: Iterable[float] | None = None) -> np.ndarray:
        """Each sequence's own rate. It starts from its entry in `priors`, or else from the overall rate."""
        tallies = [self._by_sequence.get(sequence) or Tally() for sequence in sequences]
        priors = [self.rate] * len(tallies) if priors is None else priors
        return np.array([tally.rate(prior) for tally, prior in zip(tallies, priors, strict=True)])

    def add(self, sequence: Sequence, accepted: int, depth: int) -> None:
        self._overall.add(accepted, depth, ENGINE_DECAY)
        self._by_sequence.setdefault(sequence, Tally()).add(accepted, depth, SEQUENCE_DECAY)

    def fade_overall(self, decay: float) -> None:
        self._overall.fade(decay)

    def fade(self, sequence: Sequence, decay: float) -> None:
        if tally := self._by_sequence.get(sequence):
            tally.fade(decay)


class LeafYield:
    """What leaves have given, in the drafts that could take some."""

    def __init__(self) -> None:
        self._rejections = Tally()  # of a chain's token; "accepted" if a leaf then was
        self._leaves = self._drafts = 0.0

    @property
    def rescue_rate(self) -> float:
        """The share of rejections at which a leaf was accepted."""
        return self._rejections.rate(0.0)

    @property
    def per_draft(self) -> float:
        return self._leaves / max(self._drafts, 1)

    def add(self, outcome: WorkResult) -> None:
        self._leaves = ENGINE_DECAY * self._leaves + outcome.num_leaves
        self._drafts = ENGINE_DECAY * self._drafts + 1
        if outcome.accepted_without_leaves < outcome.width_without_leaves:
            self._rejections.add(outcome.accepted_leaves, 1, ENGINE_DECAY)


class Acceptance:
    """The acceptance rates of a proposer's main source and of each free source."""

    def __init__(self, num_free_sources: int) -> None:
        self.main = SourceAcceptance(MAIN_PRIOR)
        self.free = [SourceAcceptance(FREE_PRIOR) for _ in range(num_free_sources)]
        self.leaves = LeafYield()

    @property
    def hopeful_rate(self) -> float:
        """The best source's rate, or the prior if that is higher. A low rate must not stop the probes that raise it."""
        return max(MAIN_PRIOR, *(source.rate for source in (self.main, *self.free)))

    def start_step(self) -> None:
        # Only the main source is probed, so the free ones must drift back to their prior to be tried again.
        for source in self.free:
            source.fade_overall(FREE_IDLE_DECAY)

    def record(self, sequence: Sequence, free_source: int | None, accepted: int, depth: int) -> None:
        """Note one sequence's step, whose draft had `depth` levels: none in a plain step."""
        for source in self.free:
            source.fade(sequence, FREE_IDLE_DECAY)
        if depth:
            source = self.main if free_source is None else self.free[free_source]
            source.add(sequence, accepted, depth)
        else:
            self.main.fade(sequence, MAIN_IDLE_DECAY)
