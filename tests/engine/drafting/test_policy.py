"""The choice of draft length, on a real engine whose steps report made-up costs, so that no test depends on a clock."""

import math
from dataclasses import replace

import pytest

from hwspec import InvalidInputError, LocalExecutor, SpecDecodeWorker, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.ranks import ThreadExecutor
from tests.scripted import Reciter, Spy, greedy, tokens


class Priced(LocalExecutor):
    """A target pass costs 1 for up to `free` tokens and 0.2 for each further one. A draft pass costs far less."""

    def __init__(self, target, draft, free=5, **options):
        self.spy = Spy(WorkerConfig(draft, skip_tokenizer_init=True))
        super().__init__(SpecDecodeWorker.create(target, self.spy, **options))
        self.free, self.seconds, self.steps, self.results = free, 0.0, [], []

    def submit(self, step):
        self.steps.append((step, len(self.spy.windows)))
        super().submit(step)

    def collect(self):
        result, (step, first_window) = super().collect(), self.steps[len(self.results)]
        scored = sum(work.num_tokens + each.draft_width for work, each in zip(step.work, result.results, strict=True))
        drafting = sum(0.03 + 0.01 * len(window.token_ids) for window in self.spy.windows[first_window:])
        self.results.append(result.results)
        self.seconds += (seconds := 1 + 0.2 * max(scored - self.free, 0) + drafting)
        return replace(result, seconds=100 * seconds, draft_seconds=100 * drafting)  # real time is then negligible


@pytest.fixture(scope="module")
def useless(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("useless"), tiny.make_model(seed=9))


@pytest.fixture
def cost(make_llm, target):
    """The made-up seconds for some batches, and their tokens."""

    def run(draft, batch_size, length, batches=3):
        executor = Priced(CPUWorker(WorkerConfig(target)), draft, num_speculative_tokens=length)
        llm, outputs = make_llm(executor), []
        for batch in range(batches):
            prompts = [tiny.prompt(6, seed=100 * batch + index) for index in range(batch_size)]
            outputs += llm.generate(prompts, greedy(temperature=1, seed=0, max_tokens=80))
        return executor.seconds, tokens(outputs)

    return run


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_auto_is_about_as_fast_as_the_best_fixed_length(cost, draft, batch_size):
    seconds, text = cost(draft, batch_size, "auto")
    fixed = [cost(draft, batch_size, length) for length in (0, 1, 2, 4)]
    assert text == fixed[0][1]
    assert seconds < 1.04 * min(each for each, _ in fixed)


def test_a_useless_draft_costs_little(cost, useless):
    assert cost(useless, 1, "auto", 8)[0] < 1.025 * cost(useless, 1, 0, 8)[0]


def test_a_batch_that_fills_the_device_tries_no_draft_or_lookup(make_llm, target, draft):
    executor = Priced(CPUWorker(WorkerConfig(target)), draft)
    llm = make_llm(executor)
    llm.generate([tiny.prompt(6, seed) for seed in range(8)], greedy(max_tokens=40))
    assert not any(work.max_draft or work.max_free for step, _ in executor.steps for work in step.work)
    assert llm.generate(tiny.prompt(6), greedy(max_tokens=40))[0].metrics.num_drafts > 5


def test_a_slow_first_draft_does_not_end_drafting(make_llm, target, draft):
    class Cold(Priced):
        is_warm = False

        def collect(self):
            result = super().collect()
            if self.is_warm or not any(each.draft_width for each in result.results):
                return result
            self.is_warm = True
            return replace(result, seconds=result.seconds + 900, draft_seconds=result.draft_seconds + 900)

    llm = make_llm(Cold(CPUWorker(WorkerConfig(target)), draft))
    (output,) = llm.generate(tiny.prompt(1), greedy(temperature=1, seed=0, max_tokens=100))
    assert output.metrics.num_drafts > 30


def test_no_draft_prefill_while_off_and_probes_notice_when_drafting_pays_again(make_llm, target):
    executor = Priced(CPUWorker(WorkerConfig(target)), target)
    llm, spy = make_llm(executor), executor.spy
    spy.logits = lambda hidden: -CPUWorker.logits(spy, hidden)
    params = greedy(temperature=1, seed=0, max_tokens=60)
    for seed in range(5):
        llm.generate(tiny.prompt(6, seed), params)
    spy.windows.clear()
    llm.generate(tiny.prompt(180), replace(params, max_tokens=10))
    assert not spy.windows

    del spy.logits
    metrics = [llm.generate(tiny.prompt(6, seed), params)[0].metrics for seed in range(5, 11)]
    assert metrics[-1].num_accepted_tokens > 40


@pytest.mark.parametrize("overlap", [False, True])
def test_a_strong_match_replaces_the_draft_model_and_runs_longer(make_llm, target, useless, overlap):
    passage = list(range(10, 110))
    executor = Priced(Reciter(WorkerConfig(target), passage * 2), useless, free=17)
    llm = make_llm(executor, async_scheduling=overlap)
    assert tokens(llm.generate({"prompt_token_ids": passage}, greedy(max_tokens=100))) == [passage]
    assert (
        max(len(each.token_ids) for results in executor.results for each in results if each.free_source is not None) > 9
    )
    assert len(executor.results) < 25


@pytest.mark.parametrize("draft_size", [1, 2])
@pytest.mark.parametrize("switch", ["batch size", "request"])
def test_switched_off_a_step_calls_no_proposer_and_no_extra_collective(make_llm, target, draft_size, switch):
    def cpu():
        return CPUWorker(WorkerConfig(target, enforce_eager=True))

    options = {"num_speculative_tokens": 3, "draft_tensor_parallel_size": draft_size, "disable_by_batch_size": 2}
    executors = ThreadExecutor(cpu(), 2), ThreadExecutor(SpecDecodeWorker.create(cpu(), cpu(), **options), 2)
    llms, calls = [make_llm(executor) for executor in executors], []
    for worker in executors[1].workers:
        proposer = worker._runner._proposer
        proposer.propose = lambda *arguments, propose=proposer.propose: calls.append(1) or propose(*arguments)
    prompts = [tiny.prompt(5, seed) for seed in range(2 if switch == "batch size" else 1)]
    for llm in llms:
        llm.generate(prompts, greedy(speculative=switch == "batch size"))
    assert not calls
    assert executors[1].collectives[0].calls == executors[0].collectives[0].calls

    llms[1].generate(prompts[:1], greedy())
    assert calls
    assert llms[1].stats().acceptance_rate == 1


def test_the_default_is_auto_but_rejection_needs_a_fixed_length(make_llm, draft):
    assert make_llm(speculative_config={"model": draft}).describe().speculation.num_speculative_tokens == "auto"
    rejection = {"model": draft, "acceptance": "rejection"}
    assert make_llm(speculative_config=rejection).describe().speculation.num_speculative_tokens == 4
    with pytest.raises(InvalidInputError, match="needs a fixed num_speculative_tokens"):
        make_llm(speculative_config=rejection | {"num_speculative_tokens": "auto"})


@pytest.mark.parametrize("size", [1, 2])
def test_a_chain_ends_where_the_draft_is_too_unsure(make_llm, target, size):
    class Cautious(ThreadExecutor):
        def submit(self, step):
            super().submit(replace(step, work=tuple(replace(work, min_confidence=0.1) for work in step.work)))

    pair = [CPUWorker(WorkerConfig(target)) for _ in range(2)]
    llm, prompt = make_llm(Cautious(SpecDecodeWorker.create(*pair, num_speculative_tokens=8), size)), tiny.prompt(5)
    (output,) = llm.generate(prompt, greedy(max_tokens=60, logprobs=0))
    sure = [0.15 + 0.85 * math.exp(each.logprob) for entry in output.outputs[0].logprobs for each in entry.values()]
    known, widths = 1, []
    while (room := min(8, 59 - known)) > 0:
        widths.append(next((n for n in range(1, room) if math.prod(sure[known : known + n]) < 0.1), room))
        known += widths[-1] + 1
    assert len(set(widths)) > 1
    assert llm.stats().num_accepted_tokens_per_pos == [sum(width > n for width in widths) for n in range(8)]
    assert llm.stats().acceptance_rate == 1
