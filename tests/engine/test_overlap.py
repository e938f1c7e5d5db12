import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from hwspec import LocalExecutor, SpecDecodeWorker, WorkerConfig
from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.step.slots import Slots
from tests import tiny
from tests.scripted import greedy, run_by_hand, tokens


class Watchful(LocalExecutor):
    """Runs each step late, on another thread, and checks that nothing moves under one in flight."""

    def __init__(self, worker, delay=0.0):
        super().__init__(worker)
        self.delay, self.log, self.flying, self.thread = delay, [], deque(), ThreadPoolExecutor(1)
        self.count = 0

    def run(self, step):
        time.sleep(self.delay)
        super().submit(step)
        return super().collect()

    def submit(self, step):
        busy = {work.slot for _, earlier, _ in self.flying for work in earlier.work}
        assert not busy & set(step.release)
        assert not (self.flying and step.swap_out)
        self.log.append(("submit", self.count))
        self.flying.append((self.count, step, self.thread.submit(self.run, step)))
        self.count += 1

    def collect(self):
        number, _, future = self.flying.popleft()
        result = future.result()
        self.log.append(("collect", number))
        return result


def pair(target, draft, topk=1, **config):
    workers = [CPUWorker(WorkerConfig(model, skip_tokenizer_init=True, **config)) for model in (target, draft)]
    return SpecDecodeWorker.create(*workers, num_speculative_tokens=3, topk=topk)


@pytest.mark.parametrize("overlap", [True, False])
def test_the_next_step_is_submitted_before_the_last_is_collected(make_llm, target, draft, overlap):
    executor = Watchful(pair(target, draft), delay=0.01)
    make_llm(executor, async_scheduling=overlap).generate(tiny.prompt(5), greedy(max_tokens=60))
    for step in range(10):
        assert (executor.log.index(("submit", step + 1)) < executor.log.index(("collect", step))) == overlap


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}], ids=["greedy", "seeded"])
@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
@pytest.mark.parametrize("topk", [1, 2, 4])
@pytest.mark.parametrize("block_size", [1, 2, 16, 64])
def test_preemption_and_aborts_leave_plain_output_and_no_leak(
    plain, target, draft, block_size, topk, overlap, sampling
):
    # The prompts end just before, on and just after a block's edge, so the first decode step crosses it in every way.
    lengths = (63, 64, 65, 62, 60) if block_size == 64 else (15, 16, 17, 14, 31)
    limit, params = 2 * lengths[1] + 8, greedy(max_tokens=22, **sampling)
    prompts = [tiny.prompt(length, seed=length) for length in lengths]
    arrivals = [
        (p["prompt_token_ids"], params, 0, end) for p, end in zip(prompts, (None, 3, None, None, 9), strict=True)
    ]
    executor = Watchful(pair(target, draft, topk, block_size=block_size, max_model_len=limit + 16))
    blocks = 4 if block_size == 64 else 64 // block_size
    engine = Engine(executor, EngineConfig(num_gpu_blocks_override=blocks, async_scheduling=overlap), None)

    outputs = run_by_hand(engine, arrivals)
    assert [output is None for output in outputs] == [False, True, False, False, True]
    assert tokens(filter(None, outputs)) == tokens(plain.generate([prompts[i] for i in (0, 2, 3)], params))
    assert engine.stats().num_preemptions > 0
    assert engine.stats().num_accepted_tokens > 0


def test_tokens_of_a_step_that_outlives_its_request_are_dropped(make_llm, plain, target):
    (text,) = tokens(plain.generate(tiny.prompt(5), greedy(max_tokens=8)))
    executor = Watchful(pair(target, target))
    llm = make_llm(executor, async_scheduling=True)
    deltas = list(llm.stream(tiny.prompt(5), greedy(max_tokens=100, stop_token_ids=text[-1:])))
    assert [token for delta in deltas for token in delta.token_ids] == text
    assert llm.stats().num_free_blocks == llm.stats().num_total_blocks
    assert executor.count == len(deltas) + 1


def test_a_draft_model_with_slots_on_a_device_has_as_many_tokens_accepted(make_llm, target, draft, monkeypatch):
    """There it feeds on the driver's upper bounds, which are too high after each rejection in flight."""
    prompts, counts = [tiny.prompt(length, seed=length) for length in (3, 8)], []
    for on_host in (True, False):
        monkeypatch.setattr(Slots, "is_host", staticmethod(lambda device, on_host=on_host: on_host))
        llm = make_llm(pair(target, draft), async_scheduling=True)
        llm.generate(prompts, greedy(max_tokens=50))
        counts.append(llm.stats().num_accepted_tokens_per_pos)
    assert counts[0] == counts[1]
    assert 0 < counts[0][0] < llm.stats().num_drafts
