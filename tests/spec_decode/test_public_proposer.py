"""What a `Proposer` hears, how it is named and built, and what its faults cost."""

import math
import time

import pytest

from hwspec import LLM, InvalidInputError, LocalExecutor, Proposer, SpecDecodeWorker, WorkerConfig
from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.listener import Listener, Remembering, lives_of
from tests.scripted import Reciter, Scripted, greedy, run_by_hand, tokens

PROMPTS = [tiny.prompt(length, seed=length) for length in (5, 9, 14)]
either_way = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])


def speculating(proposer, k=4):
    return {"speculative_config": {"proposer": proposer, "num_speculative_tokens": k}}


@either_way
def test_it_sees_whole_batches_and_hears_exactly_the_output(make_llm, plain, overlap):
    params = [greedy(max_tokens=17), greedy(max_tokens=9, temperature=0.8, seed=1, n=2), greedy(max_tokens=1)]
    expected = plain.generate(PROMPTS, params)
    listener = Listener(Scripted(expected, wrong_at=2).propose)
    llm = make_llm(**speculating(listener), async_scheduling=overlap)
    assert tokens(llm.generate(PROMPTS, params)) == tokens(expected)
    assert llm.stats().num_accepted_tokens > 0

    assert listener.ended() == lives_of(expected)
    assert [life.params for life in listener.lives.values()] == [params[0], params[1], params[1], params[2]]
    assert max(listener.batch_sizes) == 3
    assert listener.info.vocab_size == tiny.VOCAB_SIZE
    first = listener.lives[0]
    assert first.asked
    assert all(text == (first.prompt + first.output)[: len(text)] for text in first.asked)


@either_way
def test_it_has_heard_the_end_when_generate_returns(make_llm, plain, overlap):
    """A stop token comes as a surprise to the driver, so under overlap another step is then in flight."""

    class Slow(Listener):
        def finished(self, sequence_id, reason):
            time.sleep(0.02)  # so that a caller who was answered first would get ahead
            super().finished(sequence_id, reason)

    listener = Slow()
    params = greedy(stop_token_ids=[text[4] for text in tokens(plain.generate(PROMPTS, greedy()))])
    outputs = make_llm(**speculating(listener), async_scheduling=overlap).generate(PROMPTS, params)
    assert listener.ended() == lives_of(outputs)


@either_way
def test_accepted_tokens_after_a_stop_string_are_not_kept(make_llm, target, overlap):
    script = tiny.make_tokenizer().encode("go: abc STOP def ghi")
    listener = Listener(lambda token_ids, k: script[len(token_ids) :])
    worker = SpecDecodeWorker.create(
        Reciter(WorkerConfig(target), script), proposer=listener, num_speculative_tokens=16
    )
    llm = make_llm(worker, async_scheduling=overlap)
    (output,) = llm.generate("go:", greedy(max_tokens=99, stop="STOP"))
    assert llm.stats().num_accepted_tokens > output.metrics.num_kept_tokens
    assert listener.ended() == [(script[:4], script[4:13], "stop")]


def test_logits_that_are_not_numbers_finish_it_with_an_error(make_llm, target):
    class Spoiled(CPUWorker):
        def logits(self, hidden):
            return super().logits(hidden) * math.nan if listener.batch_sizes == [1] else super().logits(hidden)

    listener = Listener()
    worker = SpecDecodeWorker.create(Spoiled(WorkerConfig(target)), proposer=listener, num_speculative_tokens=2)
    outputs = make_llm(worker).generate(PROMPTS[0], greedy())
    assert listener.ended() == lives_of(outputs)
    assert outputs[0].outputs[0].finish_reason == "error"
    listener.batch_sizes.append(0)


@either_way
def test_a_preemption_is_not_heard_and_an_abort_is(plain, target, overlap):
    params, listener = greedy(max_tokens=24), Listener(lambda token_ids, k: token_ids[-k:])
    worker = CPUWorker(WorkerConfig(target, block_size=4, max_model_len=40, max_num_seqs=3))
    executor = LocalExecutor(SpecDecodeWorker.create(worker, proposer=listener, num_speculative_tokens=2))
    engine = Engine(executor, EngineConfig(num_gpu_blocks_override=12, async_scheduling=overlap), None)
    prompts = [prompt["prompt_token_ids"] for prompt in PROMPTS]
    # The first is aborted while it runs, and the last while it still waits for a slot.
    lifetimes = zip([*prompts, prompts[0]], (4, None, None, 1), strict=True)
    run_by_hand(engine, [(prompt, params, 0, lifetime) for prompt, lifetime in lifetimes])

    assert engine.stats().num_preemptions > 0
    whole, *others = lives_of(plain.generate(PROMPTS, params))
    (prompt, output, reason), *heard = listener.ended()
    assert heard == others
    assert (prompt, output, reason) == (whole[0], whole[1][: len(output)], "abort")
    assert 0 < len(output) < 24


@either_way
@pytest.mark.parametrize("closes", [False, True], ids=["running", "just-closed"])
def test_shutting_down_finishes_every_sequence(target, overlap, closes):
    listener = Listener(lambda token_ids, k: time.sleep(0.02) or [])
    with LLM(target, device="cpu", **speculating(listener), async_scheduling=overlap) as llm:
        stream = llm.stream(PROMPTS[0], greedy(max_tokens=250))
        next(stream)
        if closes:
            stream.close()
    assert [reason for _, _, reason in listener.ended()] == ["abort"]


def test_a_request_that_does_not_speculate_is_never_shown_to_it(make_llm):
    listener = Listener()
    outputs = make_llm(**speculating(listener)).generate(PROMPTS[:2], [greedy(speculative=False), greedy()])
    assert listener.ended() == lives_of(outputs[1:])
    assert set(listener.batch_sizes) == {1}


@pytest.mark.parametrize("given", ["tests.listener:Remembering", Remembering, ["tests.listener:Remembering"]], ids=str)
def test_one_built_from_its_name_or_class_learns_across_requests(make_llm, tmp_path, given):
    llm = make_llm(tiny.save(tmp_path, tiny.make_model()), **speculating(given))
    first, second = (llm.generate(PROMPTS[0], greedy(max_tokens=16))[0] for _ in range(2))
    assert first.outputs == second.outputs
    assert (first.metrics.num_draft_tokens, second.metrics.num_accepted_tokens) == (0, 12)
    assert llm.describe().speculation.method == "host"


@pytest.mark.parametrize("method", ["admitted", "propose", "kept", "finished"])
def test_an_exception_costs_one_warning(make_llm, plain, caplog, method):
    listener = Listener()
    setattr(listener, method, lambda *arguments: 1 / 0)
    llm = make_llm(**speculating(listener))
    assert tokens(llm.generate(PROMPTS, greedy())) == tokens(plain.generate(PROMPTS, greedy()))
    (message,) = [message for message in caplog.messages if f"Listener.{method} failed with ZeroDivision" in message]
    assert f" at {__file__}:" in message


@pytest.mark.parametrize(
    ("spoil", "accepted", "message"),
    [
        (lambda drafts: [[-1], *drafts[1:]], [False, True], "token id -1 is outside the vocabulary"),
        (lambda drafts: [None, *drafts[1:]], [False, True], "a draft must be a flat list"),
        (lambda drafts: drafts[1:], [False, False], "a list of 2 lists, one for each request, not [["),
        (lambda drafts: [*drafts, []], [False, False], "a list of 2 lists"),
        (lambda drafts: None, [False, False], "one for each request, not None"),
    ],
    ids=["bad-id", "none-in-list", "too-few", "too-many", "none"],
)
def test_a_bad_draft_is_dropped_and_the_others_are_kept(make_llm, plain, caplog, spoil, accepted, message):
    expected = plain.generate(PROMPTS[:2], greedy(max_tokens=6))
    right = Scripted(expected)

    class Spoiling(Proposer):
        def propose(self, requests):
            drafts = [right.propose(request.token_ids, request.max_tokens) for request in requests]
            return spoil(drafts) if len(requests) == 2 else [[]]

    outputs = make_llm(**speculating(Spoiling())).generate(PROMPTS[:2], greedy(max_tokens=6))
    assert tokens(outputs) == tokens(expected)
    assert [output.metrics.num_accepted_tokens > 0 for output in outputs] == accepted
    assert [message in each for each in caplog.messages] == [True]


def test_what_it_does_to_its_arguments_harms_nothing(make_llm, plain):
    class Clearing(Proposer):
        def admitted(self, sequence_id, prompt_token_ids, params):
            prompt_token_ids.clear()

        def propose(self, requests):
            return [request.token_ids.clear() or [5] for request in requests]

        def kept(self, sequence_id, token_ids):
            token_ids.clear()

    outputs = make_llm(**speculating(Clearing)).generate(PROMPTS, greedy())
    assert lives_of(outputs) == lives_of(plain.generate(PROMPTS, greedy()))


class NoBaseClass:
    def propose(self, requests):
        return []


class MixedForms(Proposer):
    def propose(self, token_ids, k):
        return []


class FailsToStart(Listener):
    def start(self, info):
        raise OSError("no index")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("tests.listener.Listener", "must be a 'package.module:Class'"),
        (7, "must be a 'package.module:Class'"),
        (lambda token_ids, k: [], "must be a 'package.module:Class'"),
        ([], "speculation needs a draft model"),
        ([Listener] * 17, "at most 16 proposers"),
        ("no_such_module:Class", "'no_such_module:Class' failed to import: ModuleNotFoundError"),
        ("tests.listener:Absent", "failed to import: AttributeError"),
        ("tests.listener:Life", "failed to start: TypeError"),
        ("hwspec:Proposer", "failed to start: TypeError.*abstract method"),
        ("collections:Counter", "gave a Counter, which has no propose method"),
        (NoBaseClass, "must subclass hwspec.Proposer"),
        (MixedForms, "and have propose.self, requests."),
        ("__main__:Mine", "give a class of your script as itself"),
        (FailsToStart, "'FailsToStart' failed to start: OSError\\('no index'\\)"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_propose_is_refused_with_the_cause(make_llm, given, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(**speculating(given))
