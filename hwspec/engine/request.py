"""A request from its arrival to its output."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from hwspec.engine.outputs import CompletionOutput, Delta, Logprob, Logprobs, RequestMetrics, RequestOutput
from hwspec.engine.prompts import Prompt
from hwspec.engine.sequence import Sequence
from hwspec.sampling.params import SamplingParams
from hwspec.text.detokenizer import Detokenizer, StopStrings, Vocabulary
from hwspec.workers.messages import TokenLogprobs, WorkResult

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
    streams: bool = False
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
        )
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=list(self.prompt.token_ids),
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            outputs=[choice.output() for choice in self.choices],
            finished=True,
            metrics=metrics,
        )


class Choice:
    """One sequence's text, logprobs and ending. It takes tokens one by one, however many a step brings."""

    def __init__(
        self, request: Request, index: int, sequence: Sequence, eos: Collection[int], vocabulary: Vocabulary | None
    ) -> None:
        params = request.params
        self.request, self.index, self.sequence = request, index, sequence
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._vocabulary = vocabulary
        self._endings = params.ending_token_ids(eos)
        self._detokenizer = (
            Detokenizer(vocabulary, sequence.token_ids, params.skip_special_tokens) if vocabulary else None
        )
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._pieces: list[str] = []  # one for each token
        self._logprobs: list[Logprobs] = []

    def extend(self, result: WorkResult) -> Delta:
        """Keep a step's tokens up to the first that ends the choice."""
        sequence, start = self.sequence, len(self._pieces)
        self._extend_prompt_logprobs(result.prompt_logprobs or [])
        num_tokens = len(sequence)
        for index, token in enumerate(result.token_ids):
            if token < 0:
                self.finish_reason = "error"
                self._pieces.append(self._stops.held + (self._detokenizer.rest() if self._detokenizer else ""))
            else:
                self._pieces.append(self._push(token))
                if result.logprobs:
                    self._logprobs.append(self._named(result.logprobs[index]))
            if self.finish_reason:
                break
        logprobs = None if sequence.params.logprobs is None else self._logprobs[start:]
        text, token_ids = "".join(self._pieces[start:]), sequence.token_ids[num_tokens:]
        brings_prompt = self.index == start == 0 and sequence.params.prompt_logprobs is not None
        prompt_logprobs = self.request.prompt_logprobs if brings_prompt else None
        return Delta(self.index, text, token_ids, logprobs, self.finish_reason, self._stop_reason, prompt_logprobs)

    def output(self) -> CompletionOutput:
        token_ids = self.sequence.token_ids[self.sequence.num_prompt_tokens :]
        logprobs = total = None
        if self.sequence.params.logprobs is not None:
            logprobs = self._logprobs
            total = sum((entry[token].logprob for token, entry in zip(token_ids, logprobs, strict=True)), 0.0)
        text = "".join(self._pieces)
        return CompletionOutput(self.index, text, token_ids, self.finish_reason, self._stop_reason, total, logprobs)

    def _push(self, token: int) -> str:
        """Add a token, note whether it ends the choice, and return the text that can now be shown."""
        sequence, params = self.sequence, self.sequence.params
        sequence.token_ids.append(token)
        ends = token in self._endings
        if ends:
            self.finish_reason = "stop"
            self._stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif len(sequence) == sequence.max_len:
            self.finish_reason = "length"
        if self._detokenizer is None:
            return ""
        text = "" if ends and not params.include_stop_str_in_output else self._detokenizer.push(token)
        if self.finish_reason:
            text += self._detokenizer.rest()
        text, stop = self._stops.push(text, may_stop=len(sequence) - sequence.num_prompt_tokens > params.min_tokens)
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        return text + self._stops.held if self.finish_reason else text

    def _extend_prompt_logprobs(self, rows: list[TokenLogprobs]) -> None:
        known = self.request.prompt_logprobs
        if rows:  # a preempted prompt is prefilled again, so skip the rows that are already known
            known += map(self._named, rows[len(known) - 1 - self.sequence.num_computed :])
        if len(known) == self.sequence.num_prompt_tokens:
            self.sequence.needs_prompt_logprobs = False

    def _named(self, entries: TokenLogprobs) -> Logprobs:
        vocabulary = self._vocabulary
        return {
            token: Logprob(logprob, rank, vocabulary.name(token) if vocabulary else None)
            for token, logprob, rank in entries
        }
