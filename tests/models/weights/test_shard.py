import pytest
import torch

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.ranks import ThreadExecutor
from tests.scripted import Scripted, greedy, tokens

PROMPTS = [tiny.prompt(5, vocab_size=261), {"prompt_token_ids": [260, 3, 130, 131] * 4}]
PARAMS = [greedy(max_tokens=12, logprobs=0), greedy(temperature=0.9, seed=1, max_tokens=12, logprobs=0)]
UNEVEN = {"vocab_size": 261, "intermediate_size": 97}


def cpu(model, backend=CPUWorker):
    return backend(WorkerConfig(model))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 8}),
    ],
    ids=["biases", "tied", "one-kv-head"],
)
def test_ranks_compute_what_one_does(make_llm, tmp_path, family, options, size):
    folder = tiny.save(tmp_path, tiny.make_model(family, **UNEVEN, **options), None)
    config = WorkerConfig(folder, device_options={"instruction_set": "portable"})  # padded alike on every machine
    split, whole = make_llm(ThreadExecutor(CPUWorker(config), size)), make_llm(CPUWorker(config))
    for actual, expected in zip(split.generate(PROMPTS, PARAMS), whole.generate(PROMPTS, PARAMS), strict=True):
        assert tokens([actual]) == tokens([expected])
        assert actual.outputs[0].cumulative_logprob == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-3)
    assert split.describe().weight_bytes < {2: 0.6, 4: 0.4}[size] * whole.describe().weight_bytes  # with padding


@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
@pytest.mark.parametrize("draft_size", [None, 1, 2])
def test_a_draft_on_every_rank_or_on_the_first_is_fully_accepted(make_llm, target, draft_size, acceptance):
    options = {"draft_tensor_parallel_size": draft_size, "acceptance": acceptance, "num_speculative_tokens": 3}
    executor = ThreadExecutor(SpecDecodeWorker.create(cpu(target), cpu(target), **options), 2)
    llm, alone = (
        make_llm(executor),
        make_llm(SpecDecodeWorker.create(cpu(target), cpu(target), acceptance=acceptance, num_speculative_tokens=3)),
    )
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(alone.generate(PROMPTS, PARAMS))
    assert llm.stats().acceptance_rate == 1
    heads = [[worker.decoder.layers[0].heads.num_heads for worker in rank.workers] for rank in executor.workers]
    assert heads == ([[2, 4], [2]] if draft_size == 1 else [[2, 2], [2, 2]])


def test_proposers_without_a_model_run_on_the_first_rank(make_llm, target):
    params = greedy(logit_bias={5: 6.0, 6: 6.0})  # text that repeats
    expected = make_llm().generate(PROMPTS, params)
    for proposer, options in (
        (Scripted(expected, wrong_at=2), {}),
        (None, {"method": "ngram", "prompt_lookup_min": 1}),
    ):
        worker = SpecDecodeWorker.create(cpu(target), proposer, num_speculative_tokens=4, **options)
        llm = make_llm(ThreadExecutor(worker, 2))
        assert tokens(llm.generate(PROMPTS, params)) == tokens(expected)
        assert llm.stats().num_accepted_tokens > 0


def test_ranks_follow_the_first_even_if_their_own_logits_differ(make_llm, target):
    class Contrary(CPUWorker):
        def logits(self, hidden):
            logits = super().logits(hidden)
            return torch.rand_like(logits) if self.group.rank else logits

    worker = SpecDecodeWorker.create(cpu(target, Contrary), cpu(target, Contrary), num_speculative_tokens=3)
    llm = make_llm(ThreadExecutor(worker, 2))
    assert tokens(llm.generate(PROMPTS, PARAMS)) == tokens(make_llm().generate(PROMPTS, PARAMS))
    assert llm.stats().acceptance_rate == 1


def test_sizes_that_do_not_divide(target, tmp_path):
    odd = tiny.save(tmp_path, tiny.make_model(hidden_size=72, num_attention_heads=9, num_key_value_heads=3))
    with pytest.raises(InvalidInputError, match=r"9 attention heads do not divide by 2; sizes that work: \[1, 3, 9\]"):
        ThreadExecutor(cpu(odd), 2)
    for size, message in ((2, "must be 1 for .* 9 attention heads"), (3, "must be 1 or the target's 2")):
        with pytest.raises(InvalidInputError, match=message):
            ThreadExecutor(SpecDecodeWorker.create(cpu(target), cpu(odd), draft_tensor_parallel_size=size), 2)
    executor = ThreadExecutor(SpecDecodeWorker.create(cpu(target), cpu(odd)), 2)
    assert executor.describe().speculation.draft.tensor_parallel_size == 1
