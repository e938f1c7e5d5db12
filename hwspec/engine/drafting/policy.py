"""How long drafts are: a fixed length, or whatever is fastest right now."""

from __future__ import annotations

from collections.abc import Sequence as List
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from hwspec.config import MAX_MODEL_DEPTH
from hwspec.engine.drafting.costs import CostCurve
from hwspec.engine.sequence import Sequence, Tally
from hwspec.workers.info import SpeculationInfo
from hwspec.workers.messages import StepResult, Work

PROBE_SHARE = 0.008  # of plain steps' time, spent on finding out whether drafting pays again
FIRST_PROBES = 8  # need not be earned, since the first timings are cold and would price every later probe
MARGIN = 0.04  # the best of many noisy estimates flatters, so a plan must beat plain decoding by this share
LOOKUP_MARGIN = 0.2  # the same for a lookup, in tokens
WEAK_SHARE = 0.4  # a level that gains less than this share of the best request's deepest is not drafted
SURE = 0.7  # the most tokens that a level past the plan can be expected to yield
FAR_LONGER = 4  # times the batch: a pass that shows what a token costs when arithmetic sets the pace
HORIZON = 256  # the most further tokens of a request that are counted on to repay a catch-up
FIRST_GUESS, FIRST_LOOKUP_GUESS, GUESS_WEIGHT = 0.7, 0.8, 6  # acceptance before any is seen, and its weight in tokens
PEER_WEIGHT = 6  # in tokens: how far the engine's acceptance counts in a request's own
ENGINE_MEMORY, REQUEST_MEMORY = 0.99, 0.92  # the weight that a tally keeps at each new draft
IDLE_MEMORY = 0.97  # the same for a request at each step without a draft, so that bad luck does not last
LOOKUP_MEMORY = 0.99  # the same at each step, so that lookups which went badly get another try


@dataclass(frozen=True)
class Lengths:
    """For some of a step's decoding sequences: how many levels to draft, and how long a lookup may be instead."""

    depths: dict[Sequence, int]
    lookups: dict[Sequence, int] = field(default_factory=dict)
    stop_below: float = 0.0  # a chain less likely than this to be accepted whole is not worth another level


class LengthPolicy(Protocol):
    def choose(self, reaches: dict[Sequence, int], lookup_reaches: dict[Sequence, int], batch_size: int) -> Lengths:
        """Each sequence's lengths, which its reaches limit. `batch_size` counts those that cannot draft too."""

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        """Whether a draft model should compute this sequence's prompt now."""

    def observe(self, sequences: List[Sequence], work: List[Work], result: StepResult, waited: float | None) -> None:
        """Learn from a step before the sequences do. `waited` is the driver's time for it, unless steps overlap."""


@dataclass(frozen=True)
class FixedLength:
    depth: int

    def choose(self, reaches: dict[Sequence, int], lookup_reaches: dict[Sequence, int], batch_size: int) -> Lengths:
        return Lengths({sequence: min(self.depth, reach) for sequence, reach in reaches.items()})

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        return self.depth > 0

    def observe(self, sequences: List[Sequence], work: List[Work], result: StepResult, waited: float | None) -> None:
        pass


class _Plan(NamedTuple):
    depths: np.ndarray
    tokens: float  # expected from the step
    seconds: float
    draft_seconds: float


class AutoLength:
    """Picks the lengths, zero included, that give the most expected tokens per second.

    A request that accepts each level with chance a gains a ** d tokens from level d. Measured costs say at which depth
    the rate peaks. All requests draft that deep but those that accept far less: speeding up only a few would leave the
    others to finish alone. The text cannot depend on any of this.
    """

    def __init__(self, speculation: SpeculationInfo) -> None:
        self._has_model, self._topk = speculation.draft is not None, speculation.topk
        self._catches_up = self._has_model and not speculation.has_head
        self._stops_early = speculation.looks_up  # both need a chain, and slot state on the host
        self._depth = MAX_MODEL_DEPTH if self._has_model else speculation.max_depth
        # A low guess gets a wider pass tried. For a catch-up, which cannot be tried in part, the guess is high.
        self._target, self._draft = CostCurve(growth=0.5), CostCurve(growth=1)
        self._overhead = 0.0  # of a step, outside the worker
        self._drafts, self._lookups = Tally(), Tally()
        self._probe_credit = 0.0  # seconds
        self._first_probes = FIRST_PROBES

    def choose(self, reaches: dict[Sequence, int], lookup_reaches: dict[Sequence, int], batch_size: int) -> Lengths:
        if not self._target or self._is_saturated(batch_size):
            return Lengths({})
        # Whether drafting pays is judged on what is known. Only how deep to draft leaves room for trying things.
        chances, limits = self._chances(reaches), np.array(list(reaches.values()), dtype=int)
        plan, paying = self._best(chances, limits, batch_size), {}
        if (saving := self._saving(plan, batch_size)) > 0:
            repays = np.array([self._repays(sequence, saving) for sequence in reaches])
            paying = dict(compress(reaches.items(), repays))
            plan = self._best(chances[repays], limits[repays], batch_size, hopeful=not self._stops_early)
        else:
            plan = self._plain(0, batch_size)
        depths = dict(zip(paying, plan.depths.tolist(), strict=True))
        lookups = self._choose_lookups(lookup_reaches, depths, plan, batch_size) if lookup_reaches else {}
        if not plan.depths.any():
            return Lengths(self._probe(reaches, batch_size), lookups)
        if not self._stops_early:
            return Lengths(depths, lookups)
        extra, stop_below = self._open_ended(plan, batch_size)
        deepest = plan.depths.max()
        depths |= {
            sequence: min(depth + extra, paying[sequence]) for sequence, depth in depths.items() if depth == deepest
        }
        return Lengths(depths, lookups, stop_below)

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        if not self._draft:
            return True
        chances = np.full(batch_size, self._drafts.chance(FIRST_GUESS, GUESS_WEIGHT))
        return self._repays(
            sequence, self._saving(self._best(chances, np.full(batch_size, self._depth), batch_size), batch_size)
        )

    def observe(self, sequences: List[Sequence], work: List[Work], result: StepResult, waited: float | None) -> None:
        target_tokens = draft_tokens = passes = 0
        self._lookups.fade(LOOKUP_MEMORY)
        for sequence, item, outcome in zip(sequences, work, result.results, strict=True):
            depth, accepted = outcome.draft_width // self._topk, len(outcome.token_ids) - 1
            target_tokens += item.num_tokens + outcome.draft_width
            sequence.lookups.fade(LOOKUP_MEMORY)
            if not depth:
                sequence.drafts.fade(IDLE_MEMORY)
            else:
                engine, own = (
                    (self._lookups, sequence.lookups) if outcome.looked_up else (self._drafts, sequence.drafts)
                )
                engine.add(accepted, depth, ENGINE_MEMORY)
                own.add(accepted, depth, REQUEST_MEMORY)
            if not outcome.looked_up and (item.max_draft or item.num_draft_inputs):
                passes = max(passes, self._passes(depth), 1)
                inputs = min(item.num_draft_inputs, len(sequence) - sequence.num_draft_computed)  # the first is a bound
                draft_tokens += max(inputs, 1) + max(depth - 1, 0) * self._topk if self._has_model else 1
        self._target.add(target_tokens, result.seconds - result.draft_seconds)
        if passes:
            self._draft.add(draft_tokens / passes, result.draft_seconds / passes)
        if waited is not None:
            self._overhead += 0.1 * (min(max(waited - result.seconds, 0), result.seconds) - self._overhead)

    def _is_saturated(self, batch_size: int) -> bool:
        """Whether a plain token is already about as cheap as one in a far longer pass, so that no draft can pay.

        Nearby sizes could not tell: their differences are then within the noise, and each try would be a loss.
        """
        size = self._target.largest
        if size < FAR_LONGER * batch_size:
            return False
        chance = max(
            self._drafts.chance(FIRST_GUESS, GUESS_WEIGHT), self._lookups.chance(FIRST_LOOKUP_GUESS, GUESS_WEIGHT)
        )
        return (1 - MARGIN) * chance * self._step_seconds(batch_size) / batch_size < float(self._target(size)) / size

    def _chances(self, sequences: dict[Sequence, int]) -> np.ndarray:
        usual = self._drafts.chance(FIRST_GUESS, GUESS_WEIGHT)
        return np.array([sequence.drafts.chance(usual, PEER_WEIGHT) for sequence in sequences])

    def _passes(self, depth: int) -> int:
        return depth if self._has_model else 1

    def _plain(self, requests: int, batch_size: int) -> _Plan:
        """The plan in which none of these requests drafts."""
        return _Plan(np.zeros(requests, int), batch_size, self._step_seconds(batch_size), 0.0)

    def _best(self, chances: np.ndarray, reaches: np.ndarray, batch_size: int, hopeful: bool = False) -> _Plan:
        """The fastest plan for requests with these chances. Its first candidate is to draft nothing."""
        plain = self._plain(len(chances), batch_size)
        if not len(chances):
            return plain
        levels = np.arange(1, min(self._depth, reaches.max()) + 1)
        gains = chances[:, None] ** levels * (levels <= reaches[:, None])  # [requests, levels]
        # [plans, requests, levels]. Plan d goes d + 1 deep, and leaves out what gains far less than that level can.
        bought = (levels <= levels[:, None, None]) & (gains > WEAK_SHARE * gains.max(axis=0)[:, None, None])
        depths = bought.sum(axis=2)
        nodes, drafting = depths.sum(axis=1) * self._topk, np.count_nonzero(depths, axis=1)
        if self._has_model:  # its first pass has one or two tokens for each request, and the others one for each node
            draft_seconds = levels * self._draft((nodes + drafting * (1.5 - self._topk)) / levels)
        else:
            draft_seconds = self._draft(drafting)
        tokens = batch_size + (bought * gains).sum(axis=(1, 2))
        seconds = self._overhead + self._target(batch_size + nodes, hopeful) + draft_seconds
        best = (tokens / np.maximum(seconds, 1e-9)).argmax()
        if tokens[best] * plain.seconds <= plain.tokens * seconds[best]:
            return plain
        return _Plan(depths[best], tokens[best], seconds[best], draft_seconds[best])

    def _open_ended(self, plan: _Plan, batch_size: int) -> tuple[int, float]:
        """For chains that end when unsure: the levels that they may add to the plan, and how sure they must be.

        A level's price is the tokens that the plan would yield in its time.
        """
        depth, rate = int(plan.depths.max()), plan.tokens / plan.seconds
        chains = np.count_nonzero(plan.depths == depth)
        sizes = batch_size + plan.depths.sum() + chains * np.arange(1 - depth, self._depth - depth + 1)
        prices, hoped = (  # of level 2 and on
            rate * (np.diff(self._target(sizes, hopeful)) + plan.draft_seconds / depth) / chains
            for hopeful in (False, True)
        )
        extra = int(np.cumprod(hoped[depth - 1 :] < SURE).sum())
        used = prices[: depth - 1 + extra]
        return extra, float(used.mean() / self._drafts.chance(FIRST_GUESS, GUESS_WEIGHT)) if len(used) else 0.0

    def _step_seconds(self, tokens: int) -> float:
        return self._overhead + float(self._target(tokens))

    def _saving(self, plan: _Plan, batch_size: int) -> float:
        """The seconds per token that a plan can be trusted to save over plain decoding."""
        return (1 - MARGIN) * self._step_seconds(batch_size) / batch_size - plan.seconds / plan.tokens

    def _repays(self, sequence: Sequence, saving: float) -> bool:
        return self._catch_up_seconds(sequence) < saving * min(sequence.max_len - len(sequence), HORIZON)

    def _catch_up_seconds(self, sequence: Sequence) -> float:
        """Beyond the two tokens that the first pass of any draft may have."""
        lag = sequence.draft_lag
        return float(self._draft(lag) - self._draft(2)) if self._catches_up and lag > 2 else 0.0

    def _probe(self, reaches: dict[Sequence, int], batch_size: int) -> dict[Sequence, int]:
        """One level for the request that is cheapest to draft for, once plain steps have earned it."""
        if not reaches:
            return {}
        sequence = min(reaches, key=lambda sequence: sequence.draft_lag)
        if self._first_probes and not self._catch_up_seconds(sequence):
            self._first_probes -= 1
            return {sequence: 1}
        scoring = self._step_seconds(batch_size + self._topk) - self._step_seconds(batch_size)
        cost = self._catch_up_seconds(sequence) + float(self._draft(2)) + scoring
        self._probe_credit = min(self._probe_credit + PROBE_SHARE * self._step_seconds(batch_size), 2 * cost)
        if cost > self._probe_credit:
            return {}
        self._probe_credit -= cost
        return {sequence: 1}

    def _choose_lookups(
        self, reaches: dict[Sequence, int], depths: dict[Sequence, int], plan: _Plan, batch_size: int
    ) -> dict[Sequence, int]:
        """For each request, the lookup that would best replace its part of the plan, if any would beat it."""
        # Where a draft model is nearly always right, the text is likely being copied.
        drafted = self._chances(reaches)
        usual = np.maximum(self._lookups.chance(FIRST_LOOKUP_GUESS, GUESS_WEIGHT), drafted)
        guesses = zip(reaches, usual, strict=True)
        chances = np.array([sequence.lookups.chance(guess, PEER_WEIGHT) for sequence, guess in guesses])[:, None]
        own = np.array([depths.get(sequence, 0) for sequence in reaches])[:, None]
        lengths = np.arange(1, max(reaches.values()) + 1)
        given_up = (drafted[:, None] ** lengths * (lengths <= own)).sum(axis=1, keepdims=True)
        tokens = plan.tokens - given_up + (chances**lengths).cumsum(axis=1)
        tokens *= lengths <= np.array(list(reaches.values()))[:, None]
        nodes = int(plan.depths.sum())
        sizes, others = batch_size + nodes - own + lengths, self._overhead + plan.draft_seconds * (own < nodes)
        known, hoped = self._target(sizes), self._target(sizes, hopeful=True)
        rate = plan.tokens / (self._step_seconds(batch_size + nodes) + plan.draft_seconds)
        pays = ((tokens - LOOKUP_MARGIN) > rate * (known + others)).any(axis=1)
        # One request may stake only its own share of the step on trying a size.
        best = pays * ((tokens / (known + (hoped - known) / batch_size + others)).argmax(axis=1) + 1)
        return dict(zip(reaches, best.tolist(), strict=True))


def length_policy(speculation: SpeculationInfo | None) -> LengthPolicy:
    if speculation is None:
        return FixedLength(0)
    length = speculation.num_speculative_tokens
    return FixedLength(length) if isinstance(length, int) else AutoLength(speculation)
