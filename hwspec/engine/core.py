"""The engine's step: schedule, run, update."""

from __future__ import annotations

import itertools
import logging
import random
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from hwspec.config import EngineConfig
from hwspec.engine.choice import Choice
from hwspec.engine.constraints import Constraints
from hwspec.engine.drafting.policy import FixedLength
from hwspec.engine.events import EventQueue
from hwspec.engine.grammars import GrammarGate
from hwspec.engine.outputs import NOT_NUMBERS, Stats
from hwspec.engine.prompts import PromptReader
from hwspec.engine.request import Request
from hwspec.engine.scheduler import Scheduler
from hwspec.engine.sequence import Sequence
from hwspec.errors import InvalidInputError
from hwspec.executor.base import BaseExecutor
from hwspec.images.options import ImageConfig
from hwspec.ops.noise import choice_seed
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import Step, StepResult, WorkResult

_POLL_SECONDS = 0.001  # between questions to an idle worker that compiles a grammar

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _InFlight:
    step: Step
    sequences: list[Sequence]  # one for each work item
    started: float


class Engine:
    """Runs requests on an executor. Not thread-safe: `EngineLoop` gives it a thread of its own."""

    def __init__(
        self, executor: BaseExecutor, config: EngineConfig, tokenizer: Any | None, images: ImageConfig | None = None
    ) -> None:
        info = executor.describe()
        if config.enable_prefix_caching and not info.capabilities.prefix_sharing:
            raise InvalidInputError(f"enable_prefix_caching needs blocks that can be shared; {info.device} has none")
        num_blocks, num_host_blocks = executor.determine_num_available_blocks()
        num_blocks = config.num_gpu_blocks_override or num_blocks
        length = info.fitting_model_len(num_blocks)
        if length < info.max_model_len:
            logger.warning("max_model_len is %d, not the model's %d, to fit the KV cache.", length, info.max_model_len)
        if info.config.swap_space and not info.capabilities.swap:
            logger.warning("swap_space goes unused: the target's or the draft's backend cannot swap.")
        executor.initialize_cache(num_blocks, num_host_blocks)

        self.executor = executor
        self.info = replace(executor.describe(), max_model_len=length, eos_token_ids=_all_eos(info, tokenizer))
        self.reader = PromptReader(self.info, tokenizer, config, images)
        self.constraints = Constraints(self.reader, self.info)
        self._grammars = GrammarGate(self.constraints.table)
        self.requests: set[Request] = set()  # those not yet finished
        prefix_caching = info.capabilities.prefix_sharing and config.enable_prefix_caching is not False
        self._scheduler = Scheduler(self.info, num_blocks, num_host_blocks, prefix_caching)
        self._choices: dict[int, tuple[Request, Choice]] = {}  # by sequence id
        self._sequence_ids = itertools.count()
        self._seeds = random.Random(config.seed)
        self._num_drafts = self._num_draft_tokens = self._num_admitted_tokens = 0
        self._accepted_per_pos = [0] * (info.speculation.max_depth if info.speculation else 0)
        self._busy_seconds = 0.0
        self._in_flight: deque[_InFlight] = deque()
        self._events = EventQueue(self.info.proposer_traits.listens)
        overlap = executor.prefers_overlap if config.async_scheduling is None else config.async_scheduling
        self._most_in_flight = 2 if overlap else 1
        self._as_configured = self._scheduler.policy, overlap

    @property
    def is_busy(self) -> bool:
        return bool(self.requests or self._in_flight or self._events)

    def add(self, request: Request) -> None:
        params, prompt = request.params, request.prompt.token_ids
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        limit = self.info.max_model_len
        ids = list(itertools.islice(self._sequence_ids, params.n))
        for index in range(params.n):
            sequence = Sequence(
                id=ids[index],
                request_id=ids[0],
                token_ids=list(prompt),
                num_prompt_tokens=len(prompt),
                max_len=min(limit, len(prompt) + (params.max_tokens or limit)),
                params=params,
                seed=choice_seed(seed, index),
                needs_prompt_logprobs=index == 0 and params.prompt_logprobs is not None,
                embeds=request.prompt.embeds,
                cache_salt=request.prompt.cache_salt,
                caller=request.caller,
            )
            choice = Choice(
                index, sequence, request.prompt, self.info.eos_token_ids, self.reader.vocabulary, request.streams
            )
            request.choices.append(choice)
            self._choices[sequence.id] = request, choice
            if self._grammars.enter(sequence):
                self._scheduler.add(sequence)
        request.num_unfinished = params.n
        self.requests.add(request)

    def abort(self, request: Request) -> None:
        """Drop a request and free its blocks. One that has already ended is left alone."""
        self.requests.discard(request)
        for choice in request.choices:
            if self._choices.pop(choice.sequence.id, None):
                if self._grammars.leave(choice.sequence):
                    self._scheduler.remove(choice.sequence)
                self._events.finished(choice.sequence, "abort")

    def step(self) -> None:
        """Submit the next step and collect the oldest. With overlap, one stays in flight between calls."""
        if self._grammars.has_changes and not self._in_flight:
            self._send_news()  # A grammar that is ready at once then starts with the requests that came with it.
        started = time.perf_counter()
        if scheduled := self._scheduler.schedule():
            self._submit(*scheduled, started)
        if self._in_flight:
            if not scheduled or len(self._in_flight) == self._most_in_flight:
                self._collect()
        elif self._grammars.is_waiting:
            time.sleep(_POLL_SECONDS)
            self._send_news()
        else:
            self._deliver_events()

    def wind_down(self) -> None:
        """The last call before the executor shuts down. A proposer hears that the running sequences are aborted."""
        for _, choice in self._choices.values():
            self._events.finished(choice.sequence, "abort")
        while self._events and self._in_flight:
            self._in_flight.popleft()
            self.executor.collect()
        self._deliver_events()

    def check_health(self) -> None:
        self.executor.check_health()

    def stats(self) -> Stats:
        while self._scheduler.leaving:  # so that a request which has ended holds no block
            self._collect()
        self._deliver_events()
        return self.snapshot()

    def snapshot(self) -> Stats:
        """Only reads numbers, so any thread may call it. They may be from different moments of a step."""
        scheduler = self._scheduler
        return Stats(
            num_drafts=self._num_drafts,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=sum(self._accepted_per_pos),
            num_accepted_tokens_per_pos=list(self._accepted_per_pos),
            num_preemptions=scheduler.num_preemptions,
            num_prefix_hit_tokens=scheduler.num_prefix_hit_tokens,
            busy_seconds=self._busy_seconds,
            peak_used_blocks=scheduler.pool.peak_used,
            num_total_blocks=scheduler.pool.num_total,
            num_free_blocks=scheduler.pool.num_free,
            num_prefix_query_tokens=self._num_admitted_tokens,
            num_running=scheduler.num_running,
            num_waiting=scheduler.num_waiting + self._grammars.num_held,
        )

    def vary(self, depth: int | None = None, overlap: bool | None = None) -> None:
        """For benchmarks: run with a fixed depth, or overlap on or off. None is as configured."""
        while self._in_flight:
            self._collect()
        policy, configured = self._as_configured
        self._scheduler.policy = policy if depth is None else FixedLength(depth, self.info.proposer_traits)
        self._most_in_flight = 2 if (configured if overlap is None else overlap) else 1

    def _submit(self, step: Step, sequences: list[Sequence], started: float) -> None:
        for admit in step.admit:
            request, choice = self._choices[admit.sequence_id]
            request.scheduled_time = request.scheduled_time or started
            self._num_admitted_tokens += len(admit.token_ids)
            self._events.admitted(choice.sequence)
        if (grammars := self._grammars.take_changes()) or self._events:
            step = replace(step, events=self._events.take(), grammars=grammars)
        self.executor.submit(step)
        self._in_flight.append(_InFlight(step, sequences, started))

    def _deliver_events(self) -> None:
        if self._events and not self._in_flight:
            self._send_news()

    def _send_news(self) -> None:
        """Send events and grammars in a step of their own. Results come back in order, so none may be in flight."""
        self.executor.submit(Step(events=self._events.take(), grammars=self._grammars.take_changes()))
        self._take_result()

    def _take_result(self) -> StepResult:
        result = self.executor.collect()
        for sequence in self._grammars.release(result.ready_grammars):
            self._scheduler.add(sequence)
        return result

    def _collect(self) -> None:
        flight, result = self._in_flight.popleft(), self._take_result()
        waited = time.perf_counter() - flight.started if self._most_in_flight == 1 else None
        self._busy_seconds += result.seconds
        self._scheduler.policy.observe(flight.sequences, flight.step.work, result, waited)
        ended = []
        for sequence, outcome in zip(flight.sequences, result.results, strict=True):
            assert outcome.sequence_id == sequence.id
            if sequence.id in self._choices:
                request, choice = self._choices[sequence.id]
                self._update(request, choice, outcome)
                if not request.num_unfinished:
                    ended.append(request)
            else:
                self._scheduler.drop(sequence)
        if ended:
            self._answer(ended)

    def _update(self, request: Request, choice: Choice, result: WorkResult) -> None:
        sequence = choice.sequence
        num_accepted = max(len(result.token_ids) - 1, 0)
        self._count_draft(request, result.num_drafted, num_accepted)
        delta = request.extend(choice, result)
        self._events.kept(sequence, delta.token_ids)
        self._count_kept(request, result, min(num_accepted, len(delta.token_ids)))
        self._scheduler.advance(sequence, num_accepted, result.num_draft_computed)
        if not result.token_ids:
            return
        request.first_token_time = request.first_token_time or time.perf_counter()
        if choice.finish_reason:
            del self._choices[sequence.id]
            self._grammars.leave(sequence)
            self._scheduler.remove(sequence, distrust=choice.error == NOT_NUMBERS)
            self._events.finished(sequence, choice.finish_reason)
            request.num_unfinished -= 1
        if request.streams:
            request.notify(delta)

    def _answer(self, ended: list[Request]) -> None:
        """Hand over outputs. If nothing else runs, a proposer hears first, so that the caller finds it up to date."""
        if self._events and not self._choices:
            while self._in_flight:  # These steps have only sequences that have ended.
                self._collect()
            self._deliver_events()
        for request in ended:
            self.requests.remove(request)
            request.notify(request.output())

    def _count_draft(self, request: Request, num_drafted: int, num_accepted: int) -> None:
        if not num_drafted:
            return
        self._num_drafts += 1
        self._num_draft_tokens += num_drafted
        for position in range(num_accepted):
            self._accepted_per_pos[position] += 1
        request.num_drafts += 1
        request.num_draft_tokens += num_drafted
        request.num_accepted_tokens += num_accepted

    def _count_kept(self, request: Request, result: WorkResult, num_kept: int) -> None:
        request.num_kept_tokens += num_kept
        if result.free_source is not None and result.free_source == self.info.proposer_traits.prediction_source:
            request.num_predicted_tokens += result.num_drafted
            request.num_kept_predicted_tokens += num_kept


def _all_eos(info: WorkerInfo, tokenizer: Any | None) -> tuple[int, ...]:
    """A fine-tuned model often names the token that ends its turns only in its tokenizer."""
    own = None if tokenizer is None else tokenizer.eos_token_id
    if own is None or own >= info.vocab_size:
        return info.eos_token_ids
    return tuple(sorted({*info.eos_token_ids, own}))
