"""A misaligned head leaves the output right, so these tests compare every draft's logits with a cache-free head's."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hwspec import InvalidInputError, LocalExecutor, SamplingParams, SpecDecodeWorker, WorkerConfig
from hwspec.config import EngineConfig
from hwspec.engine.core import Engine
from hwspec.engine.drafting.policy import AutoLength, Lengths
from hwspec.spec_decode.proposers import runners_up
from hwspec.spec_decode.proposers.eagle import EagleSource
from hwspec.spec_decode.proposers.shapes import ChainBuilder, TreeBuilder
from hwspec.workers import Capabilities
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.heads import make_good_head, make_head
from tests.priced import priced
from tests.ranks import ThreadExecutor
from tests.scripted import Swapping, greedy, run_by_hand, tokens
from tests.stem_traffic import arrivals_of, stem_traffic

FORMS = {
    "shifted": {},
    "unshifted": {"prefill_token_shift": False},
    "shared": {"kv_sharing_mapping": {0: 2}},
}
every_form = pytest.mark.parametrize("form", FORMS)
every_method = pytest.mark.parametrize("method", ["eagle", "eagle3"])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {method: make_good_head(tmp_path_factory.mktemp(method), method) for method in ("eagle", "eagle3")}


@pytest.fixture
def drafts(monkeypatch):
    """(the admitted sequence, its known tokens, the path to a node, the head's logits there) for each node drafted."""
    seen = []

    def watch(builder):
        def add(self, slots, level, add=builder.add):
            rows = level.rows
            for index, slot in enumerate(rows.slots.tolist()):
                known, text = int(slots.lengths[slot]), slots.tokens[slot]
                path = rows.branch[1][index].nonzero()[:, 0] if rows.branch else torch.arange(level.index[0])
                scores = level.scores[index].clone()
                seen.append((slots.admitted[slot], text[:known].tolist(), text[known + path].tolist(), scores))
            return add(self, slots, level)

        monkeypatch.setattr(builder, "add", add)

    watch(ChainBuilder)
    watch(TreeBuilder)
    return seen


def assert_aligned(drafts, head, form):
    assert len({(admit.sequence_id, len(known)) for admit, known, _, _ in drafts}) > 3
    references = {}
    for admit, known, path, logits in reversed(drafts):
        key = admit.sequence_id, len(known)
        if (*key, *path) not in references:
            given = {}
            if admit.embeds:
                mask = torch.isin(torch.arange(admit.num_prompt_tokens), torch.from_numpy(admit.embeds.positions))
                rows = torch.zeros(len(mask), 64).masked_scatter(mask[:, None], torch.from_numpy(admit.embeds.rows))
                given = {"embeds": rows, "embeds_mask": mask}
            sharing = {"kv_sharing_mapping": FORMS[form].get("kv_sharing_mapping")}
            expected = head.logits(
                known, path, shift=form == "shifted", num_prompt_tokens=admit.num_prompt_tokens, **sharing, **given
            )
            references |= {(*key, *path[:depth]): row for depth, row in enumerate(expected)}
        torch.testing.assert_close(logits, references[*key, *path], atol=5e-4, rtol=1e-4)


def speculation(head, form, **more):
    return {"model": head.folder, "num_speculative_tokens": 3, "quantization": None} | FORMS[form] | more


def workers(target, head, form, backend=CPUWorker, options=None, **config):
    return SpecDecodeWorker.create(
        backend(WorkerConfig(target, **config)),
        backend(WorkerConfig(head.folder)),
        **{"num_speculative_tokens": 3} | FORMS[form] | (options or {}),
    )


@every_method
@every_form
@pytest.mark.parametrize(("topk", "overlap"), [(1, False), (2, True)])
def test_chunks_whole_prompts_and_drafts_in_one_batch_are_aligned(make_llm, pairs, drafts, method, form, topk, overlap):
    target, head = pairs[method]
    prompts, params = [tiny.prompt(length, seed=length) for length in (1, 5, 37, 18)], greedy(max_tokens=10)
    llm = make_llm(
        target,
        speculative_config=speculation(head, form, topk=topk),
        max_num_batched_tokens=24,
        block_size=4,
        async_scheduling=overlap,
    )
    assert llm.describe().speculation.method == method
    assert tokens(llm.generate(prompts, params)) == tokens(make_llm(target).generate(prompts, params))
    assert llm.stats().num_accepted_tokens_per_pos[1] > 0
    assert_aligned(drafts, head, form)


@every_form
def test_a_head_stays_aligned_after_an_accepted_leaf(make_llm, pairs, drafts, form, monkeypatch):
    monkeypatch.setattr(runners_up, "LEAST_GAIN", 0)  # This head is unsure of every token.
    target, head = pairs["eagle3"]
    prompts, params = [tiny.prompt(length, seed=length) for length in (5, 18)], greedy(max_tokens=20)
    llm = make_llm(target, speculative_config=speculation(head, form, num_speculative_tokens="auto"), block_size=4)
    policy = priced(llm)
    assert tokens(llm.generate(prompts, params)) == tokens(make_llm(target).generate(prompts, params))
    assert policy.accepted_leaves > 1
    assert_aligned(drafts, head, form)


def test_a_head_that_shares_kv_needs_the_targets_cache_type(make_llm, pairs):
    target, head = pairs["eagle3"]
    with pytest.raises(InvalidInputError, match="int8 on cpu"):
        make_llm(target, kv_cache_dtype="int8", speculative_config=speculation(head, "shared", kv_cache_dtype="auto"))
    llm = make_llm(target, kv_cache_dtype="int8", speculative_config=speculation(head, "shared"))
    llm.generate(tiny.prompt(18), greedy(max_tokens=20))
    assert llm.stats().num_accepted_tokens


@every_form
@pytest.mark.parametrize("block_size", [1, 4])
def test_a_prefix_hit_gives_the_cold_logits_whatever_followed_the_block_before(
    make_llm, pairs, drafts, form, block_size
):
    target, head = pairs["eagle3"]
    llm = make_llm(target, speculative_config=speculation(head, form), block_size=block_size)
    stem = tiny.prompt(12)["prompt_token_ids"]
    one, other = ({"prompt_token_ids": stem + tiny.prompt(9, seed)["prompt_token_ids"]} for seed in (1, 2))
    llm.generate(one, greedy(max_tokens=5, speculative=False))
    for prompt in (other, other, {"prompt_token_ids": [*stem, 7]}, one):
        hits = llm.stats().num_prefix_hit_tokens
        output = llm.generate(prompt, greedy(max_tokens=8))[0]
        assert llm.stats().num_prefix_hit_tokens >= hits + 7
    if form != "shared":  # there, the blocks of an answer keep the head's own entries when it comes back as a prompt
        again = output.prompt_token_ids + output.outputs[0].token_ids + [9, 9]
        llm.generate({"prompt_token_ids": again}, greedy(max_tokens=5))
    assert_aligned(drafts, head, form)


@every_form
@pytest.mark.parametrize(("backend", "caching"), [(CPUWorker, False), (CPUWorker, True), (Swapping, False)])
def test_preemption_changes_no_draft(make_llm, pairs, drafts, form, backend, caching):
    target, head = pairs["eagle3"]
    prompts, params = [tiny.prompt(9 + seed, seed) for seed in range(3)], greedy(max_tokens=16)
    worker = workers(target, head, form, backend, block_size=4, swap_space=0.001 * (backend is Swapping))
    llm = make_llm(worker, num_gpu_blocks_override=12, enable_prefix_caching=caching)
    assert tokens(llm.generate(prompts, params)) == tokens(make_llm(target).generate(prompts, params))
    assert llm.stats().num_preemptions > 0
    assert_aligned(drafts, head, form)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    traffic=stem_traffic(4),
    form=st.sampled_from(list(FORMS)),
    block_size=st.sampled_from([1, 3, 16]),
    budget=st.sampled_from([5, 12, 64]),
    topk=st.sampled_from([1, 2]),
    overlap=st.booleans(),
    swap_space=st.sampled_from([0, 1e-3]),
)
def test_random_traffic_stays_aligned(pairs, drafts, traffic, form, block_size, budget, topk, overlap, swap_space):
    drafts.clear()
    target, head = pairs["eagle3"]
    limits = {"block_size": block_size, "max_num_batched_tokens": budget, "swap_space": swap_space}
    worker = workers(target, head, form, Swapping, {"topk": topk}, max_model_len=32, **limits)
    config = EngineConfig(num_gpu_blocks_override=-(-36 // block_size), async_scheduling=overlap)
    arrivals = arrivals_of(traffic, greedy(max_tokens=7), greedy(max_tokens=18))
    run_by_hand(Engine(LocalExecutor(worker), config, None), arrivals)
    assert_aligned(drafts, head, form)


@every_form
def test_drafting_resumes_aligned_after_it_was_disabled(make_llm, pairs, drafts, form):
    target, head = pairs["eagle3"]
    llm = make_llm(target, speculative_config=speculation(head, form, disable_by_batch_size=2))
    llm.generate([tiny.prompt(6), tiny.prompt(7, 1)], [greedy(max_tokens=24), greedy(max_tokens=9)])
    assert min(len(known) for _, known, _, _ in drafts) == 6 + 9
    assert_aligned(drafts, head, form)


def test_a_head_does_nothing_for_a_plain_request_whose_blocks_nobody_can_reuse(make_llm, pairs, monkeypatch):
    target, head = pairs["eagle3"]
    llm = make_llm(target, speculative_config=speculation(head, "shifted"), enable_prefix_caching=False)
    calls = []
    monkeypatch.setattr(EagleSource, "observe", lambda *arguments: calls.append(arguments))
    llm.generate(tiny.prompt(5), greedy(max_tokens=4, speculative=False))
    assert not calls


@every_method
@every_form
def test_prompt_embeddings_reach_the_head_across_chunks_and_cached_blocks(make_llm, pairs, drafts, method, form):
    target, head = pairs[method]
    llm = make_llm(target, speculative_config=speculation(head, form), max_num_batched_tokens=8, block_size=4)
    rows = torch.randn(2, 17, 64, generator=torch.Generator().manual_seed(0))
    rows[1, :12] = rows[0, :12]  # they part right after a block
    mask = torch.arange(17) % 5 != 1
    for prompt in [{"prompt_embeds": rows[0]}] + [
        tiny.prompt(17) | {"prompt_embeds": r, "embeds_mask": mask} for r in rows
    ]:
        llm.generate(prompt, greedy(max_tokens=7))
    assert llm.stats().num_prefix_hit_tokens > 0
    assert_aligned(drafts, head, form)


@every_method
@pytest.mark.parametrize(("form", "draft_ranks"), [("shifted", 2), ("unshifted", 1), ("shared", None)])
def test_two_ranks_draft_alike_and_give_the_plain_output(make_llm, pairs, drafts, method, form, draft_ranks):
    target, head = pairs[method]
    options = {"draft_tensor_parallel_size": draft_ranks, "topk": 1 + (method == "eagle")}
    llm = make_llm(ThreadExecutor(workers(target, head, form, options=options), 2))
    prompts, params = [tiny.prompt(6), tiny.prompt(11, 1)], greedy(max_tokens=9)
    assert tokens(llm.generate(prompts, params)) == tokens(make_llm(target).generate(prompts, params))
    assert llm.describe().speculation.draft.tensor_parallel_size == (draft_ranks or 2)
    assert llm.stats().num_accepted_tokens > 0
    assert_aligned(drafts, head, form)


@every_form
def test_a_head_of_two_layers_is_aligned(make_llm, pairs, drafts, tmp_path, form, monkeypatch):
    target, good = pairs["eagle3"]
    head = make_head(tmp_path, good.target, num_layers=2)
    monkeypatch.setitem(FORMS, "shared", {"kv_sharing_mapping": {0: 1, 1: 3}})
    llm = make_llm(target, speculative_config=speculation(head, form), max_num_batched_tokens=8)
    llm.generate(tiny.prompt(13), greedy(max_tokens=7))
    assert_aligned(drafts, head, form)


@pytest.mark.parametrize("options", [{}, {"topk": 3, "num_speculative_tokens": 2}, {"prefill_token_shift": False}])
def test_sampling_with_penalties_equals_plain_up_to_the_context_limit(make_llm, pairs, options):
    target, head = pairs["eagle3"]
    prompts = [tiny.prompt(length, length) for length in (3, 20, 38, 39)]
    params = SamplingParams(temperature=0.7, seed=5, n=2, repetition_penalty=1.2, max_tokens=None, ignore_eos=True)
    llm = make_llm(target, speculative_config={"model": head.folder} | options, max_model_len=40)
    assert tokens(llm.generate(prompts, params)) == tokens(make_llm(target, max_model_len=40).generate(prompts, params))


def test_a_lookup_in_a_heads_place_keeps_it_aligned(make_llm, pairs, drafts, monkeypatch):
    monkeypatch.setattr(
        AutoLength,
        "choose",
        lambda self, limits, free_limits, size: Lengths(
            dict.fromkeys(limits, 1), {sequence: (0, 0, min(limit, 3)) for sequence, limit in free_limits.items()}
        ),
    )
    target, head = pairs["eagle3"]
    start = tiny.prompt(6)["prompt_token_ids"]
    text = start + tokens(make_llm(target).generate({"prompt_token_ids": start}, greedy(max_tokens=4)))[0]
    llm = make_llm(target, speculative_config=speculation(head, "unshifted", num_speculative_tokens="auto"))
    llm.generate({"prompt_token_ids": text + start}, greedy(max_tokens=20))
    assert llm.stats().num_accepted_tokens_per_pos[1] > 0  # deeper than the head was let go
    assert_aligned(drafts, head, "unshifted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "eagle"}, "is a head for method='eagle3', not 'eagle'"),
        ({"method": "draft_model"}, "is a head for method='eagle3'"),
        ({"kv_sharing_mapping": {0: 4}}, r"a layer of the target \(0 to 3\)"),
        ({"kv_sharing_mapping": {1: 0}}, r"each layer of the head \(0 to 0\)"),
        ({"kv_sharing_mapping": [0]}, "a dict of {head layer: target layer}"),
        ({"kv_sharing_mapping": {"0": 1}, "prefill_token_shift": True}, "needs prefill_token_shift=False"),
        ({"max_model_len": 16}, "leave its max_model_len unset"),
    ],
)
def test_options_that_do_not_fit_the_head_are_refused(make_llm, pairs, options, message):
    target, head = pairs["eagle3"]
    with pytest.raises(InvalidInputError, match=message):
        make_llm(target, speculative_config={"model": head.folder} | options)


@pytest.mark.parametrize(
    ("settings", "message"), [({"num_key_value_heads": 4}, "number of KV heads"), ({"rope_theta": 500.0}, "RoPE")]
)
def test_kv_is_not_shared_with_a_head_whose_keys_differ(make_llm, pairs, tmp_path, settings, message):
    target, good = pairs["eagle3"]
    with pytest.raises(InvalidInputError, match=message):
        make_llm(target, speculative_config=speculation(make_head(tmp_path, good.target, **settings), "shared"))


@pytest.mark.parametrize("first", ["describe", "get_cache_block_size_bytes", "read_configs", "init_device"])
def test_whichever_method_comes_first_pairs_the_head_with_its_target(pairs, first):
    folder, made = pairs["eagle3"]
    target, head = CPUWorker(WorkerConfig(folder)), CPUWorker(WorkerConfig(made.folder))
    worker = SpecDecodeWorker.create(target, head)
    assert target.state_layers == ()
    getattr(worker, first)()
    assert target.state_layers == head.spec.state_layers
    assert len(target.state_layers) == 3


def test_head_options_need_a_head_and_a_head_needs_hidden_states(make_llm, pairs, draft):
    for options in ({"method": "ngram"}, {"model": draft}):
        with pytest.raises(InvalidInputError, match="need an EAGLE head"):
            make_llm(speculative_config=options | {"prefill_token_shift": False})
    with pytest.raises(InvalidInputError, match="is not one"):
        make_llm(speculative_config={"model": draft, "method": "eagle3"})

    class Opaque(CPUWorker):
        capabilities = Capabilities()

    with pytest.raises(InvalidInputError, match="Opaque does not support hidden states"):
        make_llm(workers(*pairs["eagle"], "shifted", Opaque))
