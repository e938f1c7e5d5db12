"""What callers get back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hwspec.text.answers.parts import Part, ToolCall, calls_of, text_of
from hwspec.text.messages import tool_call

NOT_NUMBERS = "the model's logits were not numbers"


@dataclass(frozen=True)
class Logprob:
    """One token's log-probability under the unprocessed logits."""

    logprob: float
    rank: int  # 1 for the most likely token
    decoded_token: str | None  # None without a tokenizer


Logprobs = dict[int, Logprob]  # by token id: the token in the text, and the most likely ones


class _Answer:
    """`text` is all that the model wrote. In a chat, `parts` splits it, if it can have reasoning or tool calls."""

    text: str
    parts: list[Part] | None

    @property
    def content(self) -> str:
        """The text without reasoning and tool calls."""
        return self.text if self.parts is None else text_of(self.parts, "content")

    @property
    def reasoning(self) -> str | None:
        return text_of(self.parts or (), "reasoning") or None


@dataclass(frozen=True)
class CompletionOutput(_Answer):
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]  # an ending EOS or stop token included
    finish_reason: str | None  # "stop", "length", or "error" when no token could be chosen
    stop_reason: int | str | None  # the stop token or string; None for EOS
    cumulative_logprob: float | None  # None unless `logprobs` was asked for
    logprobs: list[Logprobs] | None
    parts: list[Part] | None = None
    error: str | None = None  # the cause, with the finish_reason "error"

    @property
    def tool_calls(self) -> list[ToolCall]:
        return calls_of(self.parts or ())

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if reasoning := self.reasoning:
            message["reasoning_content"] = reasoning
        if calls := self.tool_calls:
            message["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in calls]
        return message


@dataclass(frozen=True)
class Delta(_Answer):
    """What a step added to one choice of a streamed request. The last delta of a choice has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    stop_reason: int | str | None
    prompt_logprobs: list[Logprobs | None] | None = None  # if asked for, in the first delta of choice 0
    parts: list[Part] | None = None
    error: str | None = None


@dataclass(frozen=True)
class RequestMetrics:
    """Times from `time.perf_counter`, and speculation counts over all choices."""

    arrival_time: float
    first_token_time: float
    finished_time: float
    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens: int
    num_kept_tokens: int = 0  # the accepted tokens that are in the output, and not past its end
    scheduled_time: float = 0.0  # when it left the queue
    num_predicted_tokens: int = 0  # the draft tokens that came from `SamplingParams.prediction`
    num_kept_predicted_tokens: int = 0
    num_reasoning_tokens: int = 0


@dataclass(frozen=True)
class RequestOutput:
    """A finished request."""

    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # None for the first token, which nothing predicts
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int = 0  # of the prompt, found in the prefix cache


@dataclass(frozen=True)
class Stats:
    """The engine's counts since it started, and its cache now."""

    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens: int
    num_accepted_tokens_per_pos: list[int]  # entry i: the drafts whose token i was accepted
    num_preemptions: int
    num_prefix_hit_tokens: int
    busy_seconds: float  # the time that the worker (rank 0) spent on steps
    peak_used_blocks: int
    num_total_blocks: int
    num_free_blocks: int  # cached blocks that no request holds count as free
    num_prefix_query_tokens: int = 0  # of started or resumed sequences: the denominator of the hit rate
    num_running: int = 0  # sequences, of which a request has `n`
    num_waiting: int = 0

    @property
    def acceptance_rate(self) -> float:
        """The share of draft tokens that were accepted; 0 before the first draft."""
        return self.num_accepted_tokens / max(self.num_draft_tokens, 1)
