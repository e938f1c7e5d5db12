"""The parser of a whole answer: reasoning first, and then content and calls."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from hwspec.text.answers.calls import CallParser
from hwspec.text.answers.form import AnswerForm
from hwspec.text.answers.output import Output
from hwspec.text.answers.parts import Part, joined
from hwspec.text.answers.source import Source, Waiting
from hwspec.text.answers.tags import Tags
from hwspec.text.reasoning import Reasoning


class Splitter:
    """Turns one answer's text into parts."""

    def __init__(self, form: AnswerForm, special_ids: Mapping[str, int]) -> None:
        self.tags = Tags(form.tags, special_ids)
        self.num_reasoning_tokens = 0
        self._source, self._output = Source(), Output(form, self.tags)
        self._ends_at_call = bool(form.toolset and not form.toolset.parallel and not form.enforces_calls)
        self._parser = _Parser(form, self._source, self._output, self.tags).read()

    @property
    def is_complete(self) -> bool:
        """Whether the answer has the one call that it may have, and no grammar would end it."""
        return self._ends_at_call and self._output.num_calls > 0

    def push(self, text: str, is_last: bool) -> None:
        """Parse the text that came with a token, which `tags` has noted."""
        was_reasoning = self._output.is_reasoning
        self._source.add(self.tags.put_into(text), is_last)
        next(self._parser, None)
        self.num_reasoning_tokens += was_reasoning or self._output.is_reasoning

    def take(self) -> list[Part]:
        """The parts that were found since the last call."""
        parts, self._output.parts = joined(self._output.parts), []
        ends = [index for index, part in enumerate(parts) if part.kind == "call_end"] if self.is_complete else []
        return parts[: ends[0] + 1] if ends else parts


class _Parser:
    def __init__(self, form: AnswerForm, source: Source, output: Output, tags: Tags) -> None:
        self._form, self._source, self._output, self._tags = form, source, output, tags

    def read(self) -> Waiting[None]:
        form, source = self._form, self._source
        if form.reasoning:
            yield from self._reasoning(form.reasoning)
        if form.toolset:
            yield from self._calls(CallParser(source, self._output, form, self._tags))
        yield from source.pass_until(None, self._add_at_once)

    def _reasoning(self, reasoning: Reasoning) -> Waiting[None]:
        source, output, closing = self._source, self._output, self._tags[reasoning.closing]
        if not reasoning.is_open:
            if not self._form.needs_grammar:  # A grammar lets reasoning start only at once.
                output.add_content((yield from source.space()))
            if not (yield from source.take(self._tags[reasoning.opening])):
                return
        output.drop_space()
        output.is_reasoning = True
        yield from source.space()
        yield from source.pass_until(closing, partial(output.add_text, "reasoning"))
        output.is_reasoning = not (yield from source.take(closing))
        output.drop_space()
        for _ in range(reasoning.num_line_feeds):
            yield from source.take("\n")

    def _calls(self, parser: CallParser) -> Waiting[None]:
        """Read the calls, and the content among them."""
        form, source, output = self._form, self._source, self._output
        opening = self._tags[form.format.opening]
        if form.allows_bare_calls:
            output.add_content((yield from source.space()))
            if (yield from source.peek("{")):
                yield from parser.read()
        if form.is_structured and not (yield from source.peek(opening)):
            return  # Structured content may have the tag in a string.
        while (yield from source.pass_until(opening, output.add_content)):
            yield from parser.read()

    def _add_at_once(self, text: str) -> None:
        self._output.add_content(text)
        self._output.send_space()
