"""Images over HTTP, in `AsyncLLM` and on the command line."""

import asyncio
import json
import re
import threading
from types import SimpleNamespace

import pytest

from hwspec import AsyncLLM, EngineDeadError, frontend
from hwspec.cli import main
from hwspec.images.model import ImageModel
from hwspec.server import admission
from hwspec.server.model import ServedLLM
from tests.images.models import file_of, picture, prompt_with, url_of, user
from tests.scripted import greedy, tokens
from tests.server.inline import serving
from tests.server.process import CHAT, HI, reply, until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
IMAGE = picture()
URL = url_of(IMAGE)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
PARAMS = greedy(max_tokens=8, ignore_eos=False)


def body_for(path, url, **fields):
    part = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: BLOCK if url == URL else {"type": "image", "source": {"type": "url", "url": url}},
    }[path]
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    own = {"input": messages, "max_output_tokens": 8} if path == RESPONSES else {"messages": messages, "max_tokens": 8}
    return own | {"temperature": 0} | fields


@pytest.fixture(scope="module")
def server(idefics3):
    llm = ServedLLM(idefics3.folder, device="cpu", limit_mm_per_prompt={"image": 2})
    with serving(llm) as server:
        yield server
    llm.close()


@pytest.fixture
def held(monkeypatch):
    """The first tile that is encoded waits for `release`. `threads` has the name of each tile's thread."""
    state, encode = SimpleNamespace(threads=[], release=threading.Event()), ImageModel.encode

    def waiting(self, tile):
        state.threads.append(threading.current_thread().name)
        if len(state.threads) == 1:
            assert state.release.wait(60)
        return encode(self, tile)

    monkeypatch.setattr(ImageModel, "encode", waiting)
    yield state
    state.release.set()


def test_each_api_answers_as_python_does(server, llm):
    (output,) = llm.chat([user(IMAGE, "What?")], PARAMS)
    text, count = output.outputs[0].text, len(output.prompt_token_ids)
    chat, response, message = (server.ask(path, body_for(path, URL)).json for path in (CHAT, RESPONSES, MESSAGES))
    assert (chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]) == (text, count)
    assert (response["output"][0]["content"][0]["text"], response["usage"]["input_tokens"]) == (text, count)
    assert message["content"][0]["text"] == text
    whole = server.ask(CHAT, body_for(CHAT, URL, mm_processor_kwargs={"do_image_splitting": False})).json
    assert whole["usage"]["prompt_tokens"] < count


def test_tokens_are_counted_without_encoding(server, llm, encoded):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [BLOCK]}
    counted = server.ask(f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": [result]}]}).json
    listed = server.ask("/tokenize", {"messages": body_for(CHAT, url_of(picture(5)))["messages"]}).json
    assert encoded == []
    plain, of_tool = llm.chat([[user(IMAGE, "What?")], [user(IMAGE) | {"role": "tool"}]], PARAMS)
    assert (listed["tokens"], counted["input_tokens"]) == (plain.prompt_token_ids, len(of_tool.prompt_token_ids))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_the_server_fetches_no_url_and_opens_no_path(server, tmp_path, path):
    IMAGE.save(file := tmp_path / "a.png")
    for url in str(file), file.as_uri(), f"http://127.0.0.1:{server.port}/health":
        answer = server.ask(path, body_for(path, url))
        assert answer.status == 400
        assert "is not a data: URL" in answer.error["message"]


def test_a_bad_image_gets_a_400_before_any_stream_starts(server):
    (message,) = body_for(CHAT, URL)["messages"]
    stored = [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]
    for path, body, cause in [
        (CHAT, body_for(CHAT, url_of(file_of(IMAGE)[:-99]), stream=True), "image 0: it is damaged or cut short"),
        (CHAT, body_for(CHAT, URL, messages=[message] * 3), "limit_mm_per_prompt allows 2 images"),
        (CHAT, body_for(CHAT, URL, max_tokens=500), "maximum context length.*do_image_splitting"),
        (RESPONSES, {"input": stored}, "file_id' is not supported"),
    ]:
        answer = server.ask(path, body)
        assert (answer.status, bool(re.search(cause, answer.error["message"]))) == (400, True), answer.text


def test_a_client_is_told_what_it_can_do_without_a_chat_template(server, monkeypatch):
    monkeypatch.setattr(server.service.llm.get_tokenizer(), "chat_template", None)
    message = server.ask(CHAT, {"messages": HI}).error["message"]
    assert message.endswith("no chat template; use /v1/completions, or start the server with --chat-template")


def test_a_slow_picture_stalls_no_other_request_and_counts_against_the_queue(server, held, monkeypatch):
    slow = server.send(CHAT, body_for(CHAT, url_of(picture(20))))
    until(lambda: held.threads)
    assert server.ask(CHAT, body_for(CHAT, url_of(picture(21)))).status == 200
    queue = server.service._queue
    until(lambda: queue.num_requests == 1)
    monkeypatch.setattr(admission, "MAX_QUEUED_IMAGE_BYTES", queue.num_image_bytes * 3 // 2)
    assert server.ask(CHAT, body_for(CHAT, URL)).status == 429
    assert server.ask(CHAT, {"messages": HI, "max_tokens": 1}).status == 200
    held.release.set()
    assert reply(slow).status == 200
    until(lambda: queue.num_image_bytes == 0)
    assert all(name.startswith("hwspec-images") for name in held.threads)


def test_async_llm_answers_as_llm_does(llm, idefics3, monkeypatch):
    prompts = [prompt_with(IMAGE), prompt_with(picture(1))]
    expected = tokens(llm.generate(prompts, PARAMS) + llm.chat([user(IMAGE)], PARAMS))
    monkeypatch.setattr(frontend, "MAX_WAVE_BYTES", 1)

    async def run():
        async with AsyncLLM(idefics3.folder, device="cpu") as other:
            streamed = [token async for delta in other.stream([user(IMAGE)], PARAMS) for token in delta.token_ids]
            return [*tokens(await other.generate(prompts, PARAMS)), streamed]

    assert asyncio.run(run()) == expected


@pytest.mark.parametrize("ending", ["cancel", "shutdown"])
def test_encoding_stops_at_the_next_tile(idefics3, held, ending):
    async def run():
        async with AsyncLLM(idefics3.folder, device="cpu") as llm:
            task = asyncio.create_task(llm.generate(prompt_with(IMAGE), PARAMS))
            await asyncio.to_thread(until, lambda: held.threads)
            if ending == "cancel":
                task.cancel()
                await asyncio.wait([task])
            else:
                await llm.shutdown()
            held.release.set()
            with pytest.raises(asyncio.CancelledError if ending == "cancel" else EngineDeadError):
                await task
            await asyncio.to_thread(until, lambda: not llm._image_encoder._jobs)

    asyncio.run(run())
    assert len(held.threads) == 1


def test_the_command_line_takes_image_files(llm, idefics3, tmp_path, capfd):
    IMAGE.save(file := tmp_path / "a.png")
    command = ["generate", idefics3.folder, "What?", "--device", "cpu", "--temperature", "0", "--max-tokens", "8"]
    assert (
        main([*command, "--image", str(file), "--json", "--mm-processor-kwargs", '{"do_image_splitting": false}']) == 0
    )
    (expected,) = llm.chat([user(IMAGE, "What?")], PARAMS, mm_processor_kwargs={"do_image_splitting": False})
    assert json.loads(capfd.readouterr().out)["outputs"][0]["token_ids"] == expected.outputs[0].token_ids
    assert main(["generate", str(tmp_path), "What?", "--image", str(tmp_path / "b.png")]) != 0
    assert "b.png': it cannot be read" in capfd.readouterr().err
    assert main(["generate", str(tmp_path), "What?", "--image", "http://127.0.0.1/a.png"]) != 0
    assert "no URL is fetched: 'http://127.0.0.1/a.png'" in capfd.readouterr().err
