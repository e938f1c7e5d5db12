"""Several sources at once: each row gets the first draft that there is."""

from types import SimpleNamespace

import pytest

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.spec_decode.proposers import listed
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.step.slots import Slots
from tests import tiny
from tests.heads import make_good_head
from tests.listener import Listener, lives_of
from tests.ranks import ThreadExecutor
from tests.scripted import Reciter, Scripted, Spy, greedy, tokens

PROMPTS = [tiny.prompt(length, seed=length) for length in (5, 9, 14)]
PARAMS = greedy(max_tokens=25, temperature=0.8, seed=2)


@pytest.fixture(params=[True, False], ids=["slots-on-host", "slots-on-device"])
def slots(request, monkeypatch):
    monkeypatch.setattr(Slots, "is_host", staticmethod(lambda device: request.param))


def worker(model, kind=CPUWorker):
    return kind(WorkerConfig(model, skip_tokenizer_init=True, device_options={"num_threads": 1}))


def all_accepted(outputs):
    return [0 < each.metrics.num_accepted_tokens == each.metrics.num_draft_tokens for each in outputs]


def test_a_later_proposer_is_asked_only_for_the_rows_that_are_left(make_llm, plain, slots):
    expected = plain.generate(PROMPTS, PARAMS)
    first, second = Listener(Scripted(expected[:1]).propose), Listener(Scripted(expected[:2], wrong_at=1).propose)
    llm = make_llm(speculative_config={"proposer": [first, second, Scripted(expected)], "num_speculative_tokens": 3})
    outputs = llm.generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(expected)
    assert all_accepted(outputs) == [True, False, True]
    assert [bool(life.asked) for life in second.lives.values()] == [False, True, True]
    assert first.ended() == second.ended() == lives_of(expected)
    assert llm.describe().speculation.proposers == ("Listener", "Listener", "Scripted")


def test_a_proposer_goes_before_ngram_lookup(make_llm, target, slots):
    passage = list(range(10, 40))
    wrong_at_first = Listener(lambda token_ids, k: [5] * k if len(token_ids) < 35 else [])
    reciter = Reciter(WorkerConfig(target), passage * 2)
    llm = make_llm(SpecDecodeWorker.create(reciter, proposer=wrong_at_first, method="ngram", num_speculative_tokens=4))
    assert tokens(llm.generate({"prompt_token_ids": passage}, greedy(max_tokens=30))) == [passage]
    assert (llm.stats().num_drafts, llm.stats().num_accepted_tokens_per_pos) == (4 + 5, [5] * 4)


def test_a_draft_model_runs_no_pass_while_a_proposer_has_a_draft(make_llm, plain, target, draft, slots):
    expected, model = plain.generate(PROMPTS[0], PARAMS), worker(draft, Spy)
    llm = make_llm(
        SpecDecodeWorker.create(worker(target), model, proposer=Scripted(expected), num_speculative_tokens=3)
    )
    assert tokens(llm.generate(PROMPTS[0], PARAMS)) == tokens(expected)
    assert [len(window.token_ids) for window in model.windows] == [5]  # the prompt


@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
@pytest.mark.parametrize(("size", "draft_size"), [(1, 1), (2, 1), (2, 2)])
def test_a_draft_model_catches_up_after_a_proposers_turn(make_llm, plain, target, slots, size, draft_size, overlap):
    """Both sources know the answer, so only a hole in the draft model's cache can cause a rejection."""
    expected = plain.generate(PROMPTS, PARAMS)
    right = Scripted(expected)
    now_and_then = Listener(lambda token_ids, k: right.propose(token_ids, k - 1) if len(token_ids) % 16 < 8 else [])
    options = {"proposer": now_and_then, "num_speculative_tokens": 3, "draft_tensor_parallel_size": draft_size}
    pair = SpecDecodeWorker.create(worker(target), worker(target), **options)
    llm = make_llm(ThreadExecutor(pair, size) if size > 1 else pair, async_scheduling=overlap)
    outputs = llm.generate(PROMPTS, PARAMS)
    assert tokens(outputs) == tokens(expected)
    assert all_accepted(outputs) == [True] * 3
    _, from_either, from_the_model = llm.stats().num_accepted_tokens_per_pos
    assert from_either > from_the_model + 3 > 6


def test_a_draft_model_follows_a_long_rejected_draft_that_is_still_in_flight(make_llm, plain, target, slots):
    """The driver's bound on what the model lacks then exceeds the whole text."""
    prompt, wrong_at_first = tiny.prompt(1), Listener(lambda token_ids, k: [5] * k * (len(token_ids) < 6))
    pair = SpecDecodeWorker.create(worker(target), worker(target), proposer=wrong_at_first, num_speculative_tokens=12)
    llm = make_llm(pair, async_scheduling=True)
    assert tokens(llm.generate(prompt, greedy(max_tokens=60))) == tokens(plain.generate(prompt, greedy(max_tokens=60)))
    rejected = llm.stats().num_draft_tokens - llm.stats().num_accepted_tokens
    assert rejected == 12 * sum(len(text) < 6 for text in wrong_at_first.lives[0].asked) > 0


@pytest.mark.parametrize("size", [1, 2])
def test_an_eagle_head_follows_the_tokens_that_a_proposer_drafted(make_llm, tmp_path, slots, size):
    target, head = make_good_head(tmp_path)
    params, prompt = greedy(max_tokens=60), PROMPTS[0]["prompt_token_ids"]
    (text,) = tokens(make_llm(target).generate(PROMPTS[0], params))

    def accepted(known, **options):
        pair = SpecDecodeWorker.create(worker(target), worker(head.folder), num_speculative_tokens=3, **options)
        llm = make_llm(ThreadExecutor(pair, size) if size > 1 else pair)
        outputs = llm.generate({"prompt_token_ids": prompt + text[:known]}, greedy(max_tokens=60 - known))
        assert tokens(outputs) == [text[known:]]
        return llm.stats().num_accepted_tokens_per_pos

    # Three steps of four tokens from the proposer leave the head where a prompt of 12 tokens more would.
    start = Listener(lambda token_ids, k: text[len(token_ids) - len(prompt) : 12])
    alone = accepted(12)
    assert accepted(0, proposer=start) == [count + 3 for count in alone]
    assert sum(alone) > 0


def test_the_automatic_length_keeps_the_plain_tokens(make_llm, plain, draft, slots):
    expected = plain.generate(PROMPTS, PARAMS)
    sources = [Listener(Scripted(expected[:1]).propose), Scripted(expected[1:2], wrong_at=0)]
    llm = make_llm(speculative_config={"model": draft, "proposer": sources})
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(expected)
    assert sources[0].ended() == lives_of(expected)


@pytest.mark.parametrize("size", [1, 2])
def test_each_step_reports_the_time_of_each_proposer(make_llm, target, draft, monkeypatch, size):
    """The automatic length drops a slow proposer by these times."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(listed, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, draft):
        return Listener(lambda token_ids, k: setattr(clock, "now", clock.now + seconds) or draft)

    options = {"proposer": [taking(3, []), taking(5, [7]), taking(9, [])], "num_speculative_tokens": 2}
    ranks, reports = ThreadExecutor(SpecDecodeWorker.create(worker(target), worker(draft), **options), size), []
    collect = ranks.collect
    monkeypatch.setattr(ranks, "collect", lambda: reports.append(collect()) or reports[-1])
    make_llm(ranks).generate(PROMPTS[0], greedy(max_tokens=4))
    # The prediction comes before them, and forced tokens and the draft model after.
    assert [report.proposer_seconds for report in reports[:3]] == [(0,) * 6, *[(0, 3, 5, 0, 0, 0)] * 2]


def test_trees_are_refused_by_name(make_llm, draft):
    with pytest.raises(InvalidInputError, match="cannot be stacked before trees; leave topk at 1"):
        make_llm(speculative_config={"model": draft, "proposer": Listener(), "topk": 2})
