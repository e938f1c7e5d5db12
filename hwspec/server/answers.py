"""From the engine's events to the bodies of responses, whole or in chunks."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from hwspec.engine.outputs import CompletionOutput, Delta, Logprobs, RequestOutput
from hwspec.engine.prompts import Prompt
from hwspec.server import logprobs
from hwspec.server.logprobs import Offsets, Speller
from hwspec.server.protocol import ChatRequest, CompletionRequest, Generation

Piece = Delta | CompletionOutput  # part of a choice, or all of it

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Answer(ABC):
    """One response. The choices of prompt i are numbered from i times n."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Generation, model: str, prompts: Sequence[Prompt], speller: Speller) -> None:
        self._body, self._prompts, self._speller = body, prompts, speller
        self._common = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._started: set[int] = set()
        self._prompt_logprobs: dict[int, list[Logprobs | None] | None] = {}
        self._held: defaultdict[int, list[Delta]] = defaultdict(list)

    def whole(self, outputs: Sequence[RequestOutput]) -> bytes:
        self._prompt_logprobs = {index: output.prompt_logprobs for index, output in enumerate(outputs)}
        # Choices are encoded one by one, since a single long call of the encoder would hold the GIL and stall the
        # engine.
        choices = ",".join(
            _encode(self._choice(index, choice)) for index, output in enumerate(outputs) for choice in output.outputs
        )
        rest = _encode({**self._common, "object": self.whole_object, "usage": self._usage(outputs)})
        return f'{rest[:-1]},"choices":[{choices}]}}'.encode()

    def chunks(self, prompt: int, delta: Delta) -> Iterator[bytes]:
        """A prompt's logprobs come with its first choice, so earlier deltas of other choices are held until then."""
        if self.scores_prompts and prompt not in self._prompt_logprobs:
            self._held[prompt].append(delta)
            if delta.prompt_logprobs is None:
                return
            self._prompt_logprobs[prompt] = delta.prompt_logprobs
        for each in self._held.pop(prompt, (delta,)):
            yield self._chunk([self._choice(prompt, each)], None)

    def usage_chunk(self, outputs: Sequence[RequestOutput]) -> bytes:
        return self._chunk([], self._usage(outputs))

    @property
    def scores_prompts(self) -> bool:
        return False

    @abstractmethod
    def _content(self, prompt: int, index: int, piece: Piece, is_first: bool) -> dict[str, Any]:
        """The text and logprobs of a choice."""

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> bytes:
        chunk = {**self._common, "object": self.chunk_object, "choices": choices}
        if self._body.stream_options.include_usage:
            chunk["usage"] = usage
        return _encode(chunk).encode()

    def _choice(self, prompt: int, piece: Piece) -> dict[str, Any]:
        if self._body.token_limit == 0:
            piece = replace(piece, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None)
        index = prompt * self._body.n + piece.index
        is_first = index not in self._started
        self._started.add(index)
        choice = {"index": index, **self._content(prompt, index, piece, is_first), "finish_reason": piece.finish_reason}
        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _usage(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        read = sum(len(output.prompt_token_ids) for output in outputs)
        written = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
        drafted = sum(output.metrics.num_draft_tokens for output in outputs)
        kept = sum(output.metrics.num_kept_tokens for output in outputs)
        if self._body.token_limit == 0:
            written = drafted = kept = 0
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "completion_tokens_details": {
                "accepted_prediction_tokens": kept,
                "rejected_prediction_tokens": drafted - kept,
            },
        }


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, body: CompletionRequest, model: str, prompts: Sequence[Prompt], speller: Speller) -> None:
        super().__init__(body, model, prompts, speller)
        self._echoes = [(prompt.text or speller.decode(prompt.token_ids)) if body.echo else "" for prompt in prompts]
        self._offsets: dict[int, Offsets] = {}

    @property
    def scores_prompts(self) -> bool:
        return self._body.echo and self._body.logprobs is not None

    def _content(self, prompt: int, index: int, piece: Piece, is_first: bool) -> dict[str, Any]:
        body, echo = self._body, self._echoes[prompt] if is_first else ""
        if body.logprobs is None:
            return {"text": echo + piece.text, "logprobs": None}
        if is_first:
            self._offsets[index] = Offsets(self._speller, len(echo))
        token_ids = piece.token_ids
        rows: Sequence[Logprobs | None] = piece.logprobs or []
        offsets = self._offsets[index].of_output(token_ids, skip_special=body.skip_special_tokens is not False)
        if is_first and body.echo:
            prompt_ids = self._prompts[prompt].token_ids
            token_ids, rows = [*prompt_ids, *token_ids], [*(self._prompt_logprobs[prompt] or ()), *rows]
            offsets = Offsets(self._speller).of_prompt(prompt_ids, echo) + offsets
        return {"text": echo + piece.text, "logprobs": logprobs.for_completion(self._speller, token_ids, rows, offsets)}


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatRequest

    def _content(self, prompt: int, index: int, piece: Piece, is_first: bool) -> dict[str, Any]:
        body, scores = self._body, None
        if body.logprobs:
            scores = logprobs.for_chat(self._speller, piece.token_ids, piece.logprobs or [], body.top_logprobs)
        message = {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        return {"delta" if body.stream else "message": message, "logprobs": scores}
