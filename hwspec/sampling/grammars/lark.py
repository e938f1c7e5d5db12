"""Writing a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.sampling.grammars.compiler import MAX_GRAMMAR_CHARS
from hwspec.sampling.grammars.rewriting import enforceable
from hwspec.text.schemas import Schema
from hwspec.text.vocabulary import Vocabulary

ANY_TEXT = r"/(?s:.*)/"
# As Python's `json.dumps` writes JSON, and so as models have mostly seen it. Fixed separators are forced tokens.
_ONE_LINE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_PLACE = re.compile(r"(?:at )?(\d+)\(\d+\): ")  # the line and column, in llguidance's errors


class Rules:
    """A grammar under construction. Its methods take and return expressions, such as `"a" rule_1?`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._special_ids, self._added_ids = vocabulary.special_ids, vocabulary.added_ids
        self._lines: list[str] = []
        self._owners: dict[int, str] = {}  # by line, from 1: what the user would call that part of the request
        self._nested: list[dict[str, str]] = []
        self._num_chars = 0

    def rule(self, expression: str, attribute: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._count(expression)
        self._lines.append(f"{name}{attribute}: {expression}")
        return name

    def owned_rule(self, owner: str, expression: str) -> str:
        name = self.rule(expression)
        self._owners[len(self._lines)] = owner
        return name

    def terminal(self, expression: str) -> str:
        """For many alternatives, which as a rule would each be parsed."""
        name = f"TERMINAL_{len(self._lines)}"
        self._count(expression)
        self._lines.append(f"{name}: {expression}")
        return name

    def tag(self, tag: str) -> str:
        """A tag of a format: its token if it is a special one, and otherwise its text."""
        return f"<[{self._special_ids[tag]}]>" if tag in self._special_ids else literal(tag)

    def first_tag(self, tag: str) -> str:
        """The same where free text could stand instead. Text that begins with the tag is then always taken for it."""
        return self.tag(tag) if tag in self._special_ids else self.shortest(literal(tag))

    def whole_tag(self, tag: str) -> str:
        """The same, but only as its one token if it has one. Otherwise a stray "<" would force all of the tag."""
        return f"<[{self._added_ids[tag]}]>" if tag in self._added_ids else self.first_tag(tag)

    def text_until(self, tag: str) -> str:
        """Any text, and the first `tag`."""
        return (
            f"{ANY_TEXT} {self.tag(tag)}" if tag in self._special_ids else self.shortest(f"{ANY_TEXT} {literal(tag)}")
        )

    def shortest(self, terminals: str) -> str:
        """It ends as soon as it matches, and then rules out any longer match."""
        return self.rule(terminals, "[lazy]")

    def json(self, owner: str, schema: Schema, whitespace: str | None = None, lenient: bool = False) -> str:
        """With `lenient`, keywords that cannot be enforced are left out, and otherwise they are an error."""
        if "x-guidance" in schema:
            raise InvalidInputError(
                f"{owner} has x-guidance, which is not supported; whitespace_pattern sets the spacing"
            )
        options: dict[str, Any] = _ONE_LINE
        if whitespace is not None:
            options = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
        return self.owned_rule(
            owner, "%json " + json.dumps(enforceable(schema) | {"x-guidance": options | {"lenient": lenient}})
        )

    def nested(self, grammar: str) -> str:
        """A whole grammar, whose names and options stay its own."""
        name = f"nested_{len(self._nested)}"
        self._count(grammar)
        self._nested.append({"name": name, "lark_grammar": grammar})
        return f"@{name}"

    def source(self, start: str) -> str:
        """In llguidance's JSON form."""
        own = {"name": "answer", "lark_grammar": "\n".join([*self._lines, f"start: {start}"])}
        return json.dumps({"grammars": [own, *self._nested]})

    def explain(self, fault: str, whole: str) -> str:
        """A compiler's fault, after the name of the part that has it, or else `whole`."""
        place = _PLACE.search(fault)
        if self._nested or not place or int(place[1]) not in self._owners:
            return f"{whole} cannot be enforced: {fault}"
        cause = _PLACE.sub("", fault).removeprefix("failed to compile JSON schema: ")
        return f"{self._owners[int(place[1])]} cannot be enforced: {cause}"

    def _count(self, text: str) -> None:
        self._num_chars += len(text)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise InvalidInputError(
                f"structured_outputs and the tools that are enforced may make a grammar of at most "
                f"{MAX_GRAMMAR_CHARS:,} characters"
            )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"
