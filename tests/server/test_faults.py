"""Bad requests, and clients that leave."""

import http.client
import json
from contextlib import closing

import openai
import pytest

from hwspec.server.gate import MAX_BODY_BYTES
from tests.scripted import greedy
from tests.server.process import CHAT, COMPLETIONS, HI, NAME, events, reply, until
from tests.server.puppet import POISON

pytestmark = pytest.mark.xdist_group("server")

LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "temperature": 0}
IMAGE = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": None}, "prompt is required"),
    ({"prompt": ["a", 1]}, "prompt must be a string, a list of token ids"),
    ({"prompt": [[3], [264]]}, "prompt 1: token id 264"),
    ({"prompt": [-(10**30)]}, "outside the vocabulary"),
    ({"prompt": "a" * 300}, "too long"),
    ({"prompt": "a" * 2**20}, "too long"),
    ({"prompt": "\ud800"}, "Unicode"),
    ({"prompt": ["a"] * 100, "n": 100}, "holds at most 1088"),
    ({"prompt": ["a" * 250] * 8, "n": 128, "echo": True, "logprobs": 20}, "echo would return"),
    ({"max_tokens": 255}, "maximum context length is 256"),
    ({"max_tokens": -1}, "max_tokens must be"),
    ({"temperature": float("nan")}, "temperature must be"),
    ({"temperature": "1"}, "temperature"),
    ({"n": 129}, "n must be an integer from 1 to 128"),
    ({"n": True}, "n must be"),
    ({"logprobs": 21}, "logprobs must be"),
    ({"stop": ["a"] * 65}, "at most 64"),
    ({"stop": "a" * 1025}, "1024 characters"),
    ({"logit_bias": {"a": 1}}, "logit_bias must be"),
    ({"logit_bias": {"264": 1}}, "outside the vocabulary"),
    ({"suffix": "b"}, "'suffix' is not supported"),
    ({"best_of": 2}, "'best_of' is not supported"),
    ({"metadata": [[]] * 2**19}, "at most 524,288 strings, lists and objects"),
    ({"temprature": 1}, "did you mean 'temperature'"),
]
BAD_CHATS = [
    ({"tools": [{"type": "function"}]}, "tools[0].name must be"),
    ({"response_format": {"type": "yaml"}}, "response_format must be of the type"),
    ({"guided_json": {}}, "use 'structured_outputs' with 'json'"),
    ({"chat_template": "{{ 1 }}"}, "'chat_template' is not supported"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "true or false"),
    ({"chat_template_kwargs": {"messages": True}}, "cannot set 'messages'"),
    ({"messages": []}, "messages must be"),
    ({"messages": ["Hi"]}, "messages must be"),
    ({"messages": IMAGE}, "messages[0].content must be a string or a list of text parts"),
    ({"messages": [*HI, {"role": "user"}]}, "messages[1].content is required"),
    ({"messages": [{"role": "narrator", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": "</s>" * 300}]}, "the conversation is too long"),
    ({"messages": [HI[0] | {"x": [0] * 2**18}]}, "at most 262,144 fields and values"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"max_completion_tokens": 250}, "maximum context length"),
]
BAD_BODIES = [b"{", b"[]", b"", b"\xff\xfe{", b"[" * 100_000, b'{"n": ' + b"9" * 5000 + b"}"]


def test_each_bad_request_gets_its_cause_and_a_good_stream_beside_them_finishes(server, plain):
    with server.cue("hold"):
        good = server.send(COMPLETIONS, LONG | {"stream": True})
        until(lambda: server.has_load(running=1))
        for path, base, cases in (COMPLETIONS, {"prompt": "a"}, BAD_COMPLETIONS), (CHAT, {"messages": HI}, BAD_CHATS):
            for number, (fields, cause) in enumerate(cases):
                answer = server.ask(path, base | fields | {"stream": bool(number % 2)})
                assert answer.status == 400, cause
                assert cause in answer.error["message"]
                assert answer.error.keys() == {"message", "type", "param", "code"}
        for body in BAD_BODIES:
            answer = server.ask(COMPLETIONS, body)
            assert (answer.status, "JSON" in answer.error["message"]) == (400, True)
    text = "".join(chunk["choices"][0]["text"] for chunk in events(reply(good).text))
    assert text == plain.generate("a", greedy(max_tokens=250))[0].outputs[0].text


def test_the_client_raises_its_own_errors(server, client):
    with pytest.raises(openai.NotFoundError, match=NAME) as refused:
        client.completions.create(model="other", prompt="a")
    assert refused.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=NAME, messages=HI, response_format={"type": "yaml"}, stream=True)
    assert refused.value.param == "response_format"
    assert server.ask(COMPLETIONS, {"prompt": "a", "temperature": -1}).error["param"] == "temperature"
    for length in (250, 300, 2**17):
        error = server.ask(CHAT, {"messages": [{"role": "user", "content": "a" * length}], "max_tokens": 9}).error
        assert (error["code"], "maximum context length" in error["message"]) == ("context_length_exceeded", True)
    assert [server.ask(path).status for path in ("/v1/models/other", "/nowhere", CHAT)] == [404, 404, 405]


def test_values_at_the_limits_are_served(server):
    extremes = {"seed": -(10**40), "top_k": 10**40, "n": 128, "stop": ["z" * 1024] * 64, "logprobs": 20}
    assert server.ask(COMPLETIONS, {"prompt": "a", "max_tokens": 2, **extremes}).status == 200
    assert server.ask(COMPLETIONS, {"prompt": "a" * 250, "max_tokens": 5}).status == 200
    assert server.ask(COMPLETIONS, b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)).status == 200


def test_head_asks_for_health_too(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("HEAD", "/health")
    assert reply(connection).status == 200


def test_a_history_with_a_tool_call_is_served(server):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function"}]}
    messages = [*HI, call, {"role": "tool", "content": "4", "tool_call_id": "1"}]
    assert server.ask(CHAT, {"messages": messages, "max_tokens": 1}).status == 200


def test_a_body_past_the_limit_is_refused_whether_or_not_its_length_is_declared(server):
    assert server.ask(COMPLETIONS, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}).status == 413
    assert server.ask(COMPLETIONS, iter([b" " * MAX_BODY_BYTES, b"{}"])).status == 413


def test_a_web_page_cannot_use_a_server_that_has_no_key(server):
    def status(**headers):
        return server.ask(COMPLETIONS, {"prompt": "a"}, headers).status

    assert status(Origin="http://page.example") == status(Origin="null") == 403
    assert status(Host="page.example:8000") == status(Host="localhost.page.example") == 403
    assert status(**{"Content-Type": "text/plain"}) == 415
    assert status(Host="localhost:9000") == status(Host="[::1]:8000") == 200


def test_logits_that_are_not_numbers_fail_only_their_request(server):
    with server.cue("poison"):
        with server.cue("hold"):
            good = server.send(COMPLETIONS, LONG | {"max_tokens": 8})
            whole, streamed = (server.send(COMPLETIONS, {"prompt": [POISON], "stream": on}) for on in (False, True))
        assert reply(whole).status == 500
        assert events(reply(streamed).text)[-1]["error"]["code"] == "invalid_logits"
        assert reply(good).json["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_dropped_at_the_next_step(server, stream):
    before = server.metrics()
    with server.cue("hold"):
        with closing(server.send(COMPLETIONS, LONG | {"stream": stream})):
            until(lambda: server.has_load(running=1))
            assert server.metrics()["kv_cache_usage_perc"] == 1 / 1024
            assert server.ask("/health").status == 200  # in the middle of a step
        until(lambda: server.metrics()["request_success_total abort"] == before["request_success_total abort"] + 1)
    until(server.has_load)
    assert server.metrics()["spec_decode_num_drafts_total"] == before["spec_decode_num_drafts_total"]


def test_a_client_that_stops_reading_is_dropped_past_the_buffer(server):
    before = server.metrics()["request_success_total abort"]
    # Echoes fill the sockets' buffers at once, and then each token is one more event.
    body = LONG | {"prompt": "a" * 48, "max_tokens": 200, "n": 128, "echo": True, "logprobs": 20, "speculative": False}
    connection = server.send(COMPLETIONS, json.dumps(body | {"stream": True}))
    until(lambda: server.metrics()["request_success_total abort"] > before)
    until(server.has_load)
    assert events(reply(connection).text)[-1]["error"]["code"] == "slow_client"
