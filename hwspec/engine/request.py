"""A request from its arrival to its output."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hwspec.engine.choice import Choice
from hwspec.engine.outputs import Delta, Logprobs, RequestMetrics, RequestOutput
from hwspec.engine.prompts import Prompt
from hwspec.sampling.params import SamplingParams
from hwspec.workers.messages import WorkResult

# What `Request.notify` receives: deltas (if it streams), then the output. An exception can come at any point, and means
# that the engine has ended.
Event = Delta | RequestOutput | Exception


@dataclass(eq=False)
class Request:
    """What a caller hands to the engine. From then on only the engine's thread touches it."""

    id: str
    prompt: Prompt
    params: SamplingParams
    notify: Callable[[Event], None]  # must neither block nor raise
    streams: bool = False  # if so, text and logprobs go out in deltas, and are not kept for the output
    caller: object = None  # the same for the requests of one call
    arrival_time: float = field(default_factory=time.perf_counter)

    choices: list[Choice] = field(default_factory=list)
    num_unfinished: int = 0
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    scheduled_time: float | None = None
    first_token_time: float | None = None
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_kept_tokens: int = 0
    num_predicted_tokens: int = 0
    num_kept_predicted_tokens: int = 0

    def extend(self, choice: Choice, result: WorkResult) -> Delta:
        """Take a step's result for one of the choices."""
        sequence = choice.sequence
        is_first = bool(result.token_ids) and len(sequence) == sequence.num_prompt_tokens
        if sequence.needs_prompt_logprobs:
            # A preempted prompt is prefilled again, so the rows that are already known are skipped.
            rows = (result.prompt_logprobs or [])[len(self.prompt_logprobs) - 1 - sequence.num_computed :]
            self.prompt_logprobs += map(choice.named, rows)
            sequence.needs_prompt_logprobs = len(self.prompt_logprobs) < sequence.num_prompt_tokens
        delta = choice.extend(result)
        if is_first and self.streams and choice.index == 0 and self.params.prompt_logprobs is not None:
            delta, self.prompt_logprobs = replace(delta, prompt_logprobs=self.prompt_logprobs), []
        return delta

    def output(self) -> RequestOutput:
        now = time.perf_counter()
        metrics = RequestMetrics(
            arrival_time=self.arrival_time,
            scheduled_time=self.scheduled_time or now,
            first_token_time=self.first_token_time or now,
            finished_time=now,
            num_drafts=self.num_drafts,
            num_draft_tokens=self.num_draft_tokens,
            num_accepted_tokens=self.num_accepted_tokens,
            num_kept_tokens=self.num_kept_tokens,
            num_predicted_tokens=self.num_predicted_tokens,
            num_kept_predicted_tokens=self.num_kept_predicted_tokens,
            num_reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self.choices),
        )
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=list(self.prompt.token_ids),
            prompt_logprobs=None if self.params.prompt_logprobs is None or self.streams else self.prompt_logprobs,
            outputs=[choice.output() for choice in self.choices],
            finished=True,
            metrics=metrics,
            num_cached_tokens=self.choices[0].sequence.num_cached or 0,
        )
