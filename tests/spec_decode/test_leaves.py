"""Uneven trees: chains with the draft's next best choices beside them."""

import pytest
import torch

from hwspec import InvalidInputError, SpecDecodeWorker, WorkerConfig
from hwspec.workers import ModelWorker
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.priced import DEPTH, FREE_NODES, priced
from tests.ranks import ThreadExecutor
from tests.scripted import Spy, greedy, tokens

PROMPTS = [tiny.prompt(length, seed=length) for length in (3, 8, 20)]
# The tiny models are unsure of everything. This leaves them a few tokens, so that second choices have a chance.
FEW = {"allowed_token_ids": list(range(40, 46))}


class SpyWithTrees(Spy):
    capabilities = CPUWorker.capabilities


def outputs(llm, params, prompts=PROMPTS):
    return [output.outputs for output in llm.generate(prompts, params)]


@pytest.mark.parametrize(
    "settings",
    [
        FEW,
        FEW | {"frequency_penalty": 0.2, "repetition_penalty": 1.2},
        FEW | {"temperature": 0.1, "seed": 1, "top_p": 0.9, "presence_penalty": 0.1},
        {"temperature": 0.1, "seed": 1, "top_k": 2},
        {"structured_outputs": {"regex": "([a-c][d-g][h-j])+"}, "ignore_eos": False, "min_tokens": 60},
    ],
    ids=["greedy", "penalties", "sampled", "fewer-tokens-than-leaves", "grammar"],
)
def test_leaves_save_steps_and_change_nothing(make_llm, plain, draft, settings):
    params, steps = greedy(max_tokens=60, logprobs=1, **settings), []
    expected = outputs(plain, params)
    for prices in ((), FREE_NODES):
        llm = make_llm(speculative_config={"model": draft}, block_size=4)
        priced(llm, prices)
        assert outputs(llm, params) == expected
        steps.append(llm.stats().num_drafts)
    assert steps[1] < steps[0]


def test_leaves_do_not_lower_the_acceptance_rate(make_llm, target):
    llm = make_llm(speculative_config={"model": target, "quantization": None})
    policy = priced(llm)
    llm.generate(PROMPTS[0], greedy(max_tokens=20, **FEW))
    assert any(each.num_leaves for each in policy.results)
    assert llm.stats().acceptance_rate == 1


def test_each_leaf_is_one_of_the_drafts_next_choices_on_its_level(make_llm, target, draft):
    """Against transformers in every step, so the draft's KV after an accepted leaf is checked too."""
    spy, model = SpyWithTrees(WorkerConfig(target)), tiny.perturbed(tiny.make_model())
    llm = make_llm(SpecDecodeWorker.create(spy, CPUWorker(WorkerConfig(draft))))
    policy, allowed = priced(llm), torch.tensor(FEW["allowed_token_ids"])
    text = PROMPTS[1]["prompt_token_ids"] + tokens(llm.generate(PROMPTS[1], greedy(max_tokens=80, **FEW)))[0]
    assert policy.accepted_leaves > 2
    for window in spy.windows[1:-DEPTH]:
        known, nodes = text[: window.positions[0] + 1], window.token_ids[1:].tolist()
        with torch.no_grad():
            logits = model(torch.tensor([known + nodes[: DEPTH - 1]])).logits[0, -DEPTH:, allowed]
        ranked = allowed[logits.argsort(dim=1, descending=True)].tolist()
        assert nodes[:DEPTH] == [level[0] for level in ranked]
        levels = (window.positions[1:] - len(known)).tolist()
        for level in range(DEPTH):
            own = [token for token, at in zip(nodes, levels, strict=True) if at == level]
            assert own == ranked[level][: len(own)]
        for node, (level, seen) in enumerate(zip(levels, window.tree_mask[1:], strict=True)):
            assert seen[: node + 1].nonzero()[:, 0].tolist() == [*range(level), node]


@pytest.mark.parametrize(
    ("leaf_prices", "most_leaves"),
    [((1.0, 1.0), 0), ((0.0, 1.0, 0.0), 1), ((0.0, 0.0, 0.0, 1.0), 3), ((1.0, -2.0, 1.0), 2)],
    ids=["all dear", "a second tile after one", "after three", "a cheaper size further on"],
)
def test_the_prices_decide_how_many_leaves_there_are(make_llm, draft, leaf_prices, most_leaves):
    llm = make_llm(speculative_config={"model": draft})
    policy = priced(llm, (0.0,) * DEPTH + leaf_prices)
    llm.generate(PROMPTS[0], greedy(max_tokens=20, **FEW))
    assert max(each.num_leaves for each in policy.results if each.width_without_leaves == DEPTH) == most_leaves


def test_a_longer_lookup_shares_a_pass_with_leaves(make_llm, plain, draft):
    params = [greedy(max_tokens=60, allowed_token_ids=[40]), greedy(max_tokens=60, temperature=1, seed=0, **FEW)]
    llm = make_llm(speculative_config={"model": draft})
    policy = priced(llm, lookup=(0, 0, 12))
    assert outputs(llm, params, PROMPTS[:2]) == outputs(plain, params, PROMPTS[:2])
    assert any(step[0].draft_width == 12 and step[-1].num_leaves for step in policy.steps)


@pytest.mark.parametrize(
    "limits",
    [{"max_model_len": 40}, {"max_num_batched_tokens": 15}, {"num_gpu_blocks_override": 20, "block_size": 4}],
    ids=["context", "token budget", "blocks"],
)
def test_leaves_keep_within_a_limit(make_llm, plain, draft, limits):
    params = [greedy(max_tokens=40 - len(prompt["prompt_token_ids"]), **FEW) for prompt in PROMPTS]
    llm = make_llm(speculative_config={"model": draft}, async_scheduling=True, **limits)
    policy = priced(llm)
    assert outputs(llm, params) == outputs(plain, params)
    assert policy.accepted_leaves


def test_a_draft_of_nans_gets_no_leaves(make_llm, plain, tmp_path):
    model = tiny.make_model()
    model.model.norm.weight.data[0] = torch.nan
    llm = make_llm(speculative_config={"model": tiny.save(tmp_path, model)})
    priced(llm)
    assert outputs(llm, greedy(**FEW)) == outputs(plain, greedy(**FEW))
    assert llm.stats().num_draft_tokens == 0


@pytest.mark.parametrize("draft_size", [1, 2])
def test_leaves_and_overlap_under_tensor_parallelism(make_llm, target, draft, draft_size):
    pair = [CPUWorker(WorkerConfig(model, enforce_eager=True)) for model in (target, draft)]
    worker = SpecDecodeWorker.create(*pair, draft_tensor_parallel_size=draft_size)
    llms = [
        make_llm(ThreadExecutor(worker, 2), async_scheduling=True),
        make_llm(speculative_config={"model": draft, "quantization": None}, async_scheduling=True),
    ]
    policies = [priced(llm, lookup=(0, 0, 10)) for llm in llms]
    split, alone = (tokens(llm.generate(PROMPTS, greedy(max_tokens=30, frequency_penalty=0.2, **FEW))) for llm in llms)
    assert split == alone
    assert policies[0].accepted_leaves == policies[1].accepted_leaves > 0


def test_what_keeps_chains(target, draft, recurrent_target, recurrent_draft):
    def adds_leaves(target=target, draft=draft, backend=CPUWorker, draft_backend=CPUWorker, **options):
        worker = SpecDecodeWorker.create(backend(WorkerConfig(target)), draft_backend(WorkerConfig(draft)), **options)
        worker.init_device()
        adds = worker.describe().speculation.traits.adds_leaves
        assert (worker.workers[0].tree_columns > 0) == (adds or options.get("topk", 1) > 1)
        return adds

    assert adds_leaves()
    assert adds_leaves(draft_backend=ModelWorker)
    assert not adds_leaves(backend=ModelWorker)
    assert not adds_leaves(backend=Spy), "its own forward may know no mask"
    for options in ({"topk": 1}, {"topk": 2}, {"num_speculative_tokens": 3}, {"acceptance": "rejection"}):
        assert not adds_leaves(**options)
    assert not adds_leaves(target=recurrent_target)
    assert not adds_leaves(draft=recurrent_draft)


def test_lookup_can_be_left_out(make_llm, draft):
    assert make_llm(speculative_config={"model": draft}).describe().speculation.looks_up
    assert not make_llm(speculative_config={"model": draft, "allow_lookup": False}).describe().speculation.looks_up
    with pytest.raises(InvalidInputError, match="allow_lookup=False would leave method='ngram' no drafts"):
        make_llm(speculative_config={"method": "ngram", "allow_lookup": False})
