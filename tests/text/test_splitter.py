"""The parser of reasoning and tool calls, on texts that are cut anywhere."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwspec.text.answers.form import AnswerForm
from hwspec.text.answers.parts import calls_of, joined, text_of, without_broken_calls
from hwspec.text.answers.splitter import Splitter
from hwspec.text.reasoning import PARSERS
from hwspec.text.tools.formats import FORMATS, find_format
from hwspec.text.tools.toolset import read_toolset
from tests.speaker import CALLS, TEMPLATES, TOOLS, WRITTEN

THINK = PARSERS["qwen3"]
KNOWN = [name for name in WRITTEN if name != "plain"]


def form_of(name, tools=TOOLS, reasoning=THINK):
    return AnswerForm(reasoning, read_toolset(tools, "auto", True), find_format(None, TEMPLATES[name]))


def split(form, text, cuts=()):
    splitter, parts = Splitter(form, {}), []
    for start, end in pairwise([0, *sorted(min(cut, len(text)) for cut in cuts), None]):
        splitter.push(text[start:end], is_last=end is None)
        parts += splitter.take()
    return joined(parts)


def parse(form, text):
    """Reasoning, content and calls, which must be the same when the text comes a character at a time."""
    assert split(form, text) == split(form, text, range(len(text) + 1))
    parts = without_broken_calls(split(form, text))
    calls = [(call.name, json.loads(call.arguments.encode())) for call in calls_of(parts)]
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls


@pytest.mark.parametrize("name", KNOWN)
def test_each_formats_calls_are_found_after_reasoning_and_content(name):
    assert parse(form_of(name), WRITTEN[name]) == ("", "", CALLS)
    text = f"<think>\nI need {WRITTEN[name]}.\n</think>\n\nOne moment.\n\n{WRITTEN[name]}\n"
    assert parse(form_of(name), text) == (f"I need {WRITTEN[name]}.", "One moment.", CALLS)


@pytest.mark.parametrize("name", KNOWN)
def test_a_format_writes_calls_as_its_models_do(name):
    assert form_of(name).format.write(CALLS, {}) == WRITTEN[name].removeprefix("<|python_tag|>")


_PIECES = ["", "<", '"', "\\", "{", "}", "]", ",", "\n", " ", "x" * 70, "</think>", "<tool_call>", "</parameter>"]


@pytest.mark.parametrize("name", KNOWN)
@settings(max_examples=120)
@given(
    edits=st.lists(st.tuples(st.integers(0, 220), st.integers(0, 4), st.sampled_from(_PIECES)), max_size=3),
    length=st.none() | st.integers(0, 220),
    cuts=st.lists(st.integers(0, 300), max_size=40),
    before=st.sampled_from(["", " ", "Well. ", "<think>a\n</think>\n\n"]),
)
def test_streamed_and_whole_parses_agree_and_lose_nothing(name, edits, length, cuts, before):
    text = before + WRITTEN[name]
    for place, removed, added in edits:
        text = text[:place] + added + text[place + removed :]
    text = text[:length]
    assert split(form_of(name), text, cuts) == split(form_of(name), text)
    reasoning, content, calls = parse(form_of(name), text)
    if not calls and not text.lstrip().startswith("<think>"):
        assert content == text
    assert (reasoning + content + json.dumps(calls)).count("x") >= text.count("x")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "weather", "arguments": {"city": "Oslo"}',
        '{"name": "weather", "arguments": {"city": "Oslo",}}',
        '{"name": "weather", "arguments": {"days": NaN}}',
        '{"name": "weather", "arguments": {"city": "\\q"}}',
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "why": "to know", "arguments": {}}',
        '{"name": "weather", "name": "clock"}',
        "{'name': 'weather'}",
        '{"name": "unknown", "arguments": {}}',
        '{"arguments": {}}',
        "[]",
        "weather(city='Oslo')",
        "<function=weather>\n<parameter=city>\nOslo",
        '{"name": "weather", "arguments": {"a": ' + "[" * 3000 + "]" * 3000 + "}}",
    ],
    ids=lambda body: body[:60],
)
def test_a_malformed_call_is_content_and_a_later_call_is_found(body):
    text = f"Look: <tool_call>\n{body}\n</tool_call>"
    assert parse(form_of("hermes"), text) == ("", text, [])
    if "<parameter" not in body:
        assert parse(form_of("hermes"), text + WRITTEN["hermes"]) == ("", text, CALLS)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments":{"city":"a"},"name":"weather"}', {"city": "a"}),
        ('{"type": "function", "name": "weather", "parameters": {"city": "a"}, "id": "1"}', {"city": "a"}),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"a\\"}"}', {"city": "a"}),
        ('{"name": "weather", "arguments": {"city": "a\n\tb"}}', {"city": "a\n\tb"}),
        ('{"name": "weather", "arguments": {"city": "}</tool_call>\\""}}', {"city": '}</tool_call>"'}),
        ('{"name": "weather", "arguments": "{\\"city\\": \\"\\ud83d\\"}"}', {"city": "\ud83d"}),
        ('{"name": "weather"}', {}),
    ],
)
def test_a_call_may_be_written_in_other_ways_and_lack_its_closing_tag(body, arguments):
    for closing in ("</tool_call>", ""):
        assert parse(form_of("hermes"), f"<tool_call>{body}{closing}") == ("", "", [("weather", arguments)])


def test_a_short_malformed_call_is_never_sent_and_a_long_one_is_taken_back():
    start = '<tool_call>{"name": "weather", "arguments": {"city": "'
    assert [part.kind for part in split(form_of("hermes"), start + "a")] == ["content"]
    kinds = [part.kind for part in split(form_of("hermes"), start + "a" * 70)]
    assert kinds == ["call", "arguments", "call_broken", "content"]


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 3}', '{"city": "Oslo"}', ' {"name": "weather"} is JSON', 'Say {"name": "clock"}']
)
def test_json_without_an_opening_tag_is_a_call_only_if_it_looks_like_one(text):
    assert parse(form_of("llama3"), text) == ("", text, [])
    assert parse(form_of("llama3"), WRITTEN["llama3"].removeprefix("<|python_tag|>"))[2] == CALLS


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"\n\n  b </parameter> \n', '"a"\n\n  b </parameter> \n'),
        ({"type": "string"}, "", ""),
        ({"type": "string", "pattern": "^[0-9]+$"}, "007", "007"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12", "12"),
        ({"type": "string", "minLength": 1}, '"a"', '"a"'),
        ({"allOf": [{"type": "string"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"enum": ["1", "null"]}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"a"', '"a"'),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/list"}, "[1, 2]", [1, 2]),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_without_quotes_gets_the_type_of_its_schema(schema, written, value):
    tool = {
        "name": "f",
        "parameters": {
            "properties": {"a": schema},
            "$defs": {"list": {"type": "array"}, "loop": {"$ref": "#/$defs/loop"}},
        },
    }
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(form_of("qwen3.5", [tool]), text)[2] == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("is_open", "text", "expected"),
    [
        (False, "\n<think>a</think>\n\n\n b ", ("a", "\n b ")),
        (False, " b <think>a</think>", ("", " b <think>a</think>")),
        (False, "<think>never closed </thi", ("never closed </thi", "")),
        (False, "<thin", ("", "<thin")),
        (True, "a</think>b</think>", ("a", "b</think>")),
    ],
)
def test_reasoning_stands_only_at_the_start(is_open, text, expected):
    assert parse(AnswerForm(replace(THINK, is_open=is_open)), text)[:2] == expected


def test_structured_content_may_mention_a_call():
    text = json.dumps({"example": '<tool_call>{"name": "clock"}'}).replace("\\", "")
    assert parse(replace(form_of("hermes"), is_structured=True), text) == ("", text, [])


def test_ids_differ_and_are_short_where_the_template_needs_that():
    for name, pattern in ("hermes", "call_[0-9a-f]{24}"), ("mistral", "[A-Za-z0-9]{9}"):
        ids = {call.id for call in calls_of(split(form_of(name), WRITTEN[name]))}
        assert [bool(re.fullmatch(pattern, each)) for each in ids] == [True, True]


def test_a_parsers_name_overrides_the_template_and_an_unknown_format_is_not_guessed():
    assert find_format("granite", TEMPLATES["hermes"]) == FORMATS["granite"]
    assert find_format(None, "<tool_call>{{ name }}<arg_key>") is None
