import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hwspec import (
    LLM,
    EngineDeadError,
    InvalidInputError,
    LocalExecutor,
    SamplingParams,
    SpecDecodeWorker,
    WorkerConfig,
)
from hwspec.workers import Capabilities, ModelWorker
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.scripted import Spy, greedy, tokens


class Gate:
    """Holds a worker at the start of its third pass until the test opens it."""

    def __init__(self):
        self.passes, self.reached, self.opened = 0, threading.Event(), threading.Event()

    def __call__(self, window):
        self.passes += 1
        if self.passes == 3:
            self.reached.set()
            assert self.opened.wait(60)


def test_outputs_come_in_input_order_with_their_own_params(make_llm):
    prompts = ["a long first prompt", {"prompt": "b"}, {"prompt_token_ids": torch.tensor([5, 6])}]
    outputs = make_llm().generate(iter(prompts), [greedy(max_tokens=count) for count in (9, 1, 4)])
    assert [len(ids) for ids in tokens(outputs)] == [9, 1, 4]
    assert [output.prompt for output in outputs] == ["a long first prompt", "b", None]
    assert len({output.request_id for output in outputs}) == 3
    for output in outputs:
        assert output.finished
        assert output.metrics.arrival_time < output.metrics.first_token_time <= output.metrics.finished_time


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", None, "empty"),
        ({"prompt_token_ids": []}, None, "empty"),
        ({"prompt_token_ids": [tiny.VOCAB_SIZE]}, None, "token id 264 .* outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, None, "outside the vocabulary"),
        ({"prompt_token_ids": [1.5]}, None, "list of token ids"),
        ({"prompt_tokens_ids": [1]}, None, "did you mean 'prompt_token_ids'"),
        (tiny.prompt(256), None, "too long.*max_model_len=256"),
        ("x" * 10**5, None, "characters are too long"),
        ("a\ud800", None, "not valid Unicode"),
        (7, None, "must be a string"),
        ("a", SamplingParams(logit_bias={999: 1}), "999 in logit_bias"),
        ("a", SamplingParams(stop_token_ids=[999]), "999 in stop_token_ids"),
        ("a", {"temperature": 0}, "must be a SamplingParams"),
    ],
    ids=lambda value: str(value)[:24].encode(errors="replace").decode(),
)
def test_a_bad_prompt_is_named_before_anything_runs(make_llm, target, prompt, params, cause):
    spy = Spy(WorkerConfig(target))
    llm = make_llm(spy)
    with pytest.raises(InvalidInputError, match=f"prompt 1: .*{cause}"):
        llm.generate(["fine", prompt], [SamplingParams(), params or SamplingParams()])
    llm.stats()
    assert not spy.windows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"num_speculative_tokens": 3}, "is a key of speculative_config"),
        ({"compress_weights": False}, "is a key of device_options"),
        ({"enable_lora": True}, "vLLM's option 'enable_lora' is not supported"),
        ({"max_model_len": 257}, "exceeds the 256 positions"),
        ({"dtype": "int3"}, "dtype must be one of"),
        ({"block_size": 0}, "block_size"),
        ({"device": "abacus"}, "abacus"),
        ({"device_options": {"num_thread": 1}}, "did you mean 'num_threads'"),
        ({"device_options": {"num_threads": 0}}, "num_threads"),
        ({"device_options": {"instruction_set": "mmx"}}, "instruction_set"),
        ({"speculative_config": "ngram"}, "must be a dict"),
        ({"speculative_config": {}}, "needs a draft model"),
        ({"speculative_config": {"method": "ngram", "num_spec_tokens": 2}}, "did you mean 'num_speculative_tokens'"),
        ({"speculative_config": {"method": "ngram", "model": "x/y"}}, "takes no draft model"),
        ({"speculative_config": {"method": "ngram", "quantization": "int8"}}, "needs a draft model"),
        ({"speculative_config": {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}}, "lookup_max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(make_llm, options, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(**options)


def test_an_unknown_sampling_option_suggests_the_nearest():
    with pytest.raises(InvalidInputError, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)


def test_prefix_caching_is_used_only_where_the_backend_claims_it(make_llm, target):
    llm = make_llm(ModelWorker(WorkerConfig(target)))
    llm.generate([tiny.prompt(40)] * 2)
    assert llm.stats().num_prefix_hit_tokens == 0
    with pytest.raises(InvalidInputError, match="enable_prefix_caching"):
        make_llm(ModelWorker(WorkerConfig(target)), enable_prefix_caching=True)


def test_choices_share_one_prefill(make_llm):
    llm = make_llm()
    llm.generate(tiny.prompt(40), SamplingParams(n=4))
    assert llm.stats().num_prefix_hit_tokens == 3 * 32


def test_the_least_recently_used_prefix_is_evicted_first(make_llm):
    llm = make_llm(block_size=4, max_model_len=16, num_gpu_blocks_override=6)
    hits = []
    for seed in (0, 1, 0, 2, 0, 1):
        llm.generate(tiny.prompt(9, seed), greedy(max_tokens=1))
        hits.append(llm.stats().num_prefix_hit_tokens - sum(hits))
    assert hits == [0, 0, 8, 0, 8, 4]


@pytest.mark.parametrize("backend", [CPUWorker, ModelWorker], ids=["kernels", "torch"])
def test_nan_ends_one_request_and_its_blocks_harm_nobody(make_llm, tmp_path, backend):
    model, poison = tiny.make_model(), 263
    model.model.embed_tokens.weight.data[poison] = torch.nan
    worker = type("Sharing", (backend,), {"capabilities": Capabilities(prefix_sharing=True)})
    llm = make_llm(worker(WorkerConfig(tiny.save(tmp_path, model), max_model_len=64)), num_gpu_blocks_override=5)
    good, params = [tiny.prompt(3, seed, poison) for seed in range(3)], greedy(logit_bias={poison: -100}, logprobs=1)
    expected, bad = tokens(make_llm().generate(good, params)), {"prompt_token_ids": [poison] * 40}

    failed, beside = llm.generate([bad, good[0]], params)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert tokens([beside, *llm.generate(good[1:], params)]) == expected
    llm.generate([bad, bad])
    assert llm.stats().num_prefix_hit_tokens == 0


def test_a_worker_that_raises_fails_open_and_later_calls(make_llm, target):
    gate = Gate()
    executor = LocalExecutor(Spy(WorkerConfig(target), lambda window: gate(window) or 1 / (gate.passes - 3)))
    llm = make_llm(executor, dies=True)
    stream = llm.stream("a", greedy())
    next(stream)
    with ThreadPoolExecutor() as threads:
        assert gate.reached.wait(60)
        queued = threads.submit(llm.generate, "b")
        gate.opened.set()
        for call in (queued.result, lambda: list(stream), lambda: llm.generate("c"), llm.stats, executor.check_health):
            with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
                call()


def test_calls_after_shutdown_raise(make_llm):
    with make_llm(dies=True) as llm:
        unstarted = llm.stream("a")
    llm.shutdown()
    for call in (lambda: llm.generate("a"), lambda: llm.stream("a"), lambda: next(unstarted), llm.stats):
        with pytest.raises(EngineDeadError, match="shut down"):
            call()


def test_a_dropped_llm_releases_its_model(target):
    worker = CPUWorker(WorkerConfig(target))
    llm = LLM.from_executor(LocalExecutor(worker))
    llm.generate("a")
    cache = weakref.ref(worker.caches[0])
    del llm
    gc.collect()
    assert cache() is None


def test_ctrl_c_aborts_only_the_interrupted_call(make_llm, target):
    gate = Gate()
    llm = make_llm(Spy(WorkerConfig(target), gate))
    threading.Thread(target=lambda: gate.reached.wait(60) and os.kill(os.getpid(), signal.SIGINT)).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b"], greedy(max_tokens=200))
    finally:
        signal.signal(signal.SIGINT, previous)
        gate.opened.set()
    assert llm.stats().num_free_blocks == llm.stats().num_total_blocks
    assert gate.passes == 3


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_an_abandoned_stream_aborts(make_llm, target, close):
    gate = Gate()
    llm = make_llm(Spy(WorkerConfig(target), gate))
    stream = llm.stream("a", greedy(max_tokens=200))
    next(stream)
    assert gate.reached.wait(60)
    if close:
        stream.close()
    else:
        del stream
    gate.opened.set()
    assert llm.stats().num_free_blocks == llm.stats().num_total_blocks
    assert gate.passes == 3


def test_threads_streams_and_two_llms_do_not_disturb_each_other(make_llm, draft):
    llms, params = [make_llm(speculative_config={"model": draft}), make_llm()], greedy(max_tokens=40)
    prompts = [f"prompt {index}" for index in range(8)]
    expected = tokens(llms[1].generate(prompts, params))
    stream = llms[0].stream(prompts[0], params)
    streamed = next(stream).token_ids
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda index: llms[index % 2].generate(prompts[index], params)[0], range(8))
    assert tokens(outputs) == expected
    assert streamed + [token for delta in stream for token in delta.token_ids] == expected[0]


def test_shutdown_interrupts_a_step_that_does_not_end(make_llm, target, monkeypatch):
    gate = Gate()
    executor = LocalExecutor(Spy(WorkerConfig(target), gate))
    executor.interrupt = gate.opened.set
    monkeypatch.setattr("hwspec.engine.loop.PATIENCE_SECONDS", 0.01)
    llm = make_llm(executor, dies=True)
    stream = llm.stream("a", greedy())
    next(stream)
    assert gate.reached.wait(60)
    llm.shutdown()
    with pytest.raises(EngineDeadError, match="shut down"):
        list(stream)


def test_it_can_be_built_in_inference_mode(make_llm, plain, target):
    with torch.inference_mode():
        llm = make_llm(SpecDecodeWorker.create(ModelWorker(WorkerConfig(target)), method="ngram"))
        assert tokens(llm.generate("Hi", greedy())) == tokens(plain.generate("Hi", greedy()))


def test_swap_space_that_cannot_be_used_gets_a_notice(make_llm, caplog):
    make_llm(swap_space=1)
    assert "swap_space goes unused" in caplog.text


def test_a_worker_and_an_executor_have_one_owner(make_llm, target):
    worker = CPUWorker(WorkerConfig(target))
    executor = LocalExecutor(worker)
    make_llm(executor)
    for again in (executor, worker, SpecDecodeWorker.create(worker, method="ngram")):
        with pytest.raises(InvalidInputError, match="make a new one"):
            make_llm(again)


def test_a_forked_child_gets_an_error_and_not_a_hang(make_llm, monkeypatch):
    llm, parent = make_llm(), os.getpid()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: parent + 1)
        with pytest.raises(EngineDeadError, match="fork"):
            llm.generate("a")


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda llm: llm.generate("a", max_tokens=3), r"pass SamplingParams\(max_tokens="),
        (lambda llm: llm.chat([], lora_request="a"), "'lora_request' is not supported"),
        (lambda llm: llm.generate([{"role": "user", "content": "a"}]), "pass the conversation to chat"),
        (lambda llm: llm.stream(["a", "b"]), "stream takes one prompt"),
    ],
)
def test_a_misplaced_argument_gets_the_way_to_do_it(plain, call, hint):
    with pytest.raises(InvalidInputError, match=hint):
        call(plain)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stream_that_is_open_at_a_fork_fails_in_the_child_and_goes_on_in_the_parent(make_llm, target):
    gate = Gate()
    llm = make_llm(Spy(WorkerConfig(target), gate))
    stream = llm.stream("a", greedy())
    first = next(stream)
    assert gate.reached.wait(60)
    if not (child := os.fork()):
        signal.alarm(20)  # A hang kills the child.
        try:
            list(stream)
        except EngineDeadError:
            llm.shutdown()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    gate.opened.set()
    assert status == 0
    assert len(first.token_ids) + sum(len(delta.token_ids) for delta in stream) == 16


def test_a_small_call_takes_turns_with_a_large_one_that_came_first(make_llm, target):
    gate = Gate()
    llm = make_llm(Spy(WorkerConfig(target, max_num_seqs=2), gate))
    with ThreadPoolExecutor() as threads:
        large = threads.submit(llm.generate, ["a"] * 20, greedy(max_tokens=1, n=2))
        assert gate.reached.wait(60)
        small = threads.submit(llm.generate, "b", greedy(max_tokens=1))
        while llm._loop._commands.empty():
            time.sleep(0.001)
        gate.opened.set()
    ends = [output.metrics.finished_time for output in large.result()]
    assert ends == sorted(ends)
    assert small.result()[0].metrics.finished_time < ends[5]


def test_a_stream_keeps_no_logprobs_that_it_has_handed_over(plain):
    stream = plain.stream("a", greedy(logprobs=1, prompt_logprobs=1, max_tokens=250))
    first = next(stream)
    entries = [weakref.ref(next(iter(rows[-1].values()))) for rows in (first.logprobs, first.prompt_logprobs)]
    del first
    next(stream)
    assert [entry() for entry in entries] == [None, None]
    stream.close()


def test_a_short_prompt_does_not_wait_for_long_ones_to_be_prefilled(make_llm, plain, target):
    gate = Gate()
    llm = make_llm(Spy(WorkerConfig(target, max_num_batched_tokens=32), gate))
    prompts = [tiny.prompt(250, seed) for seed in range(2)]
    with ThreadPoolExecutor() as threads:
        long = threads.submit(llm.generate, prompts, greedy(max_tokens=2))
        assert gate.reached.wait(60)
        short = threads.submit(llm.generate, "ab", greedy(max_tokens=2))
        while llm._loop._commands.empty():
            time.sleep(0.001)
        gate.opened.set()
    assert short.result()[0].metrics.finished_time < long.result()[0].metrics.first_token_time
    assert tokens(long.result() + short.result()) == tokens(plain.generate([*prompts, "ab"], greedy(max_tokens=2)))
