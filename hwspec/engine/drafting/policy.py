"""How long drafts are: a fixed length, or whatever is fastest right now. The text cannot depend on any of this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from hwspec.engine.drafting.acceptance import Acceptance
from hwspec.engine.drafting.costs import Costs
from hwspec.engine.drafting.planner import Plan, Planner
from hwspec.engine.drafting.probing import Prober
from hwspec.engine.sequence import Sequence
from hwspec.sampling.params import rules_of
from hwspec.workers.info import NO_PROPOSER, ProposerTraits, SpeculationInfo, WorkerInfo
from hwspec.workers.messages import StepResult, Work

BySequence = dict[Sequence, int]

# Planning takes most of a millisecond, which is much beside a small model's step. So while the same sequences run and
# their passes are well timed, a plan is kept for this many seconds of steps.
PLAN_LIFETIME = 0.05


@dataclass(frozen=True)
class Lengths:
    """The draft lengths of one step. A sequence that is left out drafts nothing."""

    depths: BySequence = field(default_factory=dict)  # levels from the main source
    free: dict[Sequence, tuple[int, ...]] = field(default_factory=dict)  # tokens from each free source in their place
    min_confidence: float = 0.0  # see `Work`
    node_prices: tuple[float, ...] = ()  # the same


class LengthPolicy(Protocol):
    def choose(self, limits: BySequence, free_limits: BySequence, batch_size: int) -> Lengths:
        """Lengths within the limits of the main source and of the free ones. `batch_size` counts all that decode."""

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        """Whether a draft model should compute this sequence's prompt now."""

    def observe(
        self, sequences: list[Sequence], work: tuple[Work, ...], result: StepResult, waited: float | None
    ) -> None:
        """Learn from a step before the sequences advance. `waited` is the driver's time, unless steps overlap."""


@dataclass(frozen=True)
class FixedLength:
    """Always drafts `depth` levels, and asks only the free sources that the user asked for."""

    depth: int
    traits: ProposerTraits

    def choose(self, limits: BySequence, free_limits: BySequence, batch_size: int) -> Lengths:
        depths = {sequence: min(self.depth, limit) for sequence, limit in limits.items()}
        sources = range(self.traits.num_free_sources)
        free = {
            sequence: tuple(min(self.depth, limit) * self._asks(source, sequence) for source in sources)
            for sequence, limit in free_limits.items()
        }
        return Lengths(depths, free)

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        return self.depth > 0

    def observe(
        self, sequences: list[Sequence], work: tuple[Work, ...], result: StepResult, waited: float | None
    ) -> None:
        pass

    def _asks(self, source: int, sequence: Sequence) -> bool:
        return source < self.traits.num_requested_sources and self.traits.serves(source, rules_of(sequence.params))


@dataclass
class _Decision:
    """What was decided for some limits, before any probe."""

    given: tuple[BySequence, BySequence, int]  # the arguments of `choose`
    lengths: Lengths
    may_probe: bool
    seconds_left: float


class AutoLength:
    """Picks the lengths, zero included, that measured costs and acceptance rates say are fastest."""

    def __init__(self, target: WorkerInfo, speculation: SpeculationInfo) -> None:
        self._traits, self._topk = speculation.traits, speculation.topk
        self._acceptance = Acceptance(self._traits.num_free_sources)
        self._costs = Costs(target, speculation)
        self._prober = Prober(self._costs, self._topk)
        self._decision: _Decision | None = None

    def choose(self, limits: BySequence, free_limits: BySequence, batch_size: int) -> Lengths:
        given, decision = (limits, free_limits, batch_size), self._decision
        if decision is None or decision.given != given:
            decision = self._decision = _Decision(given, *self._decide(*given), PLAN_LIFETIME)
        if not decision.may_probe:
            return decision.lengths
        if (probed := self._prober.choose(limits, batch_size, self._acceptance.main.seen_rate)) is None:
            return decision.lengths
        self._decision, planner = None, self._planner(batch_size)  # The probe may change everything.
        return Lengths({probed: 1}, decision.lengths.free, node_prices=self._node_prices(planner, planner.plain()))

    def wants_prompt(self, sequence: Sequence, batch_size: int) -> bool:
        if not self._costs.draft:
            return True
        planner = self._planner(batch_size)
        rates, limits = np.full(batch_size, self._acceptance.main.rate), np.full(batch_size, self._traits.max_depth)
        return planner.is_worth_catching_up(sequence, planner.saving(planner.fastest(rates, limits)))

    def observe(
        self, sequences: list[Sequence], work: tuple[Work, ...], result: StepResult, waited: float | None
    ) -> None:
        self._acceptance.start_step()
        for sequence, item, outcome in zip(sequences, work, result.results, strict=True):
            level_size = self._topk if outcome.free_source is None else 1
            depth = outcome.width_without_leaves // level_size
            self._acceptance.record(sequence, outcome.free_source, outcome.accepted_without_leaves, depth)
            if item.node_prices and outcome.free_source is None:
                self._acceptance.leaves.add(outcome)
        self._costs.record(zip(sequences, work, result.results, strict=True), result)
        if waited is not None:
            self._costs.record_wait(waited, result)
        self._age_decision(result)

    def _age_decision(self, result: StepResult) -> None:
        if decision := self._decision:
            decision.seconds_left -= result.seconds
            if decision.seconds_left <= 0 or not self._costs.target.is_well_timed(self._costs.last_pass_tokens):
                self._decision = None

    def _decide(self, limits: BySequence, free_limits: BySequence, batch_size: int) -> tuple[Lengths, bool]:
        """The lengths, and whether a probe may be added to them."""
        planner = self._planner(batch_size)
        if not self._costs.target or planner.is_saturated(self._acceptance.hopeful_rate):
            return Lengths(), False
        plan, depths = self._plan_main_source(planner, limits)
        free = self._plan_free_sources(planner, plan, depths, free_limits)
        if not plan.depths.any():
            return Lengths({}, free), True
        if not self._traits.stops_early:
            return Lengths(depths, free), False
        extra, min_confidence = planner.early_stopping(plan, self._acceptance.main.rate)
        greatest_depth = int(plan.depths.max())
        deepest = [sequence for sequence, depth in depths.items() if depth == greatest_depth]
        depths |= {sequence: min(depths[sequence] + extra, limits[sequence]) for sequence in deepest}
        return Lengths(depths, free, min_confidence, self._node_prices(planner, plan)), False

    def _planner(self, batch_size: int) -> Planner:
        return Planner(self._costs, batch_size, self._traits.max_depth, self._topk, self._acceptance.leaves)

    def _node_prices(self, planner: Planner, plan: Plan) -> tuple[float, ...]:
        return planner.node_prices(plan) if self._traits.adds_leaves else ()

    def _plan_main_source(self, planner: Planner, limits: BySequence) -> tuple[Plan, BySequence]:
        """The plan, and its depths by sequence."""
        rates, most = self._acceptance.main.rates(limits), np.array(list(limits.values()), dtype=int)
        # Whether to draft at all is decided on timed costs. Optimism here would keep a useless draft running.
        saving = planner.saving(planner.fastest(rates, most))
        if saving <= 0:
            return planner.plain(), {}
        drafts = np.array([planner.is_worth_catching_up(sequence, saving) for sequence in limits])
        # A source that stops early tries other sizes by itself.
        plan = planner.fastest(rates[drafts], most[drafts], optimistic=not self._traits.stops_early)
        drafting = [sequence for sequence, chosen in zip(limits, drafts, strict=True) if chosen]
        return plan, dict(zip(drafting, plan.depths.tolist(), strict=True))

    def _plan_free_sources(
        self, planner: Planner, plan: Plan, depths: BySequence, limits: BySequence
    ) -> dict[Sequence, tuple[int, ...]]:
        if not limits:
            return {}
        most = np.array(list(limits.values()))
        main_depths = np.array([depths.get(sequence, 0) for sequence in limits])
        main_rates = self._acceptance.main.rates(limits)
        by_source = []
        for index, source in enumerate(self._acceptance.free):
            served = [self._traits.serves(index, rules_of(sequence.params)) for sequence in limits]
            if not any(served):
                by_source.append([0] * len(limits))
                continue
            # Where a draft model is nearly always right the text is likely a copy, which a free source gets right too.
            rates = source.rates(limits, priors=np.maximum(source.rate, main_rates))
            by_source.append(planner.free_lengths(plan, index, most * served, rates, main_depths, main_rates).tolist())
        return dict(zip(limits, zip(*by_source, strict=True), strict=True))


def length_policy(info: WorkerInfo) -> LengthPolicy:
    if (speculation := info.speculation) is None:
        return FixedLength(0, NO_PROPOSER)
    length, traits = speculation.num_speculative_tokens, speculation.traits
    return FixedLength(length, traits) if isinstance(length, int) else AutoLength(info, speculation)
