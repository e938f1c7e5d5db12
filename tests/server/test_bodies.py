"""Bodies that are slow to arrive or slow to parse, on a server in this process so that a test can set its pace."""

import http.client
import json
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwspec.server import gate, parsing, service
from hwspec.server.app import Status, make_app
from hwspec.server.model import ServedLLM
from hwspec.server.run import _serving
from tests.server.process import COMPLETIONS, reply

SMALL = b'{"prompt": [5], "max_tokens": 1}'
LARGE = SMALL.ljust(service.LARGE_BODY_BYTES + 1)
TEXT = st.text('"\\[{a,')
JSON = st.recursive(st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)


@pytest.fixture
def post(target):
    """Starts a request to a server that holds two choices, and returns its connection."""

    def post(body, length=None):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=30)
        headers = {"Content-Type": "application/json", "Content-Length": length or len(body)}
        connection.request("POST", COMPLETIONS, body, headers)
        return connection

    llm = ServedLLM(target, device="cpu", max_num_seqs=2, skip_tokenizer_init=True)
    status = Status(service.Service(llm, ["tiny"], max_queued=0, chat_template=None))
    app = make_app(status, api_key=None, is_loopback=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, _serving(app, listener, status):
        yield post
    llm.close()


def test_a_body_that_stops_arriving_gets_a_408_and_loses_its_connection(post, monkeypatch):
    monkeypatch.setattr(gate, "BODY_SECONDS", 0.05)
    answer = reply(post(SMALL[:5], length=len(SMALL)))
    assert (answer.status, answer.headers["Connection"]) == (408, "close")


def test_small_requests_are_served_while_a_large_body_is_parsed_and_it_counts_toward_the_queue(post, monkeypatch):
    entered, allowed = threading.Event(), threading.Event()

    def held_parse(kind, data):
        if data == LARGE:
            entered.set()
            allowed.wait(60)
        return parsing.parse(kind, data)

    monkeypatch.setattr(service, "parse", held_parse)
    large, both_places = post(LARGE), b'{"prompt": [5], "n": 2}'
    try:
        assert entered.wait(60)
        assert [reply(post(body)).status for body in (SMALL, both_places)] == [200, 429]
    finally:
        allowed.set()
    assert reply(large).status == 200
    assert reply(post(LARGE[1:] + b" ")).status == 400
    assert reply(post(both_places)).status == 200


def count_parts(value):
    if isinstance(value, dict):
        return count_parts([*value, *value.values()])
    return 1 + sum(map(count_parts, value)) if isinstance(value, list) else isinstance(value, str)


@given(JSON)
def test_parts_are_counted_exactly_whatever_the_strings_hold(value):
    with pytest.MonkeyPatch.context() as patch:
        for limit, refused in (count_parts(value), False), (count_parts(value) - 1, True):
            patch.setattr(parsing, "MAX_PARTS", limit)
            assert parsing._has_too_many_parts(json.dumps(value)) == refused
