"""The form that an answer must have."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwspec import vllm_options
from hwspec.errors import InvalidInputError
from hwspec.options import Options, refusal
from hwspec.text.schemas import MAX_SCHEMA_CHARS, read_schema

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_BLANK = r"(?:[ \t\n\r]|\\[tnr]|\\x(?:20|0[9aAdD]))"
# Up to eight blanks or classes of them, each with an upper bound below 100.
_BOUNDED_WHITESPACE = re.compile(rf"(?:(?:{_BLANK}|\[{_BLANK}{{1,8}}\])(?:\?|\{{\d\d?(?:,\d\d?)?\}})?){{1,8}}")


@dataclass(kw_only=True)
class StructuredOutputsParams(Options, metaclass=vllm_options.TakesVllmOptions):
    """Holds an answer to one form: give `json`, `json_object`, `regex`, `choice` or `grammar`. See `docs/agents.md`.

    >>> params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    """

    json: Any = None  # a schema as a dict, a string or a pydantic class; a dict once checked
    json_object: bool | None = None  # any JSON object
    regex: str | None = None  # which the whole answer matches
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark's syntax, or llama.cpp's GBNF
    whitespace_pattern: str | None = None  # may stand between the parts of JSON, which is otherwise on one line
    disable_any_whitespace: bool = False  # True says only that there is no `whitespace_pattern`

    def __post_init__(self) -> None:
        self._check_flags("json_object", "disable_any_whitespace")
        if len(given := self._given_kinds()) != 1:
            found = " and ".join(given) or "none"
            raise InvalidInputError(f"structured_outputs takes exactly one of {', '.join(_KINDS)}, and has {found}")
        if self.json is not None:
            self.json = read_schema("structured_outputs.json", self.json)
        if self.choice is not None:
            self.choice = _choices(self.choice)
        for name in ("regex", "grammar"):
            if (text := getattr(self, name)) is not None:
                _check_text(name, text)
        if self.whitespace_pattern is not None:
            self._check_whitespace(is_json=given[0].startswith("json"))

    @property
    def kind(self) -> str:
        """The name of the field that was given."""
        return self._given_kinds()[0]

    def _given_kinds(self) -> list[str]:
        return [name for name in _KINDS if getattr(self, name) is not None and getattr(self, name) is not False]

    @staticmethod
    def _vllm_no_ops(given: Mapping[str, Any]) -> vllm_options.NoOps:
        return vllm_options.OF_STRUCTURED_OUTPUTS

    def __hash__(self) -> int:
        return hash((self.json_object, self.regex, self.grammar))

    def _check_whitespace(self, is_json: bool) -> None:
        if not is_json or self.disable_any_whitespace:
            raise InvalidInputError(
                "structured_outputs.whitespace_pattern needs json or json_object, without disable_any_whitespace"
            )
        pattern = self.whitespace_pattern
        if not isinstance(pattern, str) or (pattern and not _BOUNDED_WHITESPACE.fullmatch(pattern)):
            expected = r"a regex of spaces, tabs and line ends with upper bounds below 100, such as '[ \n]{0,20}'"
            raise refusal("structured_outputs.whitespace_pattern", expected, pattern)


def checked_structure(given: object) -> StructuredOutputsParams | None:
    """A checked copy of the `structured_outputs` field, which may be a dict."""
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        return StructuredOutputsParams(**given)
    if not isinstance(given, StructuredOutputsParams | None):
        raise refusal("structured_outputs", "a StructuredOutputsParams, such as one with json=schema", given)
    return given and replace(given)


def structure_of(checked: object) -> StructuredOutputsParams | None:
    assert isinstance(checked, StructuredOutputsParams | None)
    return checked


def _choices(given: object) -> list[str]:
    if not (isinstance(given, list | tuple) and given and all(isinstance(each, str) for each in given)):
        raise refusal("structured_outputs.choice", "a list of at least one string", given)
    _check_text("choice", "|" + "|".join(given))
    return list(given)


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str) or not text:
        raise refusal(f"structured_outputs.{name}", "a non-empty string", text)
    if len(text) > MAX_SCHEMA_CHARS:
        raise InvalidInputError(f"structured_outputs.{name} may have at most {MAX_SCHEMA_CHARS:,} characters")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise InvalidInputError(f"structured_outputs.{name} is not valid Unicode at character {surrogate.start()}")
