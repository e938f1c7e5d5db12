"""A misaligned drafter leaves the output right, so these tests compare every draft's logits with a reference's."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from math import prod
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from hwspec import LLM, InvalidInputError, LocalExecutor, SamplingParams, SpecDecodeWorker, WorkerConfig
from hwspec.cli import main
from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.engine.drafting.policy import AutoLength, Lengths
from hwspec.sampling.sampler import Sampler
from hwspec.spec_decode.proposers import block, runners_up
from hwspec.spec_decode.proposers.shapes import ChainBuilder
from hwspec.testing.heads import HostWorker
from hwspec.workers.cpu import CPUWorker
from hwspec.workers.cuda import CUDAWorker
from hwspec.workers.cuda.capturing import CapturedSection
from hwspec.workers.messages import Admit
from hwspec.workers.step.slots import Slots
from tests import recurrent, tiny
from tests.blocks import DSPARK, SLIDING, make_drafter
from tests.priced import priced
from tests.ranks import ThreadExecutor
from tests.released.example_backend import ExampleWorker
from tests.released.guide_backends import ForeignWorker
from tests.scripted import Scripted, Swapping, greedy, run_by_hand, tokens
from tests.stem_traffic import arrivals_of, stem_traffic

SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}
# The target has four layers, so z-lab's and DeepSpec's layer 3 is its final state. DeepSpec's -1 is the embedding.
DRAFTERS = {
    "z-lab": {"ids": (0, 2)},
    "z-lab-sliding-scaled-last-layer": {"ids": (1, 3, 0), "layer": SLIDING | {"attention_bias": True}, **SCALES},
    "z-lab-sliding-not-causal": {"block_size": 5, "layer": SLIDING | {"is_causal": False}},
    "z-lab-causal": {
        "layer": {"is_causal": True, "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}}
    },
    "deepspec-dflash": {"layout": "deepspec", "ids": (-1, 2)},
    "dspark": {"layout": "deepspec", "ids": (0, 3), **DSPARK},
    "speculators-dflash": {"layout": "speculators", "ids": (1, 3), "layer": SLIDING, "draft_vocab_size": 240},
    "speculators-dspark": {"layout": "speculators", "ids": (0, 2), "draft_vocab_size": 240, **DSPARK},
    "speculators-dspark-from-masks": {
        "layout": "speculators",
        "layer": SLIDING,
        "sliding_window_non_causal": True,
        "sample_from_anchor": False,
        **DSPARK | {"confidence_head_with_markov": False},
    },
}
TIGHT = {"max_model_len": 12, "max_num_batched_tokens": 9, "block_size": 1}
both_methods = pytest.mark.parametrize("name", ["z-lab", "dspark"])


class Drafted(NamedTuple):
    admit: Admit
    known: list
    path: list  # the draft tokens before this one
    logits: torch.Tensor
    confidence: torch.Tensor | None


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(num_hidden_layers=4)


@pytest.fixture(scope="module")
def target(tmp_path_factory, model):
    return tiny.save(tmp_path_factory.mktemp("target"), model)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory, model):
    return {name: make_drafter(tmp_path_factory.mktemp(name), model, **each) for name, each in DRAFTERS.items()}


@pytest.fixture
def drafts(monkeypatch):
    """Each draft token's logits, as the running engine hands them to the sampler."""
    seen = []

    def scores(self, logits, rows, scores=Sampler.scores):
        self.last_logits = logits.clone()
        return scores(self, logits, rows)

    def add(self, slots, level, add=ChainBuilder.add):
        for index, slot in enumerate(level.slots.tolist()):
            text, known = slots.tokens[slot, : level.rows.positions[index]].tolist(), int(slots.lengths[slot])
            assert len(text) - known == level.index[index]
            logits = slots.sampler.last_logits[index]
            confidence = None if level.confidence is None else level.confidence[index].clone()
            seen.append(Drafted(slots.admitted[slot], text[:known], text[known:], logits, confidence))
        return add(self, slots, level)

    monkeypatch.setattr(Sampler, "scores", scores)
    monkeypatch.setattr(ChainBuilder, "add", add)
    return seen


def assert_aligned(drafts, drafter):
    blocks = {}
    for admit, known, path, logits, confidence in drafts:
        if (key := (admit.embeds and admit.sequence_id, *known)) not in blocks:
            blocks[key] = drafter.block(known, admit.embeds)
        expected, chance = drafter.with_heads(*(rows[len(path)] for rows in blocks[key]), (known + path)[-1])
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
        if confidence is not None:
            torch.testing.assert_close(confidence, chance, atol=1e-4, rtol=0)
    assert len(blocks) > 2


def hot(**options):
    """So hot that the shared noise decides most tokens. Then about half of a random drafter's are accepted."""
    return SamplingParams(**{"temperature": 2.5, "seed": 1, "ignore_eos": True, "max_tokens": 12} | options)


def speculation(drafter, **more):
    return {"model": drafter.folder, "num_speculative_tokens": 3, "quantization": None} | more


def workers(target, drafter, backend=CPUWorker, options=None, **config):
    pair = backend(WorkerConfig(target, **config)), backend(WorkerConfig(drafter.folder))
    return SpecDecodeWorker.create(*pair, **{"num_speculative_tokens": 3} | (options or {}))


def choosing(lengths):
    """Take over an automatic length, which would otherwise depend on the clock."""
    return patch.object(AutoLength, "choose", lambda self, limits, free_limits, size: lengths(limits))


def assert_partly_rejected(llm):
    stats = llm.stats()
    assert stats.num_accepted_tokens_per_pos[0] > stats.num_accepted_tokens_per_pos[2]


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_layout_gives_the_logits_of_its_reference(make_llm, target, plain, drafters, drafts, name):
    drafter, prompts = drafters[name], [tiny.prompt(length, seed=length) for length in (1, 21)]
    depth = drafter.block_size - (not drafter.from_anchor)
    config = speculation(drafter, num_speculative_tokens=depth)
    llm = make_llm(target, speculative_config=config, max_num_batched_tokens=16, block_size=4)
    assert llm.describe().speculation.method == ("dspark" if "dspark" in name else "dflash")
    assert tokens(llm.generate(prompts, hot())) == tokens(plain.generate(prompts, hot()))
    assert_partly_rejected(llm)
    assert max(len(each.path) for each in drafts) == depth - 1
    assert_aligned(drafts, drafter)


@both_methods
def test_a_drafter_stays_aligned_after_an_accepted_leaf(make_llm, target, plain, drafters, drafts, name, monkeypatch):
    monkeypatch.setattr(runners_up, "LEAST_GAIN", 0)  # These drafters are unsure of every token.
    llm = make_llm(target, speculative_config=speculation(drafters[name], num_speculative_tokens="auto"))
    policy, params = priced(llm), hot(max_tokens=100)
    assert tokens(llm.generate(tiny.prompt(9), params)) == tokens(plain.generate(tiny.prompt(9), params))
    assert policy.accepted_leaves > 1
    assert_aligned(drafts, drafters[name])


@pytest.mark.parametrize("name", ["z-lab-sliding-not-causal", "dspark"])
def test_the_default_ops_give_them_too_where_the_host_knows_only_bounds(
    make_llm, target, drafters, drafts, name, monkeypatch
):
    monkeypatch.setattr(Slots, "is_host", staticmethod(lambda device: False))
    llm = make_llm(workers(target, drafters[name], HostWorker, block_size=2), async_scheduling=True)
    llm.generate([tiny.prompt(5), tiny.prompt(9, 1)], hot())
    assert_partly_rejected(llm)
    assert_aligned(drafts, drafters[name])


@both_methods
def test_replayed_cuda_sections_draft_what_the_cpu_does(make_llm, target, drafters, name, monkeypatch):
    """A replay calls no Python, so here the accepted tokens stand in for the logits."""
    replays, replay = [], CapturedSection.replay
    monkeypatch.setattr(CapturedSection, "replay", lambda *arguments: replays.append(1) or replay(*arguments))
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 64}
    on_cuda = [
        CUDAWorker(WorkerConfig(model, device_options={"runtime": "emulated"}, **limits))
        for model in (target, drafters[name].folder)
    ]
    pair, results = SpecDecodeWorker.create(*on_cuda, num_speculative_tokens=3), []
    for worker in (pair, workers(target, drafters[name], **limits)):
        llm = make_llm(worker, num_gpu_blocks_override=8, async_scheduling=False)
        outputs = llm.generate(tiny.prompt(11), hot(max_tokens=28))
        results.append((tokens(outputs), llm.stats().num_drafts, llm.stats().num_accepted_tokens_per_pos))
    assert results[0] == results[1]
    assert len(replays) > 3 * results[0][1]


def test_a_batch_too_large_for_all_its_logits_at_once_stays_aligned(make_llm, target, drafters, drafts, monkeypatch):
    monkeypatch.setattr(block, "logit_rows", lambda max_num_seqs: 7)
    llm = make_llm(target, speculative_config=speculation(drafters["dspark"], num_speculative_tokens=4))
    llm.generate([tiny.prompt(3, seed) for seed in range(3)], [hot(max_tokens=count) for count in (7, 3, 5)])
    assert_aligned(drafts, drafters["dspark"])


def test_a_prefix_hit_gives_the_cold_logits(make_llm, target, drafters, drafts):
    llm = make_llm(target, speculative_config=speculation(drafters["z-lab"]), block_size=4)
    (first,) = llm.generate(tiny.prompt(8), hot(max_tokens=5, speculative=False))
    (second,) = llm.generate({"prompt_token_ids": [*first.prompt_token_ids, 7]}, hot())
    llm.generate({"prompt_token_ids": [*second.prompt_token_ids, *second.outputs[0].token_ids]}, hot(max_tokens=6))
    assert llm.stats().num_prefix_hit_tokens == 7 + 19
    assert_aligned(drafts, drafters["z-lab"])


@pytest.mark.parametrize("swaps", [False, True])
def test_preemption_changes_no_draft(make_llm, target, plain, drafters, drafts, swaps):
    prompts = [tiny.prompt(9 + seed, seed) for seed in range(3)]
    worker = workers(target, drafters["dspark"], Swapping, block_size=4, swap_space=0.001 * swaps)
    llm = make_llm(worker, num_gpu_blocks_override=12, enable_prefix_caching=False)
    assert tokens(llm.generate(prompts, hot())) == tokens(plain.generate(prompts, hot()))
    assert llm.stats().num_preemptions > 0
    assert_aligned(drafts, drafters["dspark"])


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    traffic=stem_traffic(3),
    block_size=st.sampled_from([1, 3]),
    budget=st.sampled_from([5, 12, 64]),
    depth=st.sampled_from([1, 3]),
    overlap=st.booleans(),
    swap_space=st.sampled_from([0, 1e-3]),
)
def test_random_traffic_stays_aligned(
    target, drafters, drafts, traffic, block_size, budget, depth, overlap, swap_space
):
    drafts.clear()
    limits = {"block_size": block_size, "max_num_batched_tokens": budget, "swap_space": swap_space, "max_model_len": 28}
    worker = workers(target, drafters["dspark"], Swapping, {"num_speculative_tokens": depth}, **limits)
    config = EngineConfig(num_gpu_blocks_override=-(-32 // block_size), async_scheduling=overlap)
    arrivals = arrivals_of(traffic, hot(max_tokens=6), hot(max_tokens=14))
    run_by_hand(Engine(LocalExecutor(worker), config, None), arrivals)
    assert_aligned(drafts, drafters["dspark"])


def test_a_block_is_whole_at_any_depth_and_stays_in_the_context_and_the_budget(
    make_llm, target, drafters, drafts, monkeypatch
):
    worker = workers(target, drafters["z-lab"], options={"num_speculative_tokens": 1}, **TIGHT)
    llm, blocks, forward = make_llm(worker), [], worker.workers[1].forward
    monkeypatch.setattr(worker.workers[1], "forward", lambda window: blocks.append(window) or forward(window))
    llm.generate([tiny.prompt(2, seed) for seed in range(3)], hot(max_tokens=None))
    assert {window.query_lens for window in blocks if not window.kv_only} == {(4,), (4, 4)}
    assert max(len(each.known) for each in drafts) == TIGHT["max_model_len"] - 3
    assert_aligned(drafts, drafters["z-lab"])


def test_a_prompts_embeddings_reach_it_through_the_states(make_llm, target, drafters, drafts):
    llm = make_llm(target, speculative_config=speculation(drafters["z-lab"]), max_num_batched_tokens=8)
    llm.generate({"prompt_embeds": torch.randn(9, 64, generator=torch.Generator().manual_seed(0))}, hot())
    assert_aligned(drafts, drafters["z-lab"])


@pytest.mark.parametrize(("name", "ranks"), [("speculators-dspark", 2), ("z-lab", 2), ("dspark", 1)])
def test_two_ranks_draft_alike_and_give_the_plain_output(make_llm, target, plain, drafters, drafts, name, ranks):
    worker = workers(target, drafters[name], options={"draft_tensor_parallel_size": ranks})
    llm, prompts = make_llm(ThreadExecutor(worker, 2)), [tiny.prompt(6), tiny.prompt(11, 1)]
    assert tokens(llm.generate(prompts, hot(max_tokens=8))) == tokens(plain.generate(prompts, hot(max_tokens=8)))
    assert llm.describe().speculation.draft.tensor_parallel_size == ranks
    assert_aligned(drafts, drafters[name])


def test_a_recurrent_target_takes_a_block_deeper_than_any_other_draft(make_llm, recurrent_target, drafts, tmp_path):
    drafter = make_drafter(tmp_path, recurrent.make_model(), "deepspec", ids=(0, 2), block_size=20, **DSPARK)
    prompt, params = tiny.prompt(9), hot(max_tokens=24, temperature=6)
    config = speculation(drafter, num_speculative_tokens="auto")
    llm = make_llm(recurrent_target, speculative_config=config, block_size=4, max_num_seqs=2)
    with choosing(Lengths):
        outputs = [llm.generate(prompt, params)[0] for _ in range(2)]
    assert tokens(outputs) == 2 * tokens(make_llm(recurrent_target, max_num_seqs=2).generate(prompt, params))
    assert llm.stats().num_prefix_hit_tokens > 0
    assert len(llm.stats().num_accepted_tokens_per_pos) == 1 + max(len(each.path) for each in drafts) == 20
    assert_aligned(drafts, drafter)


@both_methods
def test_penalties_grammars_and_logprobs_equal_plain_and_shape_the_draft(
    make_llm, target, plain, drafters, drafts, name
):
    params = [
        hot(repetition_penalty=1.3, frequency_penalty=0.5, top_p=0.9, logprobs=2, n=2),
        hot(structured_outputs={"regex": "([ab][cd]){6}"}, ignore_eos=False),
        greedy(max_tokens=9, logit_bias=dict.fromkeys(range(10, 19), 10), repetition_penalty=100),
    ]
    llm = make_llm(target, speculative_config=speculation(drafters[name]))
    outputs, expected = (each.generate([tiny.prompt(4)] * 3, params) for each in (llm, plain))
    assert [output.outputs for output in outputs] == [output.outputs for output in expected]
    penalized = [each.known[4:] + each.path for each in drafts if each.admit.params.logit_bias]
    assert all(len(set(text)) == len(text) for text in penalized)
    letters = {tuple(each.path) for each in drafts if each.admit.params.structured_outputs and len(each.path) == 2}
    assert letters
    assert all(re.fullmatch("[ab][cd]|[cd][ab]", llm.get_tokenizer().decode(path)) for path in letters)


def test_rejection_sampling_draws_from_the_targets_distribution(make_llm, target, plain, drafters):
    """Its default length is 4, which must give way to a block of three tokens."""
    llm = make_llm(target, speculative_config={"model": drafters["z-lab"].folder, "acceptance": "rejection"})
    params = hot(temperature=1, max_tokens=4, allowed_token_ids=[5, 6, 7], n=128)
    counts = [Counter(text[2] for text in tokens(each.generate(tiny.prompt(3), params))) for each in (llm, plain)]
    assert chi2_contingency([[each[token] + 1 for token in (5, 6, 7)] for each in counts]).pvalue > 0.01
    assert llm.describe().speculation.num_speculative_tokens == 3
    assert 0 < llm.stats().num_accepted_tokens < llm.stats().num_draft_tokens


def test_it_stays_aligned_behind_a_free_source(make_llm, target, plain, drafters, drafts):
    class Sometimes(Scripted):
        def propose(self, token_ids, k):
            return super().propose(token_ids, k) if len(token_ids) % 3 == 0 else []

    expected = plain.generate(tiny.prompt(5), hot(max_tokens=24))
    llm = make_llm(target, speculative_config=speculation(drafters["dspark"], proposer=Sometimes(expected, wrong_at=1)))
    assert tokens(llm.generate(tiny.prompt(5), hot(max_tokens=24))) == tokens(expected)
    assert len({len(each.known) for each in drafts}) < llm.stats().num_drafts
    assert_aligned(drafts, drafters["dspark"])


@pytest.mark.parametrize("name", ["dspark", "speculators-dspark-from-masks"])
def test_the_confidence_head_ends_each_chain_of_an_automatic_length(make_llm, target, drafters, drafts, name):
    llm = make_llm(target, speculative_config=speculation(drafters[name], num_speculative_tokens="auto"))
    with choosing(lambda limits: Lengths({each: 3 for each in limits if limits[each] >= 3}, {}, 0.4)):
        llm.generate([tiny.prompt(4), tiny.prompt(6, 1)], hot(max_tokens=20))
    assert llm.describe().speculation.traits.stops_early
    assert_aligned(drafts, drafters[name])
    chains = defaultdict(list)
    for each in drafts:
        chains[tuple(each.known)].append(float(each.confidence))
    for chances in chains.values():
        assert prod(chances[:-1]) >= 0.4
        assert len(chances) == 3 or prod(chances) < 0.4
    assert {len(chances) for chances in chains.values()} == {1, 2, 3}
    assert llm.stats().num_draft_tokens == len(drafts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "dspark"}, "for method='dflash', not 'dspark'"),
        ({"method": "eagle3"}, "for method='dflash', not 'eagle3'"),
        ({"num_speculative_tokens": 4}, "num_speculative_tokens=4 is more than the 3 tokens that a block"),
        ({"topk": 2}, "block drafter, which gives one chain, so topk must be 1"),
        ({"prefill_token_shift": False}, "need an EAGLE head"),
        ({"kv_sharing_mapping": {0: 1, 1: 2}}, "need an EAGLE head"),
        ({"max_model_len": 16}, "leave its max_model_len unset"),
    ],
)
def test_options_that_do_not_fit_a_block_drafter_are_refused(make_llm, target, drafters, options, message):
    with pytest.raises(InvalidInputError, match=message):
        make_llm(target, speculative_config={"model": drafters["z-lab"].folder} | options)


def test_a_block_needs_a_drafter_and_a_step_that_holds_it(make_llm, target, drafters):
    with pytest.raises(InvalidInputError, match=r"needs a block drafter, but .* is not one"):
        make_llm(target, speculative_config={"model": target, "method": "dflash"})
    with pytest.raises(InvalidInputError, match=r"max_num_batched_tokens=3 is too few .* block of 4 rows"):
        make_llm(target, speculative_config={"model": drafters["z-lab"].folder}, max_num_batched_tokens=3)


@pytest.mark.parametrize(
    ("backend", "name", "message"),
    [
        (ExampleWorker, "z-lab-causal", "needs the feature 'block_attention'"),
        (ForeignWorker, "z-lab-causal", "needs the feature 'block_attention'"),
        (ForeignWorker, "dspark", "cannot run DSpark's Markov and confidence heads"),
    ],
)
def test_a_backend_that_knows_only_eagle_heads_refuses_it(make_llm, target, drafters, backend, name, message):
    class WithHeads(backend):
        capabilities = replace(backend.capabilities, hidden_states=True)

    pair = CPUWorker(WorkerConfig(target)), WithHeads(WorkerConfig(drafters[name].folder))
    with pytest.raises(InvalidInputError, match=message):
        make_llm(SpecDecodeWorker.create(*pair))


def test_a_wrong_or_lonely_method_is_told_what_to_change(recurrent_target, tmp_path):
    folder = make_drafter(tmp_path, recurrent.make_model()).folder
    with pytest.raises(InvalidInputError, match="for method='dflash', not 'mtp'; leave method out"):
        LLM(recurrent_target, device="cpu", speculative_config={"model": folder, "method": "mtp"})
    with pytest.raises(InvalidInputError, match="method='dspark' needs a draft model"):
        LLM(recurrent_target, device="cpu", speculative_config={"method": "dspark"})


def test_a_benchmark_compares_no_length_that_a_block_cannot_give(target, tmp_path, capsys):
    folder = make_drafter(tmp_path, tiny.make_model(), block_size=4).folder
    flags = ["--device", "cpu", "--speculative-model", folder, "--input-len", "8", "--max-tokens", "4"]
    assert main(["bench", target, *flags, "--compare-length", "4"]) == 2
    assert "from 1 to 3" in capsys.readouterr().err
