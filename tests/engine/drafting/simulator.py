"""A made-up machine and made-up traffic, on which the real length policies run with no model and no real clock.

    outcome = simulate(Scenario(CPU, [Request((Passage(100, 0.8),))] * 4), length="auto", seed=0)

serves four requests of 100 tokens, one at a time, with a draft model that is right about 80% of the tokens.

Two things keep luck out of a comparison, so that short runs are enough. A seed fixes which tokens each source gets
right, whatever the policy does. And though the policy sees noisy timings, its score is counted without the noise.

Even trees, EAGLE heads, overlapping steps, chunked prompts and the cost of attention to a long context are left out.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from random import Random

from hwspec import SamplingParams, WorkerConfig
from hwspec.config import MAX_MODEL_DEPTH
from hwspec.engine.drafting.budget import DraftPlan
from hwspec.engine.drafting.policy import length_policy
from hwspec.engine.sequence import Sequence
from hwspec.workers.info import Capabilities, ProposerTraits, SpeculationInfo, WorkerInfo
from hwspec.workers.messages import StepResult, Work, WorkResult

TOKEN_BUDGET = 8192  # of a step; large, so that no prompt is split into chunks
PARAMS = SamplingParams()


# The machine


@dataclass(frozen=True)
class PassCost:
    """The seconds of a model's pass. Kernels work in tiles of tokens, so the cost rises in steps."""

    first_tile: float  # mostly the time to read the weights
    further_tile: float
    token: float
    tile_size: int
    expert: float = 0.0  # the time to read one expert of each layer; `first_tile` includes those of one token
    num_experts: int = 1
    per_token: int = 1

    def __call__(self, tokens):
        unread = self.num_experts * (1 - self.per_token / self.num_experts) ** tokens
        further_experts = self.num_experts - unread - self.per_token
        return self._dense(tokens) + further_experts * self.expert

    def _dense(self, tokens):
        further_tiles = math.ceil(tokens / self.tile_size) - 1
        return self.first_tile + further_tiles * self.further_tile + tokens * self.token

    def scaled(self, share):
        """A model with this share of the weights."""
        return PassCost(share * self.first_tile, share * self.further_tile, share * self.token, self.tile_size)


@dataclass(frozen=True)
class Noise:
    """How timings differ from true costs. The defaults are those of a machine that is shared with other work."""

    jitter: float = 0.08  # the standard deviation of a timing's logarithm
    spike_chance: float = 0.02
    spike: float = 4.0  # how many times as long a timing then is
    cold_passes: int = 2  # each model's first passes are slow
    cold: float = 3.0
    drift: float = 0.1  # the whole machine's speed swings by this share
    drift_steps: int = 400  # in a cycle of this many steps
    slow_steps: range = range(0)  # in which another job takes the machine, so that all costs are `spike` times as high


@dataclass(frozen=True)
class Machine:
    target: PassCost
    draft: PassCost
    driver_seconds: float  # of each step, outside the worker
    on_host: bool  # if so, the engine adds n-gram lookup, and the draft model ends a chain when its confidence is low
    noise: Noise = Noise()
    block_rows: int = 0  # if not 0, the draft is a block drafter that gives one token fewer
    level_share: float = 0.0  # of a block's pass, for each level after the first: its logits and its sampling
    adds_leaves: bool = False  # on the host; only the draft's second choices become leaves here
    planning_seconds: float = 0.0  # for each plan that the policy makes anew


# Roughly a 1.7B model on two cores with a 135M draft, and an 8B model on a GPU with a 1B draft.
_CPU_PASS, _GPU_PASS = PassCost(0.1, 0.035, 0.005, tile_size=6), PassCost(0.006, 0.0015, 0.00001, tile_size=64)
CPU = Machine(_CPU_PASS, _CPU_PASS.scaled(0.1), driver_seconds=0.001, on_host=True)
GPU = Machine(_GPU_PASS, _GPU_PASS.scaled(0.2), driver_seconds=0.0003, on_host=False)
# The CPU's model with 8 of 64 experts for each token. They are four fifths of what that token reads.
EXPERTS = replace(CPU, target=replace(_CPU_PASS, further_tile=0, token=0.01, expert=0.01, num_experts=64, per_token=8))
# Block drafters of a fifth of the target's weights, and on the CPU of a tenth.
CPU_BLOCK, GPU_BLOCK = replace(CPU, block_rows=16, level_share=0.05), replace(GPU, block_rows=16, level_share=0.05)


class Stopwatch:
    """Turns true costs into the noisy timings that a worker would report."""

    def __init__(self, noise, seed):
        self._noise, self._random = noise, Random(f"noise {seed}")
        self._drift_phase = self._random.uniform(0, math.tau)
        self._num_passes = Counter()  # by model

    def time(self, seconds, step):
        noise = self._noise
        seconds *= self._random.lognormvariate(0, noise.jitter)
        seconds *= 1 + noise.drift * math.sin(self._drift_phase + math.tau * step / noise.drift_steps)
        is_slow = self._random.random() < noise.spike_chance or step in noise.slow_steps
        return seconds * noise.spike if is_slow else seconds

    def time_pass(self, model, seconds, step):
        self._num_passes[model] += 1
        is_cold = self._num_passes[model] <= self._noise.cold_passes
        return self.time(seconds * self._noise.cold if is_cold else seconds, step)


# The traffic


@dataclass(frozen=True)
class Lookup:
    """How a free source, such as n-gram lookup, does on a passage."""

    match_rate: float  # the share of positions at which it has a draft to offer
    acceptance_rate: float


@dataclass(frozen=True)
class Passage:
    """A stretch of output on which acceptance rates stay the same."""

    num_tokens: int
    acceptance_rate: float  # of the draft model
    lookups: tuple[Lookup, ...] = ()  # one for each free source, in the order that they are asked


@dataclass(frozen=True)
class Request:
    output: tuple[Passage, ...]
    prompt_tokens: int = 32
    max_tokens: int | None = None  # by default the length of the output; if it is more, the request stops early


@dataclass(frozen=True)
class Scenario:
    machine: Machine
    requests: list[Request]
    batch_size: int = 1  # the next request starts as soon as fewer than this are running
    asking_seconds: tuple[float, ...] = ()  # what a call takes, for each free source that is a user's proposer

    @property
    def num_free_sources(self):
        """On the host there is at least one, even if the traffic gives it no match."""
        passages = (passage for request in self.requests for passage in request.output)
        return max(int(self.machine.on_host), *(len(passage.lookups) for passage in passages))


@dataclass(frozen=True)
class Token:
    """What each source would make of one token of the output."""

    confidence: float  # the draft model's own estimate of `draft_is_right`
    draft_is_right: bool
    matches: list[int]  # the free sources that have a draft which starts here
    right_lookups: list[int]  # the free sources whose draft would be right here
    second_share: float = 0.0  # the chance that the draft's second choice is right, if its first is not
    second_is_right: bool = False


def draw_token(passage, random):
    # Most tokens are either easy or hard, and the draft model can tell which.
    confidence = random.betavariate(passage.acceptance_rate, 1 - passage.acceptance_rate)
    return Token(
        confidence,
        draft_is_right=random.random() < confidence,
        matches=[source for source, each in enumerate(passage.lookups) if random.random() < each.match_rate],
        right_lookups=[source for source, each in enumerate(passage.lookups) if random.random() < each.acceptance_rate],
    )


def with_second_choice(token, random):
    share = random.uniform(0.2, 0.8)
    return replace(token, second_share=share, second_is_right=not token.draft_is_right and random.random() < share)


def draw_text(request, random):
    return deque(draw_token(passage, random) for passage in request.output for _ in range(passage.num_tokens))


# The worker


def run_work(sequence, text, work):
    """What a worker would return for one sequence, whose output goes on with `text`."""
    upcoming = [text[index] for index in range(min(len(text), max(work.max_draft, work.max_free_draft)))]
    source = next((source for source, most in enumerate(work.max_free) if most and source in text[0].matches), None)
    if source is None:
        width = chain_length(upcoming, work)
        accepted = count_leading(token.draft_is_right for token in upcoming[:width])
        draft_computed = sequence.num_draft_computed + work.num_draft_inputs + min(accepted, max(width - 1, 0))
        if leaves := leaf_levels(upcoming[:width], work.node_prices[width:]):
            leaf = int(accepted in leaves and upcoming[accepted].second_is_right)
            result = WorkResult(
                sequence.id, [0] * (accepted + leaf + 1), *[width + len(leaves)] * 2, None, draft_computed
            )
            return replace(result, num_leaves=len(leaves), accepted_leaves=leaf)
    else:
        width = work.max_free[source]
        accepted = count_leading(source in token.right_lookups for token in upcoming[:width])
        draft_computed = sequence.num_draft_computed
    return WorkResult(sequence.id, [0] * (accepted + 1), width, width, source, draft_computed)


def chain_length(upcoming, work):
    """The draft model stops after the level at which its confidence in the whole chain becomes too low."""
    confidence = 1.0
    for level, token in enumerate(upcoming[: work.max_draft], start=1):
        confidence *= token.confidence
        if confidence < work.min_confidence:
            return level
    return work.max_draft


def leaf_levels(chain, prices):
    """The levels whose second choices, taken from the best on, gain the most over their prices."""
    gains, reached = [], 1.0
    for token in chain:
        gains.append(reached * (1 - token.confidence) * token.second_share)
        reached *= token.confidence
    ranked = sorted(range(len(chain)), key=gains.__getitem__, reverse=True)[: len(prices)]
    profits = [sum(gains[level] for level in ranked[:count]) - sum(prices[:count]) for count in range(len(ranked) + 1)]
    return ranked[: profits.index(max(profits))]


def count_leading(flags):
    flags = [*flags, False]
    return flags.index(False)


def draft_passes(work, results, block_rows):
    """The tokens in each of a step's draft passes: first the known tokens, then one for each chain that goes on."""
    served = [(each, result) for each, result in zip(work, results, strict=True) if result.free_source is None]
    if block_rows:  # Then there is one pass, with a whole block for each chain.
        num_chains = sum(each.max_draft > 0 for each, _ in served)
        return [num_chains * block_rows] if num_chains else []
    known = sum(each.num_draft_inputs for each, _ in served)
    if not known:
        return []
    depths = [result.width_without_leaves for _, result in served]
    return [known, *(sum(depth > level for depth in depths) for level in range(1, max(depths)))]


def is_asked(source, work, results):
    """Whether a free source is called in a step: some sequence allows it a draft, and got none from an earlier one."""
    return any(
        each.max_free and each.max_free[source] and result.free_source not in range(source)
        for each, result in zip(work, results, strict=True)
    )


def worker_info(scenario, length):
    """What a worker with a draft model, and the scenario's free sources before it, would say about itself."""
    block_rows = scenario.machine.block_rows
    traits = ProposerTraits(
        max_depth=(block_rows - 1 if block_rows else MAX_MODEL_DEPTH) if length == "auto" else length,
        num_free_sources=scenario.num_free_sources,
        num_requested_sources=scenario.num_free_sources,
        catches_up=not block_rows,
        follows_target=bool(block_rows),
        block_rows=block_rows,
        stops_early=scenario.machine.on_host and length == "auto",
        adds_leaves=scenario.machine.adds_leaves and length == "auto",
    )
    speculation = SpeculationInfo(method="draft_model", num_speculative_tokens=length, acceptance="", traits=traits)
    unused = {"vocab_size": 0, "block_size": 0, "weight_bytes": 0, "block_bytes": 0}
    target = scenario.machine.target
    return WorkerInfo(
        config=WorkerConfig("simulated"),
        device="simulated",
        dtype="float32",
        eos_token_ids=(),
        max_model_len=1 << 20,
        max_num_seqs=256,
        max_num_batched_tokens=TOKEN_BUDGET,
        capabilities=Capabilities(),
        speculation=speculation,
        streamed_bytes=round(1e9 * target.first_tile),
        expert_bytes=round(1e9 * target.expert * target.num_experts),
        expert_share=target.per_token / target.num_experts,
        **unused,
    )


# The engine


@dataclass
class Outcome:
    tokens: int = 0
    seconds: float = 0.0  # without the noise
    steps: list[list[WorkResult]] = field(default_factory=list)

    @property
    def token_rate(self):
        return self.tokens / self.seconds


class Simulation:
    """An engine reduced to what a length policy sees of it: schedule, run, observe, advance."""

    def __init__(self, scenario, length, seed):
        self.outcome = Outcome()
        self._machine, self._info = scenario.machine, worker_info(scenario, length)
        self._asking_seconds = scenario.asking_seconds
        self._policy = length_policy(self._info)
        self._stopwatch, self._text_random = Stopwatch(scenario.machine.noise, seed), Random(f"text {seed}")
        self._second_random = Random(f"second choices {seed}")
        self._running = {}  # each sequence's tokens to come

    def serve(self, requests, batch_size):
        waiting = deque(requests)
        while waiting or self._running:
            while waiting and len(self._running) < batch_size:
                self._admit(waiting.popleft())
            self._step()

    def _admit(self, request):
        text, prompt = draw_text(request, self._text_random), request.prompt_tokens
        text = deque(with_second_choice(token, self._second_random) for token in text)
        max_len = prompt + (request.max_tokens or len(text))
        self._running[Sequence(0, [0] * prompt, prompt, max_len, PARAMS, seed=0)] = text

    def _step(self):
        sequences = list(self._running)
        kept = getattr(self._policy, "_decision", None)
        work = self._schedule(sequences)
        if kept is None or kept is not self._policy._decision:
            self.outcome.seconds += self._machine.planning_seconds
        results = [run_work(*running, each) for running, each in zip(self._running.items(), work, strict=True)]
        step_result, waited = self._charge(work, results)
        self._policy.observe(sequences, work, step_result, waited)
        for sequence, result in zip(sequences, results, strict=True):
            self._advance(sequence, result)
        self.outcome.steps.append(results)

    def _schedule(self, sequences):
        plan = DraftPlan(self._info, self._policy, len(sequences))
        decoding = [sequence for sequence in sequences if sequence.num_computed]
        plan.add_decoding(decoding, TOKEN_BUDGET - len(decoding))
        for sequence in sequences:
            if not sequence.num_computed:
                plan.add_prefill(sequence, len(sequence))
        return tuple(
            Work(
                slot=0,
                num_tokens=len(sequence) - sequence.num_computed,
                max_context=len(sequence),
                samples=True,
                num_draft_inputs=plan.inputs.get(sequence, 0),
                max_draft=plan.depths.get(sequence, 0),
                max_free=plan.free.get(sequence, ()),
                min_confidence=plan.min_confidence,
                node_prices=plan.node_prices.get(sequence, ()),
            )
            for sequence in sequences
        )

    def _charge(self, work, results):
        """Add the step's true cost to the outcome. Returns the worker's noisy report, and the driver's noisy wait."""
        machine, stopwatch, step = self._machine, self._stopwatch, len(self.outcome.steps)
        tokens = sum(each.num_tokens for each in work) + sum(result.draft_width for result in results)
        target = machine.target(tokens)
        drafts = [machine.draft(size) for size in draft_passes(work, results, machine.block_rows)]
        depth = max((result.draft_width for result in results if result.free_source is None), default=0)
        drafts = [seconds * (1 + machine.level_share * max(depth - 1, 0)) for seconds in drafts]
        calls = [seconds * is_asked(source, work, results) for source, seconds in enumerate(self._asking_seconds)]
        self.outcome.seconds += target + sum(drafts) + sum(calls) + machine.driver_seconds

        proposer_seconds = tuple(stopwatch.time(seconds, step) for seconds in calls)
        draft_seconds = sum(proposer_seconds) + sum(stopwatch.time_pass("draft", seconds, step) for seconds in drafts)
        seconds = draft_seconds + stopwatch.time_pass("target", target, step)
        report = StepResult(results, seconds, draft_seconds, proposer_seconds)
        return report, seconds + stopwatch.time(machine.driver_seconds, step)

    def _advance(self, sequence, result):
        text = self._running[sequence]
        for token_id in result.token_ids[: len(text)]:
            sequence.token_ids.append(token_id)
            text.popleft()
            self.outcome.tokens += 1
        sequence.len_bound, sequence.num_computed = len(sequence), len(sequence) - 1
        sequence.num_draft_computed = result.num_draft_computed
        if not text:
            del self._running[sequence]


def simulate(scenario, length, seed):
    """Serve the scenario's traffic. `length` is `num_speculative_tokens`: a number, or "auto"."""
    simulation = Simulation(scenario, length, seed)
    simulation.serve(scenario.requests, scenario.batch_size)
    return simulation.outcome
