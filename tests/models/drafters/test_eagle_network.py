"""A head's arithmetic, from windows written out by hand, against the reference in `tests.heads`."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hwspec import WorkerConfig
from hwspec.models.drafters.eagle.layouts import read_head_spec
from hwspec.workers import Group, ModelWorker, Window
from hwspec.workers.cpu import CPUWorker
from tests import heads, tiny
from tests.ranks import ThreadCollectives

PROMPT, DRAFTED = tiny.prompt(19, vocab_size=261)["prompt_token_ids"], [260, 3, 131]
QKV = ("q_proj", "k_proj", "v_proj")
BACKENDS = pytest.mark.parametrize("backend", [CPUWorker, ModelWorker], ids=["kernels", "torch"])
HEADS = {
    **{f"{m}-{layout}": {"method": m, "layout": layout} for m in ("eagle", "eagle3") for layout in heads.LAYOUTS},
    **{flag: {"layout": "speculators", flag: True} for flag in heads.FLAGS},
    "eagle-own-embedding-no-bias": {"method": "eagle", "own_embedding": True, "bias": False},
    "eagle-two-layers": {"method": "eagle", "layout": "specforge", "num_layers": 2},
    "eagle-qwen2": {"method": "eagle", "model_type": "qwen2", "biased": QKV},
    "three-flags": {"norm_before_residual": True, "fc_norm": True, "norm_output": True},
    "draft-vocabulary": {"layout": "authors", "draft_vocab_size": 101, "own_embedding": True},
    "three-layers": {"layout": "speculators", "num_layers": 3},
    "four-states": {"state_layers": (0, 3, 6, 7), "fc_norm": True},
    "narrower": {"hidden_size": 32, "head_dim": 8, "num_key_value_heads": 4},
    "own-rope": {"rope_theta": 50.0},
    "biases-only-in-the-tensors": {"biased": (*QKV, "o_proj", "gate_proj", "up_proj", "down_proj")},
    "head-norms-only-in-the-tensors": {"head_norms": True, "head_dim": 32},
    "qwen2-without-biases": {"model_type": "qwen2"},
    "qwen3-without-head-norms": {"model_type": "qwen3"},
    "window": {"layout": "speculators", "layer_types": ["sliding_attention"], "sliding_window": 5},
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """(folder, model): enough layers for the published choice of states, and a RoPE that no head here has."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = tiny.make_model(num_hidden_layers=8, vocab_size=261, initializer_range=0.1, rope_parameters=rope)
    return tiny.save(tmp_path_factory.mktemp("deep"), model, None), model


def start(worker, group=None):
    worker.init_device(group)
    worker.load_model()
    worker.initialize_cache(worker.max_model_len // worker.block_size, 0)
    return worker


def run(worker, token_ids, first=0, **fields):
    """One pass over a sequence's next tokens."""
    count, end = len(token_ids), first + len(token_ids)
    window = Window(
        token_ids=torch.tensor(token_ids),
        positions=torch.arange(first, end),
        cache_rows=torch.arange(first, end),
        query_starts=torch.tensor([0, count]),
        context_lens=torch.tensor([end]),
        block_tables=torch.arange(-(-end // worker.block_size))[None],
        query_lens=(count,),
        max_context_len=end,
        **fields,
    )
    return worker.forward(window).clone()


def head_worker(folder, target_folder, backend=CPUWorker, method=None, load_format="auto", **options):
    target, head = backend(WorkerConfig(target_folder)), backend(WorkerConfig(str(folder), load_format=load_format))
    head.spec = read_head_spec(head.source, method, target.spec, target.source, dummy=load_format == "dummy", **options)
    return head


def unrolled(head, states, **first_chunk):
    """The logits after PROMPT and after each of DRAFTED. Of the prompt's first chunk only the KV is used."""
    run(head, PROMPT[1:8], states=states[:7], kv_only=True, **first_chunk)
    outputs = [run(head, PROMPT[8:], 7, states=states[7:])[-1:]]
    for position, token in enumerate(DRAFTED, len(PROMPT) - 1):
        outputs.append(run(head, [token], position, states=outputs[-1], own_states=True))
    return head.logits(torch.cat(outputs))


def assert_matches(reference, target_folder, backend=CPUWorker, **options):
    head = start(head_worker(reference.folder, target_folder, backend, **options))
    assert (head.spec.method, head.spec.state_layers) == (reference.method, reference.state_layers)
    actual = unrolled(head, reference.target_states(PROMPT[:-1])[0])
    torch.testing.assert_close(actual, reference.logits(PROMPT, DRAFTED), atol=2e-4, rtol=0)


@BACKENDS
@pytest.mark.parametrize("name", HEADS)
def test_logits_match_the_reference_at_every_level(tmp_path, deep, name, backend):
    assert_matches(heads.make_head(tmp_path, deep[1], **HEADS[name]), deep[0], backend)


@pytest.mark.parametrize("tying", ["tied", "untied", "tied-only-in-the-config"])
@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_a_head_borrows_what_its_target_computes_with(tmp_path, method, tying):
    model = tiny.make_model(tie_word_embeddings=tying == "tied")
    target = tiny.save(tmp_path / "target", model, None)
    if tying == "tied-only-in-the-config":
        config = copy.deepcopy(model.config)
        config.tie_word_embeddings = True
        config.save_pretrained(target)
    reference = heads.make_head(tmp_path / "head", model, method, draft_vocab_size=101, tie_word_embeddings=True)
    reference.weights.pop("lm_head.weight", None)
    assert_matches(reference.save(), target)


@BACKENDS
def test_a_target_returns_the_layer_inputs_of_transformers_with_given_embeddings(deep, backend):
    folder, model = deep
    generator = torch.Generator().manual_seed(0)
    embeds, mask = torch.randn(len(PROMPT), 64, generator=generator), torch.arange(len(PROMPT)) % 3 == 0
    with torch.no_grad():
        inputs = torch.where(mask[:, None], embeds, model.model.embed_tokens(torch.tensor(PROMPT)))
        expected = model(inputs_embeds=inputs[None], output_hidden_states=True)
    target = backend(WorkerConfig(folder))
    target.state_layers = (0, 4, 4, 7)
    rows = run(start(target), PROMPT, embeds=embeds, embeds_mask=mask)
    states = torch.cat([expected.hidden_states[index][0] for index in (8, 0, 4, 4, 7)], dim=1)
    torch.testing.assert_close(rows, states, atol=1e-4, rtol=0)
    torch.testing.assert_close(target.logits(rows[:, :64].contiguous()), expected.logits[0], atol=1e-4, rtol=0)


@BACKENDS
@pytest.mark.parametrize("method", ["eagle", "eagle3"])
def test_a_head_takes_given_embeddings(tmp_path, deep, method, backend):
    reference = heads.make_head(tmp_path, deep[1], method)
    embeds, mask = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3 > 0
    states = reference.target_states(PROMPT[:-1], embeds, mask)[0]
    actual = unrolled(start(head_worker(tmp_path, deep[0], backend)), states, embeds=embeds[1:], embeds_mask=mask[1:])
    expected = reference.logits(PROMPT, DRAFTED, embeds=embeds, embeds_mask=mask)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("settings", "borrowed"),
    [
        ({"method": "eagle", "biased": (*QKV, "o_proj")}, False),
        ({"layout": "authors", "draft_vocab_size": 101, "own_embedding": True, "intermediate_size": 97}, False),
        ({"layout": "speculators", "draft_vocab_size": 101, "num_layers": 2, "fc_norm": True}, True),
    ],
    ids=["eagle", "pickled", "borrowed-rows"],
)
def test_every_rank_of_a_split_head_matches_the_reference(tmp_path, deep, settings, borrowed, size):
    reference = heads.make_head(tmp_path, deep[1], **settings)
    if borrowed:
        del reference.weights["lm_head.weight"]
    whole, states = head_worker(reference.save().folder, deep[0]), reference.target_states(PROMPT[:-1])[0]
    barrier, table = threading.Barrier(size, timeout=60), [None] * size
    groups = [Group(rank, size, rank, size, ThreadCollectives(rank, table, barrier)) for rank in range(size)]
    ranks = [start(copy.deepcopy(whole), group) for group in groups]
    with ThreadPoolExecutor(size) as threads:
        for actual in threads.map(unrolled, ranks, [states] * size):
            torch.testing.assert_close(actual, reference.logits(PROMPT, DRAFTED), atol=2e-4, rtol=0)
