"""One of a request's answers, from the tokens that steps bring."""

from __future__ import annotations

from collections.abc import Collection

from hwspec.engine.outputs import NOT_NUMBERS, CompletionOutput, Delta, Logprob, Logprobs
from hwspec.engine.prompts import Prompt
from hwspec.engine.sequence import Sequence
from hwspec.sampling.params import rules_of
from hwspec.sampling.sampler import NO_TOKEN_LEFT
from hwspec.text.answers.parts import Part, without_broken_calls
from hwspec.text.answers.splitter import Splitter
from hwspec.text.detokenizer import Detokenizer
from hwspec.text.stops import StopStrings
from hwspec.text.vocabulary import Vocabulary
from hwspec.workers.messages import TokenLogprobs, WorkResult

_DEAD_END = "the grammar allows no token that min_tokens, logit_bias, bad_words and allowed_token_ids leave"


class Choice:
    """One sequence's text, logprobs and ending. It takes tokens one by one, however many a step brings."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        prompt: Prompt,
        eos: Collection[int],
        vocabulary: Vocabulary | None,
        streams: bool,
    ) -> None:
        params, self._keeps_output = sequence.params, not streams
        self.index, self.sequence = index, sequence
        self.finish_reason: str | None = None
        self.error: str | None = None
        self._stop_reason: int | str | None = None
        self._vocabulary = vocabulary
        self._endings = params.ending_token_ids(eos)
        # Without context, SentencePiece drops a leading space, which a grammar has counted.
        context = sequence.token_ids if prompt.is_continued or prompt.form.is_structured else ()
        self._detokenizer = Detokenizer(vocabulary, context, params.skip_special_tokens) if vocabulary else None
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._splitter = Splitter(prompt.form, vocabulary.special_ids) if vocabulary and prompt.form.tags else None
        self._pieces: list[str] = []
        self._parts: list[Part] = []
        self._logprobs: list[Logprobs] = []

    @property
    def num_reasoning_tokens(self) -> int:
        return self._splitter.num_reasoning_tokens if self._splitter else 0

    def extend(self, result: WorkResult) -> Delta:
        """Keep a step's tokens up to the first that ends the choice."""
        sequence, start = self.sequence, len(self.sequence)
        text = ""
        for token in result.token_ids:
            text += self._split(self._fail(token, result) if token < 0 else self._push(token))
            if self.finish_reason:
                break
        token_ids = sequence.token_ids[start:]
        rows = [self.named(row) for row in (result.logprobs or [])[: len(token_ids)]]
        parts = self._splitter.take() if self._splitter else None
        if self._keeps_output:
            self._pieces.append(text)
            self._parts += parts or ()
            self._logprobs += rows
        logprobs = None if sequence.params.logprobs is None else rows
        return Delta(
            self.index, text, token_ids, logprobs, self.finish_reason, self._stop_reason, parts=parts, error=self.error
        )

    def output(self) -> CompletionOutput:
        token_ids = self.sequence.token_ids[self.sequence.num_prompt_tokens :]
        logprobs = total = None
        if self.sequence.params.logprobs is not None and self._keeps_output:
            logprobs = self._logprobs
            total = sum((entry[token].logprob for token, entry in zip(token_ids, logprobs, strict=True)), 0.0)
        text, parts = "".join(self._pieces), without_broken_calls(self._parts) if self._splitter else None
        return CompletionOutput(
            self.index, text, token_ids, self.finish_reason, self._stop_reason, total, logprobs, parts, self.error
        )

    def named(self, entries: TokenLogprobs) -> Logprobs:
        vocabulary = self._vocabulary
        return {
            token: Logprob(logprob, rank, vocabulary.text_of(token) if vocabulary else None)
            for token, logprob, rank in entries
        }

    def _fail(self, token: int, result: WorkResult) -> str:
        """End because no token could be chosen, and return the text that was held back."""
        self.finish_reason = "error"
        self.error = (result.grammar_fault or _DEAD_END) if token == NO_TOKEN_LEFT else NOT_NUMBERS
        return self._stops.held + (self._detokenizer.rest() if self._detokenizer else "")

    def _split(self, text: str) -> str:
        """Pass a token's text by the splitter, which may end the choice."""
        if self._splitter:
            self._splitter.push(text, is_last=self.finish_reason is not None)
            if self._splitter.is_complete and self.finish_reason in (None, "length"):
                self.finish_reason = "stop"
        return text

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
        if self._splitter:
            self._splitter.tags.note(token, text)
        if self.finish_reason:
            text += self._detokenizer.rest()
        may_stop = len(sequence) - sequence.num_prompt_tokens > params.min_tokens
        text, stop = self._stops.push(text, may_stop, hidden="" if ends else self._skipped_text(token))
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        return text + self._stops.held if self.finish_reason else text

    def _skipped_text(self, token: int) -> str:
        """The text of a special token that is left out of the output, if a stop string has it."""
        params = self.sequence.params
        if self._vocabulary and params.skip_special_tokens and token in rules_of(params).stop_string_tokens:
            return self._vocabulary.special[token]
        return ""
