"""What a choice looks like on each route."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

from hwspec.engine.outputs import Delta, Logprobs
from hwspec.engine.prompts import Prompt
from hwspec.server import logprobs
from hwspec.server.chat_messages import MessageWriter
from hwspec.server.encoding import GrowingObject
from hwspec.server.logprobs import Offsets, Speller
from hwspec.server.protocol import ChatRequest, CompletionRequest, Generation

_ROWS_AT_ONCE = 256  # of a prompt's logprobs, so that no call of the encoder holds the GIL for long

PromptRows = Sequence[Logprobs | None]


class Format(ABC):
    """The fields of one request's choices. It keeps none of the request's text."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation, speller: Speller) -> None:
        self._speller, self._top_of_prompt = speller, body.prompt_logprobs
        self.openings: dict[int, GrowingObject] = {}  # by prompt: what each of its choices begins with
        self.opens_with_empty_chunk = False
        self.extras = GrowingObject()  # fields that stand beside the choices

    def add_prompt(self, index: int, prompt: Prompt) -> int:
        """Encode what the answer repeats of a prompt, and return the bytes of that. It may run on any thread."""
        return 0

    @abstractmethod
    def add_prompt_logprobs(self, index: int, token_ids: Sequence[int], rows: PromptRows) -> int:
        """The same for its logprobs."""

    @abstractmethod
    def fields(self, prompt: int, index: int, delta: Delta, is_first: bool) -> dict[str, Any]:
        """The text and logprobs that a delta adds to a choice."""

    def finish_reason(self, index: int, delta: Delta) -> str | None:
        return delta.finish_reason

    def _add_listed(self, target: GrowingObject, token_ids: Sequence[int], rows: PromptRows) -> int:
        """Add the field `prompt_logprobs`, if it was asked for."""
        if (top := self._top_of_prompt) is None:
            return 0
        lists = (logprobs.for_prompt(self._speller, token_ids[part], rows[part], top) for part in _parts(rows))
        return sum(target.add({"prompt_logprobs": each}) for each in lists)


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, speller: Speller) -> None:
        super().__init__(body, speller)
        self._echo, self._top, self._skip_special = body.echo, body.logprobs, body.skip_special_tokens is not False
        self._echo_lengths: dict[int, int] = {}  # by prompt, in characters
        self._prompt_offsets: dict[int, Sequence[int]] = {}  # by prompt, until its logprobs come
        self._offsets: dict[int, Offsets] = {}  # by choice

    def add_prompt(self, index: int, prompt: Prompt) -> int:
        if not self._echo:
            return 0
        text = prompt.text if prompt.text and not prompt.is_truncated else self._speller.decode(prompt.token_ids)
        self._echo_lengths[index] = len(text)
        if self._top is not None:
            self._prompt_offsets[index] = array("q", Offsets(self._speller).of_prompt(prompt.token_ids, text))
        return self.openings.setdefault(index, GrowingObject()).add({"text": text})

    def add_prompt_logprobs(self, index: int, token_ids: Sequence[int], rows: PromptRows) -> int:
        opening = self.openings.setdefault(index, GrowingObject())
        size = self._add_listed(opening, token_ids, rows)
        if self._echo and self._top is not None:
            offsets = self._prompt_offsets.pop(index)
            for part in _parts(rows):
                scores = logprobs.for_completion(
                    self._speller, token_ids[part], rows[part], [*offsets[part]], self._top
                )
                size += opening.add({"logprobs": scores})
        return size

    def fields(self, prompt: int, index: int, delta: Delta, is_first: bool) -> dict[str, Any]:
        if self._top is None:
            return {"text": delta.text, "logprobs": None}
        if is_first:
            self._offsets[index] = Offsets(self._speller, self._echo_lengths.get(prompt, 0))
        offsets = self._offsets[index].of_output(delta.token_ids, self._skip_special)
        scores = logprobs.for_completion(self._speller, delta.token_ids, delta.logprobs or [], offsets, self._top)
        return {"text": delta.text, "logprobs": scores}


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, speller: Speller) -> None:
        super().__init__(body, speller)
        self._top = body.top_logprobs if body.logprobs else None
        self._messages = defaultdict[int, MessageWriter](
            partial(MessageWriter, body.stream, bool(body.tools))
        )  # by choice
        self._message_field = "delta" if body.stream else "message"
        # The openai client's stream helper counts the logprobs in the first chunk of a later choice twice.
        self.opens_with_empty_chunk = body.logprobs and body.n > 1

    def add_prompt_logprobs(self, index: int, token_ids: Sequence[int], rows: PromptRows) -> int:
        return self._add_listed(self.extras, token_ids, rows)

    def fields(self, prompt: int, index: int, delta: Delta, is_first: bool) -> dict[str, Any]:
        scores = None
        if self._top is not None:
            scores = logprobs.for_chat(self._speller, delta.token_ids, delta.logprobs or [], self._top)
        message: dict[str, Any] = (
            {"content": delta.text} if delta.parts is None else self._messages[index].fields(delta)
        )
        if is_first:
            message = {"role": "assistant", **message, "refusal": None}
        return {self._message_field: message, "logprobs": scores}

    def finish_reason(self, index: int, delta: Delta) -> str | None:
        has_calls = delta.finish_reason == "stop" and delta.parts is not None and self._messages[index].has_calls
        return "tool_calls" if has_calls else delta.finish_reason


def _parts(rows: PromptRows) -> Iterator[slice]:
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE))
