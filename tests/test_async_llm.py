import asyncio
import threading

import pytest

from hwspec import AsyncLLM, EngineDeadError, InvalidInputError, LocalExecutor, SamplingParams, WorkerConfig
from tests.scripted import Spy, greedy, tokens

HI = [{"role": "user", "content": "Hi"}]


class Steps:
    """Lets a worker take only the steps that it is given."""

    def __init__(self):
        self.allowed, self.entered, self.fault = threading.Semaphore(0), threading.Event(), None

    def __call__(self, window):
        self.entered.set()
        assert self.allowed.acquire(timeout=60)
        if self.fault:
            raise self.fault


@pytest.fixture
def stepped(target):
    worker, steps = Spy(WorkerConfig(target)), Steps()
    llm = AsyncLLM.from_executor(LocalExecutor(worker))
    worker.windows.clear()
    worker.before_forward = steps
    yield llm, worker, steps
    steps.allowed.release(1000)
    asyncio.run(llm.shutdown())


def test_calls_equal_the_blocking_ones_and_a_bad_one_fails_alone_on_any_event_loop(target, draft, plain):
    llm, params = AsyncLLM(target, device="cpu", speculative_config={"model": draft}), SamplingParams(seed=1, n=2)

    async def streamed():
        deltas = [delta async for delta in llm.stream(HI, params)]
        return ["".join(delta.text for delta in deltas if delta.index == index) for index in range(2)]

    async def calls():
        many = llm.generate(["a", "b"], [greedy(max_tokens=40), params])
        return await asyncio.gather(many, llm.generate(""), llm.chat(HI, params), streamed(), return_exceptions=True)

    for _ in range(2):
        many, bad, chat, texts = asyncio.run(asyncio.wait_for(calls(), 60))
        assert tokens(many) == tokens(plain.generate(["a", "b"], [greedy(max_tokens=40), params]))
        assert isinstance(bad, InvalidInputError)
        assert tokens(chat) == tokens(plain.chat(HI, params))
        assert texts == [choice.text for choice in chat[0].outputs]

    async def end():
        async with llm:
            await llm.check_health()
        with pytest.raises(EngineDeadError):
            await llm.generate("a")

    asyncio.run(end())


def test_cancelling_and_closing_abort_and_the_loop_runs_during_a_step(stepped):
    llm, worker, steps = stepped

    async def run():
        task = asyncio.create_task(llm.generate("a", greedy(max_tokens=200)))
        await asyncio.to_thread(steps.entered.wait)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.stats(), 0.01)  # its answer will find nobody waiting
        task.cancel()
        await asyncio.wait([task])
        steps.allowed.release(2)
        stream = llm.stream("b", greedy(max_tokens=200))
        await anext(stream)
        await stream.aclose()
        steps.allowed.release(1000)
        return await llm.stats()

    stats = asyncio.run(run())
    assert (stats.num_free_blocks, stats.num_running, stats.num_waiting) == (stats.num_total_blocks, 0, 0)
    assert len(worker.windows) <= 3


def test_tokenizing_leaves_the_loop_free(stepped, monkeypatch):
    llm, _, steps = stepped
    threads, encode = [], llm.get_tokenizer().encode
    monkeypatch.setattr(
        llm.get_tokenizer(), "encode", lambda *a, **k: threads.append(threading.current_thread()) or encode(*a, **k)
    )
    steps.allowed.release(1000)

    async def run():
        await asyncio.gather(llm.generate("a"), llm.chat(HI), anext(llm.stream("a")))

    asyncio.run(run())
    assert len(threads) == 3
    assert threading.current_thread() not in threads


def test_a_workers_fault_reaches_open_and_later_calls(stepped):
    llm, _, steps = stepped
    steps.fault = RuntimeError("out of luck")
    steps.allowed.release()
    for call in (lambda: llm.generate("a"), llm.check_health):
        with pytest.raises(EngineDeadError, match="out of luck"):
            asyncio.run(asyncio.wait_for(call(), 60))
