"""From the engine's events to the body of a response, whole or in chunks."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hwspec.engine.outputs import Delta, RequestOutput
from hwspec.engine.prompts import Prompt
from hwspec.server.encoding import GrowingObject, Pieces, encode
from hwspec.server.errors import ApiError
from hwspec.server.formats import Format, PromptRows
from hwspec.server.protocol import Generation

MAX_ANSWER_BYTES = 192 * 2**20  # of a whole answer, or of what a stream repeats of its prompts
_DATA = b"data: "


class Answer(ABC):
    """One response in one API. Every API gets the same deltas, and only writes them down in its own way.

    A method that returns a number returns the bytes that the answer holds more than before. A chunk is a server-sent
    event, without the empty line after it.
    """

    def __init__(self) -> None:
        self.num_prompt_tokens = self.num_new_tokens = 0
        self._num_cached = self._num_reasoning_tokens = 0

    def add_prompts(self, prompts: Sequence[Prompt]) -> int:
        """It may run on any thread."""
        self.num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        return 0

    def add_prompt_logprobs(self, prompt: int, token_ids: Sequence[int], rows: PromptRows) -> int:
        """It must come before the prompt's first delta, and may run on any thread."""
        return 0

    def add_output(self, output: RequestOutput) -> None:
        self._num_cached += output.num_cached_tokens
        self._num_reasoning_tokens += output.metrics.num_reasoning_tokens

    @abstractmethod
    def add_delta(self, prompt: int, delta: Delta) -> int:
        """For a whole answer."""

    @abstractmethod
    def whole(self) -> Pieces: ...

    @abstractmethod
    def chunks(self, prompt: int, delta: Delta) -> list[Pieces]:
        """For a stream."""

    @abstractmethod
    def last_chunks(self, error: ApiError | None) -> list[Pieces]:
        """At least one."""


class ChoicesAnswer(Answer):
    """A completion or a chat completion. The choices of prompt i are numbered from i times n."""

    def __init__(self, body: Generation, model: str, format: Format) -> None:
        super().__init__()
        self._has_prediction = body.prediction is not None
        self._format, self._n, self._returns_ids = format, body.n, body.return_token_ids
        self._usage_options = body.stream_options
        self._common = {"id": f"{format.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._started: set[int] = set()
        self._choices: dict[int, GrowingObject] = {}  # of a whole answer
        self._num_bytes = 0  # as it will be sent
        self._num_drafted = self._num_kept = 0

    def add_prompts(self, prompts: Sequence[Prompt]) -> int:
        super().add_prompts(prompts)
        return sum(self._count(self._format.add_prompt(*each), self._n) for each in enumerate(prompts))

    def add_prompt_logprobs(self, prompt: int, token_ids: Sequence[int], rows: PromptRows) -> int:
        size = self._format.add_prompt_logprobs(prompt, token_ids, rows)
        return self._count(size, self._n if prompt in self._format.openings else 1)

    def add_output(self, output: RequestOutput) -> None:
        """Without a prediction, all drafts count as predicted."""
        super().add_output(output)
        metrics = output.metrics
        self._num_drafted += metrics.num_predicted_tokens if self._has_prediction else metrics.num_draft_tokens
        self._num_kept += metrics.num_kept_predicted_tokens if self._has_prediction else metrics.num_kept_tokens

    def add_delta(self, prompt: int, delta: Delta) -> int:
        fields = self._choice(prompt, delta)
        if fields["index"] not in self._choices:
            self._choices[fields["index"]] = self._opening(prompt)
        return self._count(self._choices[fields["index"]].add(fields))

    def whole(self) -> Pieces:
        head = {**self._common, "object": self._format.whole_object, "usage": self._usage()}
        return self._join(head, [self._choices[index] for index in range(len(self._choices))], with_extras=True)

    def chunks(self, prompt: int, delta: Delta) -> list[Pieces]:
        deltas = [delta]
        if self._format.opens_with_empty_chunk and self._index(prompt, delta) not in self._started:
            deltas.insert(0, Delta(delta.index, "", [], [], None, None, parts=delta.parts and []))
        return [[_DATA, *self._chunk(prompt, each)] for each in deltas]

    def last_chunks(self, error: ApiError | None) -> list[Pieces]:
        chunks: list[Pieces] = []
        if error:
            chunks.append([error.body()])
        elif self._usage_options.include_usage:
            chunks.append(self._join(self._chunk_head(self._usage()), [], False))
        chunks.append([b"[DONE]"])
        return [[_DATA, *chunk] for chunk in chunks]

    def _chunk(self, prompt: int, delta: Delta) -> Pieces:
        opens_answer = not self._started
        opens_with_prompt = prompt in self._format.openings and self._index(prompt, delta) not in self._started
        fields = self._choice(prompt, delta)
        head = self._chunk_head(self._token_counts() if self._usage_options.continuous_usage_stats else None)
        if not (opens_answer or opens_with_prompt):
            return [encode(head | {"choices": [fields]})]
        choice = self._opening(prompt)
        choice.add(fields)
        return self._join(head, [choice], with_extras=opens_answer)

    def _count(self, num_bytes: int, times: int = 1) -> int:
        self._num_bytes += num_bytes * times
        if self._num_bytes > MAX_ANSWER_BYTES:
            message = f"the answer would be larger than the limit of {MAX_ANSWER_BYTES // 2**20} MiB"
            advice = "lower n, max_tokens or logprobs, leave out echo, or send fewer prompts"
            raise ApiError(400, f"{message}; {advice}", code="answer_too_large")
        return num_bytes

    def _index(self, prompt: int, delta: Delta) -> int:
        return prompt * self._n + delta.index

    def _choice(self, prompt: int, delta: Delta) -> dict[str, Any]:
        index = self._index(prompt, delta)
        is_first = index not in self._started
        self._started.add(index)
        self.num_new_tokens += len(delta.token_ids)
        choice = {"index": index, **self._format.fields(prompt, index, delta, is_first)}
        choice["finish_reason"] = self._format.finish_reason(index, delta)
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._returns_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _opening(self, prompt: int) -> GrowingObject:
        opening = self._format.openings.get(prompt)
        return opening.fork() if opening else GrowingObject()

    def _chunk_head(self, usage: dict[str, Any] | None) -> dict[str, Any]:
        head = {**self._common, "object": self._format.chunk_object}
        return head | {"usage": usage} if usage or self._usage_options.include_usage else head

    def _join(self, head: dict[str, Any], choices: Sequence[GrowingObject], with_extras: bool) -> Pieces:
        pieces: Pieces = [encode(head)[:-1], b',"choices":[']
        for place, choice in enumerate(choices):
            pieces += [b"," if place else b"", *choice.pieces()]
        extras = [*self._format.extras.fork().members()] if with_extras else []
        return [*pieces, b"]," if extras else b"]", *extras, b"}"]

    def _token_counts(self) -> dict[str, Any]:
        read, written = self.num_prompt_tokens, self.num_new_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _usage(self) -> dict[str, Any]:
        return self._token_counts() | {
            "prompt_tokens_details": {"cached_tokens": self._num_cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._num_kept,
                "rejected_prediction_tokens": self._num_drafted - self._num_kept,
                **({"reasoning_tokens": self._num_reasoning_tokens} if self._num_reasoning_tokens else {}),
            },
        }
