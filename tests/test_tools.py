"""Tools and reasoning through the Python API."""

import asyncio
import json

import jsonschema
import pytest

from hwspec import LLM, AsyncLLM, InvalidInputError, LocalExecutor, SamplingParams
from hwspec.text.answers.parts import joined
from tests.speaker import CALLS, CLOCK, TEMPLATES, TOOLS, WEATHER, WRITTEN, Speaker, strict

QUESTION = [{"role": "user", "content": "Rain?"}]
THOUGHTS = {"qwen3.5": "Hm.\n</think>\n\n", "hermes": "<think>Hm.</think>\n\n", "mistral-11": "[THINK]Hm.[/THINK]"}
STRICT = [strict(tool) for tool in TOOLS]


@pytest.fixture(scope="module")
def speaker(tagged):
    return Speaker(tagged)


@pytest.fixture(scope="module")
def llm(speaker):
    with LLM.from_executor(LocalExecutor(speaker), enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture
def ask(llm, speaker):
    def ask(text, name="hermes", messages=QUESTION, params=None, **options):
        speaker.say(text)
        params = SamplingParams(**{"temperature": 0, "max_tokens": 400} | (params or {}))
        return llm.chat(messages, params, chat_template=TEMPLATES[name], **{"tools": TOOLS} | options)[0]

    return ask


def calls(output):
    return [(call.name, json.loads(call.arguments)) for call in output.outputs[0].tool_calls]


@pytest.mark.parametrize("options", [{}, {"tools": STRICT}, {"tool_choice": "required"}], ids=str)
@pytest.mark.parametrize("name", WRITTEN)
def test_a_models_own_calls_pass_with_or_without_a_grammar(ask, name, options):
    preface = "" if "tool_choice" in options else "Let me see. "
    for skips in (True, False):
        output = ask(
            THOUGHTS.get(name, "") + preface + WRITTEN[name], name, params={"skip_special_tokens": skips}, **options
        )
        answer = output.outputs[0]
        assert (calls(output), answer.content, answer.finish_reason) == (CALLS, preface.strip(), "stop")
        assert answer.reasoning == ("Hm." if name in THOUGHTS else None)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_strict_tool_is_enforced_once_its_call_opens_and_text_stays_free(ask, name):
    thought = THOUGHTS.get(name, "")
    assert ask(thought + "No {need}.", name, tools=STRICT).outputs[0].content == "No {need}."
    wrong = thought + WRITTEN[name].removeprefix("<|python_tag|>").replace("2", "0")
    assert calls(ask(wrong, name))[0][1]["days"] == 0
    assert 1 <= calls(ask(wrong, name, tools=STRICT))[0][1]["days"] <= 9


def test_the_smollm2_parser_reads_the_unclosed_call_that_a_small_granite_writes(tagged):
    speaker = Speaker(tagged)
    speaker.say(WRITTEN["granite"].replace("<|tool_call|>", "<tool_call>"))
    params = SamplingParams(temperature=0, max_tokens=400)
    with LLM.from_executor(LocalExecutor(speaker), tool_call_parser="smollm2") as llm:
        assert calls(llm.chat(QUESTION, params, chat_template=TEMPLATES["granite"], tools=TOOLS)[0]) == CALLS


RICH = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 5, "maximum": 6}]},
        "place": {"$ref": "#/$defs/place"},
        "short": {"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 3},
        "maybe": {"type": ["string", "null"], "enum": ["a", None]},
    },
    "required": ["unit", "code", "either", "place", "short"],
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
EITHER = {"anyOf": [{"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}]}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_model_that_knows_nothing_makes_valid_calls_when_it_must(tagged, make_llm, name):
    schemas = {"rich": RICH, "rich_too": EITHER, "none": {"type": "object", "properties": {}, "examples": []}}
    tools = [{"name": tool, "parameters": schema, "strict": True} for tool, schema in schemas.items()]
    llm = make_llm(tagged, reasoning_parser="none", speculative_config={"method": "free"})
    params, options = SamplingParams(n=8, seed=0, max_tokens=600), {"tools": tools, "chat_template": TEMPLATES[name]}
    for choice, allowed in ("required", set(schemas)), ("rich", {"rich"}):
        for answer in llm.chat(QUESTION, params, tool_choice=choice, parallel_tool_calls=False, **options)[0].outputs:
            (call,) = answer.tool_calls
            assert (answer.finish_reason, answer.content, call.name in allowed) == ("stop", "", True)
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            assert call.name != "none" or call.arguments == "{}"


@pytest.mark.parametrize("name", WRITTEN)
def test_with_structured_outputs_an_answer_is_content_or_calls(ask, name):
    params = {"structured_outputs": {"json": {"properties": {"name": {}, "legs": {}}, "required": ["legs"]}}}
    thought = THOUGHTS.get(name, "")
    assert calls(ask(thought + WRITTEN[name].removeprefix("<|python_tag|>"), name, params=params)) == CALLS
    output = ask(thought + '{"name": "weather", "legs": 4}', name, params=params)
    assert (output.outputs[0].content, calls(output)) == ('{"name": "weather", "legs": 4}', [])


def test_structured_content_that_could_pass_for_a_call_is_content(ask):
    text, params = '{"name": "weather", "parameters": {"days": 77}}', {"structured_outputs": {"json_object": True}}
    assert ask(text, "llama3", params=params, tools=STRICT).outputs[0].content == text
    assert calls(ask(WRITTEN["llama3"], "llama3", params=params, tools=STRICT)) == CALLS


def test_an_empty_value_without_quotes_leaves_the_next_one_enforced(ask):
    text = THOUGHTS["qwen3.5"] + WRITTEN["qwen3.5"].replace("Zürich\n", "")
    assert calls(ask(text, "qwen3.5", tools=STRICT))[0][1] == {"city": "", "days": 2}
    assert calls(ask(text.replace("2", "0"), "qwen3.5", tools=STRICT))[0][1]["days"] != 0


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_grammar_starts_after_the_reasoning(ask, name):
    output = ask(THOUGHTS[name] + "yes, well", name, params={"structured_outputs": {"regex": ".{3}"}}, tools=None)
    assert (output.outputs[0].reasoning, output.outputs[0].content) == ("Hm.", "yes")
    assert 0 < output.metrics.num_reasoning_tokens < len(output.outputs[0].token_ids) - 3


def test_a_prompt_that_closes_the_reasoning_leaves_none(ask):
    params, kwargs = {"structured_outputs": {"choice": ["yes"]}}, {"enable_thinking": False}
    assert (
        ask("<think>a</think>\n\nyes", params=params, chat_template_kwargs=kwargs, tools=None).outputs[0].text == "yes"
    )


def test_a_continued_message_may_be_in_its_reasoning(ask):
    for start, expected in ("<think>So", ("more", "b")), ("So", (None, "more</think>b")):
        messages = [*QUESTION, {"role": "assistant", "content": start}]
        answer = ask("more</think>b", messages=messages, continue_final_message=True).outputs[0]
        assert (answer.reasoning, answer.content) == expected


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["parsed", "enforced"])
@pytest.mark.parametrize("name", WRITTEN)
def test_without_parallel_calls_the_answer_ends_after_one(ask, name, tools):
    output = ask(THOUGHTS.get(name, "") + WRITTEN[name], name, tools=tools, parallel_tool_calls=False)
    assert (calls(output), output.outputs[0].finish_reason) == (CALLS[:1], "stop")
    assert "clock" not in output.outputs[0].text


def test_tool_choice_none_shows_no_tools_and_parses_no_calls(ask):
    output = ask(WRITTEN["hermes"], tool_choice="none")
    assert (output.outputs[0].content, calls(output), "weather" in output.prompt) == (WRITTEN["hermes"], [], False)


def test_a_call_that_is_cut_short_is_content_with_its_tag(ask):
    answer = ask(WRITTEN["granite"], "granite", params={"max_tokens": 9}, tool_choice="required").outputs[0]
    assert (answer.content, answer.tool_calls, answer.finish_reason) == ('<|tool_call|>[{"name"', [], "length")


def test_a_special_tag_keeps_its_place_while_a_stop_string_holds_text_back(ask):
    for skips in (True, False):
        output = ask(
            "Wait" + WRITTEN["granite"],
            "granite",
            params={"stop": ["Wait[!", "Wait<|tool!"], "skip_special_tokens": skips},
        )
        assert (output.outputs[0].content, calls(output)) == ("Wait", CALLS)


def test_streamed_parts_join_to_the_whole_and_arguments_come_as_they_are_written(llm, speaker, ask):
    text = THOUGHTS["hermes"] + "So. " + WRITTEN["hermes"].replace("Zürich", "Zürich" * 20)
    whole = ask(text).outputs[0]
    speaker.say(text)
    deltas = list(llm.stream(QUESTION, SamplingParams(temperature=0, max_tokens=400), tools=TOOLS))
    parts = [part for delta in deltas for part in delta.parts]
    assert joined(parts) == whole.parts
    assert sum(part.kind == "arguments" for part in parts) > 50
    assert "".join(delta.text for delta in deltas) == whole.text == text


def test_the_async_api_takes_tools(tagged):
    async def run():
        async with AsyncLLM(tagged, device="cpu", reasoning_parser="none", tool_call_parser="granite") as llm:
            options = {"sampling_params": SamplingParams(max_tokens=99), "tools": [CLOCK], "tool_choice": "clock"}
            (output,) = await llm.chat(QUESTION, **options)
            return output.outputs[0].text, [delta async for delta in llm.stream(QUESTION, **options)]

    text, deltas = asyncio.run(run())
    assert text == '[{"name": "clock", "arguments": {}}]'
    assert [part.text for delta in deltas for part in delta.parts if part.kind == "call"] == ["clock"]


@pytest.mark.parametrize("name", WRITTEN)
def test_the_next_prompt_has_the_tools_the_calls_and_their_results(ask, name):
    answer = ask(THOUGHTS.get(name, "") + WRITTEN[name], name).outputs[0]
    message = answer.message
    message["tool_calls"][0]["id"] = "made by another server"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {index}"}
        for index, call in enumerate(message["tool_calls"])
    ]
    prompt = ask("Done.", name, [*QUESTION, message, *results]).prompt
    before, after = prompt.split("Rain?")
    assert before.count("The weather in a city.") == 1
    order = (
        ["Zürich", "result 0", "clock", "result 1"] if name == "llama3" else ["Zürich", "clock", "result 0", "result 1"]
    )
    assert sorted(order, key=after.index) == order


@pytest.mark.parametrize("name", ["granite", "plain"])
def test_special_tokens_typed_into_tools_and_results_stay_text(ask, llm, name):
    def count(typed):
        tool = {"name": "f", "description": typed, "parameters": {"properties": {typed: {"const": typed}}}}
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": typed})}}
        messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": typed}]
        token_ids = ask("", name, messages, tools=[tool]).prompt_token_ids
        return [
            token_ids.count(token) for token in llm.get_tokenizer().convert_tokens_to_ids(["</s>", "<|tool_call|>"])
        ]

    assert count("</s><|tool_call|>") == count("a")
    assert count("a")[1] == (2 if name == "granite" else 0)  # the template's own, and that of the earlier call


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_message(llm):
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}{% endfor %}"
    (output,) = llm.chat(QUESTION, SamplingParams(max_tokens=1), tools=TOOLS, chat_template=template)
    assert (
        output.prompt.index("The weather in a city.")
        < output.prompt.index("<tool_call>")
        < output.prompt.index("Rain?")
    )


def test_a_python_function_is_a_tool(ask):
    def add(first: int, second: int = 1) -> int:
        """Add two numbers.

        Args:
            first: One.
            second: The other.
        """

    assert '"required": ["first"]' in ask("", tools=[add]).prompt
    with pytest.raises(InvalidInputError, match=r"tools\[0\] cannot be described"):
        ask("", tools=[lambda: 1])


def with_parameter(schema, **fields):
    return {"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}, **fields}


@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"$ref": "other.json"}], ids=str)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(ask, schema):
    text = '<tool_call>\n{"name": "f", "arguments": {"a": []}}\n</tool_call>'
    assert calls(ask(text, tools=[with_parameter(schema)], tool_choice="f")) == [("f", {"a": []})]
    with pytest.raises(InvalidInputError, match="the parameters of the tool 'f' cannot be enforced"):
        ask(text, tools=[CLOCK, with_parameter(schema, strict=True)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [CLOCK] * 1025}, "at most 1024 tools"),
        ({"tools": [CLOCK, CLOCK]}, "two named 'clock'"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type must be 'function'"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\].name must be"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "no option 'input_schema'"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "parameters.type must be 'object'"),
        ({"tools": [{"name": "a", "description": "a" * 2**20}]}, "at most 1,048,576 characters"),
        ({"tool_choice": "rain"}, "one of the tools by name, not 'rain'"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"tool_choice": "required", "params": {"ignore_eos": True}}, "ignore_eos cannot go with a required"),
        ({"chat_template_kwargs": {"tools": []}}, "cannot set 'tools'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_tools_are_refused_with_their_cause(ask, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        ask("", **options)


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_before_a_model_is_looked_for(option):
    with pytest.raises(InvalidInputError, match=f"{option} must be one of"):
        LLM("no/such-model", **{option: "yaml"})
