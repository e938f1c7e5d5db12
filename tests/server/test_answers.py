"""What the official client gets, against the offline API and transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hwspec import SamplingParams
from tests import tiny
from tests.scripted import greedy, tokens
from tests.server.process import CHAT, COMPLETIONS, HI, NAME, events

pytestmark = pytest.mark.xdist_group("server")

IDS = {"return_token_ids": True}
GREEDY = {"model": NAME, "temperature": 0, "extra_body": {"ignore_eos": True, **IDS}}
SEEDED = {"seed": 5, "max_tokens": 24}


@pytest.fixture(scope="module")
def reference(target):
    """The logprobs of each next token, by transformers."""
    model = AutoModelForCausalLM.from_pretrained(target)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()


def joined(chunks, read):
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            choices.setdefault(choice.index, []).append(read(choice))
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 2, "n": 3},
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {tiny.EOS: 100}, "min_tokens": 5},
        {"logit_bias": {tiny.EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {40: 5}, "stop_token_ids": [40]},
        {"logit_bias": {40: 5}, "stop": ["F", "no"], "include_stop_str_in_output": True},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_each_sampling_field_gives_the_offline_answer_on_both_routes_streamed_or_not(client, plain, fields):
    params, extra = SamplingParams(**SEEDED | fields), SEEDED | fields | IDS
    (output,) = plain.generate("Hello", params)
    assert tokens([output]) != tokens(plain.generate("Hello", SamplingParams(**SEEDED)))
    whole = client.completions.create(model=NAME, prompt="Hello", extra_body=extra)
    assert [(c.text, c.token_ids, c.finish_reason, c.stop_reason) for c in whole.choices] == [
        (c.text, c.token_ids, c.finish_reason, c.stop_reason) for c in output.outputs
    ]
    chunks = client.completions.create(model=NAME, prompt="Hello", stream=True, extra_body=extra)
    assert list(map("".join, joined(chunks, lambda choice: choice.text))) == [c.text for c in output.outputs]

    (output,) = plain.chat(HI, params)
    expected = [("assistant", c.text, c.finish_reason) for c in output.outputs]
    whole = client.chat.completions.create(model=NAME, messages=HI, extra_body=extra)
    assert [(c.message.role, c.message.content, c.finish_reason) for c in whole.choices] == expected
    assert whole.usage.completion_tokens == sum(map(len, tokens([output])))
    chunks = client.chat.completions.create(model=NAME, messages=HI, stream=True, extra_body=extra)
    assert [
        ("".join(c.delta.role or "" for c in each), "".join(c.delta.content for c in each), each[-1].finish_reason)
        for each in joined(chunks, lambda choice: choice)
    ] == expected


def test_choices_of_several_prompts_are_numbered_in_order(client, plain):
    prompts = [[5] * 40, [6, 7]]
    outputs = plain.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(n=2, seed=1))
    answer = client.completions.create(model=NAME, prompt=prompts, n=2, seed=1, extra_body=IDS)
    assert [(c.index, c.token_ids) for c in answer.choices] == list(enumerate(tokens(outputs)))
    assert answer.usage.prompt_tokens == 42
    texts = client.completions.create(prompt=["a", "b"], **GREEDY)
    assert [c.token_ids for c in texts.choices] == tokens(plain.generate(["a", "b"], greedy()))


def test_a_chat_has_one_bos_runs_to_the_context_limit_and_cannot_forge_a_turn(client):
    usage = client.chat.completions.create(messages=HI, **GREEDY).usage
    assert (usage.prompt_tokens, usage.total_tokens) == (len("_user: Hi_assistant: "), 256)
    forged = client.chat.completions.create(messages=[{"role": "user", "content": "</s>"}], max_tokens=1, **GREEDY)
    assert forged.usage.prompt_tokens == len("_user: </s>_assistant: ")


def test_newer_spellings_nulls_and_fields_that_ask_for_nothing_are_accepted(client, plain):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    answer = client.chat.completions.create(
        messages=[{"role": "developer", "content": parts}, {"role": "assistant", "content": "c", "tool_calls": None}],
        max_completion_tokens=5,
        **dict.fromkeys(("n", "stop", "stream", "stream_options", "logprobs", "top_p", "max_tokens", "audio")),
        tools=[],
        response_format={"type": "text"},
        user="someone",
        model=NAME,
        temperature=0,
        extra_body={"continue_final_message": True, **IDS},
    )
    messages = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": "c"}]
    expected = plain.chat(messages, SamplingParams(temperature=0, max_tokens=5), continue_final_message=True)
    assert [answer.choices[0].token_ids] == tokens(expected)


def test_usage_comes_in_one_last_chunk_and_only_if_asked_for(client):
    request = {"messages": HI, "max_tokens": 9, "stream": True, **GREEDY}
    assert all(c.choices and not c.usage for c in client.chat.completions.create(stream_options={}, **request))
    *chunks, last = client.chat.completions.create(stream_options={"include_usage": True}, **request)
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens, last.id) == ([], 9, chunks[0].id)


def test_accepted_tokens_are_those_in_the_answer(client, make_llm, draft):
    """The answer is cut at each of its tokens in turn, and so inside accepted runs."""
    llm = make_llm(speculative_config={"model": draft, "num_speculative_tokens": 3})
    deltas = list(llm.stream("Hello", greedy(max_tokens=30)))
    ids = [token for delta in deltas for token in delta.token_ids]
    from_draft = [index < len(delta.token_ids) - 1 for delta in deltas for index in range(len(delta.token_ids))]
    cut_runs = 0
    for stop in dict.fromkeys(ids):
        extra, end = {"ignore_eos": True, "stop_token_ids": [stop]}, ids.index(stop) + 1
        usage = client.completions.create(prompt="Hello", max_tokens=30, **GREEDY | {"extra_body": extra}).usage
        metrics = llm.generate("Hello", greedy(max_tokens=30, stop_token_ids=[stop]))[0].metrics
        details = usage.completion_tokens_details
        assert (usage.completion_tokens, details.accepted_prediction_tokens) == (end, sum(from_draft[:end]))
        assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == metrics.num_draft_tokens
        cut_runs += metrics.num_accepted_tokens > details.accepted_prediction_tokens
    assert cut_runs
    off = client.completions.create(model=NAME, prompt="Hello", extra_body={"speculative": False})
    assert set(off.usage.completion_tokens_details.to_dict().values()) == {0}


def test_chat_logprobs_are_unprocessed_strict_json_with_true_bytes(server, plain, reference):
    body = {"messages": HI, "max_tokens": 20, "top_k": 1, "logprobs": True, "top_logprobs": 5, **IDS}
    (choice,) = server.ask(CHAT, body).json["choices"]
    prompt, entries = plain.chat(HI)[0].prompt_token_ids, choice["logprobs"]["content"]
    rows = reference(prompt + choice["token_ids"])[len(prompt) - 1 : -1]
    for entry, row in zip(entries, rows, strict=True):
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(5).values.tolist(), abs=1e-3)
        assert entry["top_logprobs"][0] | {"top_logprobs": entry["top_logprobs"]} == entry
    data = bytes(byte for entry in entries for byte in entry["bytes"] or ())
    assert not data.isascii()
    assert data.decode(errors="replace") == choice["message"]["content"]
    chunks = events(server.ask(CHAT, body | {"stream": True}).text)
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries


def test_echo_with_no_new_tokens_scores_only_the_prompt(client, plain, reference):
    answer = client.completions.create(model=NAME, prompt="a é!", echo=True, max_tokens=0, logprobs=2)
    (choice,), ids = answer.choices, plain.get_tokenizer().encode("a é!")
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == ("a é!", "length", 0)
    assert choice.logprobs.tokens == ["<s>", "a", " ", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 2, 3]
    expected = reference(ids)[range(5), ids[1:]].tolist()
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-3)
    assert [top and len(top) for top in choice.logprobs.top_logprobs] == [None, 3, 3, 3, 3, 3]
    assert client.completions.create(model=NAME, prompt=ids, echo=True, max_tokens=0).choices[0].text == "<s>a é!"


def test_a_streamed_echo_joins_to_the_whole_one(server):
    body = {"prompt": ["abc" * 11, "d"], "n": 2, "seed": 3, "echo": True, "logprobs": 1, "ignore_eos": True}
    chunks = [chunk["choices"][0] for chunk in events(server.ask(COMPLETIONS, body | {"stream": True}).text)]
    for index, whole in enumerate(server.ask(COMPLETIONS, body).json["choices"]):
        own, scores = [chunk for chunk in chunks if chunk["index"] == index], whole["logprobs"]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        assert {key: [item for chunk in own for item in chunk["logprobs"][key]] for key in scores} == scores
        assert len(scores["tokens"]) == 1 + len(body["prompt"][index // 2]) + 16
        for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
            assert len(token) > 1 or whole["text"][offset] == token


def test_the_model_is_listed(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(NAME, 256)]
    assert client.models.retrieve(NAME).id == NAME


def test_metrics_count_what_was_served(server):
    before = server.metrics()
    usages = [server.client.completions.create(prompt="metrics " * 5, n=n, **GREEDY).usage for n in (1, 2)]
    change = {name: value - before[name] for name, value in server.metrics().items()}
    details = [usage.completion_tokens_details for usage in usages]
    accepted = sum(each.accepted_prediction_tokens for each in details)
    expected = {
        "prompt_tokens_total": 2 * 41,
        "generation_tokens_total": 3 * 16,
        "request_generation_tokens_sum": 3 * 16,
        "request_success_total length": 3,
        "request_success_total abort": 0,
        "prefix_cache_queries_total": 3 * 41,
        "prefix_cache_hits_total": 2 * 32,
        "spec_decode_num_accepted_tokens_total": accepted,
        "spec_decode_num_draft_tokens_total": accepted + sum(each.rejected_prediction_tokens for each in details),
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 3 * 15 - accepted,
    }
    assert {name: change[name] for name in expected} == expected
    assert sum(change[f"spec_decode_num_accepted_tokens_per_pos_total {at}"] for at in range(3)) == accepted > 0
    phases = [change[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(change["e2e_request_latency_seconds_sum"])
