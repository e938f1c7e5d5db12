"""Parsing tool calls. Each format's calls may be in any style that the text shows, since models mix them up."""

from __future__ import annotations

import json
import re

from hwspec.text.answers.form import AnswerForm
from hwspec.text.answers.json_values import Malformed, expect, parsed, pass_object, read_string
from hwspec.text.answers.output import Output
from hwspec.text.answers.source import Sink, Source, Waiting
from hwspec.text.answers.tags import Tags
from hwspec.text.tools.formats import ARGUMENTS_TAG, CALL_ID_TAG
from hwspec.text.tools.parameters import Parameter
from hwspec.text.tools.toolset import NAME_CHARACTER, Tool

_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile("[^>\n]*")


class CallParser:
    """Reads the calls that follow one opening tag."""

    def __init__(self, source: Source, output: Output, form: AnswerForm, tags: Tags) -> None:
        self._source, self._output, self._format, self._tags = source, output, form.format, tags
        self._tools, self._is_enforced = form.toolset.callable if form.toolset else {}, form.enforces_calls

    def read(self) -> Waiting[None]:
        """From the opening tag on, if there is one. What is not a whole call of a known tool becomes content."""
        source = self._source
        source.taken = []
        try:
            is_bare = not (yield from source.take(self._tags[self._format.opening]))
            yield from self._calls(is_bare)
            yield from source.space()
            yield from source.take(self._tags[self._format.closing])
        except Malformed:
            self._output.break_call("".join(source.taken))
        source.taken = None

    def _calls(self, is_bare: bool) -> Waiting[None]:
        source = self._source
        yield from source.space()
        if is_bare or (yield from source.peek("{")):
            yield from self._objects(is_bare)
        elif (yield from source.take("[")):
            yield from self._objects(is_bare)
            yield from source.take("]")
        elif (yield from source.peek("<function=")):
            while (yield from source.take("<function=")):
                yield from self._xml_call()
                yield from source.space()
        else:
            yield from self._named_call()

    def _objects(self, is_bare: bool) -> Waiting[None]:
        source = self._source
        while True:
            yield from self._object_call(is_bare)
            yield from source.space()
            if not (yield from source.take(",")):
                yield from source.take(";")
            yield from source.space()
            if not (yield from source.peek("{")):
                return

    def _object_call(self, is_bare: bool) -> Waiting[None]:
        """Without an opening tag the object may be an ordinary answer. It is a call only if it names a tool first."""
        source, seen = self._source, set[str]()
        yield from expect(source, "{")
        while not seen or (yield from source.take(",")):
            key = yield from read_string(source)
            key = "arguments" if key == "parameters" else key
            if key in seen or (is_bare and "name" not in seen and key not in ("type", "name")):
                raise Malformed
            seen.add(key)
            yield from expect(source, ":")
            yield from self._member(key)
            yield from source.space()
        yield from expect(source, "}")
        if is_bare and "arguments" not in seen:
            raise Malformed
        self._end_call()

    def _member(self, key: str) -> Waiting[None]:
        if key == "arguments":
            return (yield from self._arguments())
        value = yield from read_string(self._source)
        if key == "name":
            self._name_call(value)
        elif key != "id" and (key, value) != ("type", "function"):
            raise Malformed

    def _arguments(self) -> Waiting[None]:
        """An object, or a string that holds one, as OpenAI's API shows it."""
        source = self._source
        yield from source.space()
        if (yield from source.peek('"')):
            written = yield from read_string(source)
            text = str(parsed(f'"{written}"', str))
            self._output.add_arguments(text.encode(errors="backslashreplace").decode())  # It may have a lone surrogate.
        else:
            yield from pass_object(source, self._output.add_arguments)

    def _named_call(self) -> Waiting[None]:
        source = self._source
        name = yield from source.run(_NAME)
        if (yield from source.take(self._tags[CALL_ID_TAG])):
            yield from source.run(_NAME)
        yield from expect(source, self._tags[ARGUMENTS_TAG])
        self._name_call(name)
        yield from self._arguments()
        self._end_call()

    def _xml_call(self) -> Waiting[None]:
        source, add = self._source, self._output.add_arguments
        tool = self._name_call((yield from source.run(_NAME)))
        yield from expect(source, ">")
        add("{")
        separator = ""
        yield from source.space()
        while (yield from source.take("<parameter=")):
            key = yield from source.run(_KEY)
            yield from expect(source, ">")
            add(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._xml_value(Parameter.of(key, tool.parameters))
            yield from source.space()
            separator = ", "
        yield from expect(source, "</function>")
        add("}")
        self._end_call()

    def _xml_value(self, parameter: Parameter) -> Waiting[None]:
        """A string is passed on as it comes. Any other value must be whole to show its type."""
        add = self._output.add_arguments
        if parameter.is_always_text:
            add('"')
            yield from self._pass_xml_text(lambda text: add(json.dumps(text, ensure_ascii=False)[1:-1]))
            add('"')
        else:
            pieces: list[str] = []
            yield from self._pass_xml_text(pieces.append)
            add(parameter.as_json("".join(pieces), self._is_enforced))

    def _pass_xml_text(self, sink: Sink) -> Waiting[None]:
        """A value on lines of its own ends only at a tag that starts a line, so it may mention the tag."""
        source = self._source
        closing = "\n</parameter>" if (yield from source.take("\n")) else "</parameter>"
        if not (yield from source.take("</parameter>")):
            yield from source.pass_until(closing, sink)
            if not (yield from source.take(closing)):
                raise Malformed

    def _name_call(self, name: str) -> Tool:
        if name not in self._tools:
            raise Malformed
        self._output.name_call(name)
        return self._tools[name]

    def _end_call(self) -> None:
        self._output.end_call()
        self._source.taken = []
