from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.workers.neuron.harness import (
    ONE_SHAPE,
    TWO_CONTEXTS,
    assert_close,
    logits,
    poison,
    reference,
    start,
    text,
    window,
)

pytestmark = pytest.mark.xdist_group("neuron")
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(scope="module")
def llama():
    return tiny.make_model()


@pytest.fixture(scope="module")
def started(target):
    return start(target, TWO_CONTEXTS)


@pytest.fixture
def worker(started):
    """Batches of 1 and 4, widths of 1 and 8, contexts of 16 and 40."""
    poison(started)
    return started


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Head norms, biases, tied embeddings and a sliding window in one layer of two: (model, worker)."""
    model = tiny.make_model("qwen3", head_dim=8, attention_bias=True, tie_word_embeddings=True, **SLIDING)
    return model, start(tiny.save(tmp_path_factory.mktemp("qwen3"), model, tokenizer=None), ONE_SHAPE)


@pytest.mark.parametrize("batch", [1, 2, 4, 5])
@pytest.mark.parametrize("width", [1, 2, 8, 9])
@pytest.mark.parametrize("context", [16, 17, 40])
def test_logits_equal_transformers_at_and_past_every_bucket_edge(worker, llama, batch, width, context):
    rows = [(5 - index, text(context - index, seed=index), width) for index in range(batch)]
    assert_close(logits(worker, rows), reference(llama, rows))


def test_prompts_drafts_and_decodes_share_a_window(worker, llama):
    shapes = [(30, 1), (40, 40), (1, 1), (17, 5), (33, 25), (12, 3)]  # also more rows than the largest head has
    rows = [(block, text(length, seed=block), width) for block, (length, width) in enumerate(shapes)]
    assert_close(logits(worker, rows), reference(llama, rows))


def test_a_pass_writes_only_its_own_entries_and_the_scratch_block(worker):
    worker.forward(window(worker, [(3, text(3), 3), (0, text(11), 11)]))
    expected = torch.zeros(6, 40, dtype=torch.bool)
    expected[3, :3] = expected[0, :11] = True
    for cache in worker.caches:
        assert torch.equal(~cache[:6].isnan().flatten(2).all(dim=2), expected)


def test_a_rejected_draft_leaves_no_trace(worker, llama):
    logits(worker, [(2, text(10) + text(5, seed=1), 5)])
    rows = [(2, [*text(10), 7], 1)]
    assert_close(worker.logits(worker.forward(window(worker, rows))), reference(llama, rows))


def test_nan_in_one_sequence_spares_its_neighbour(worker, llama):
    healthy = (1, text(6), 6)
    found = worker.logits(worker.forward(window(worker, [(0, text(9), 2), healthy])))
    assert found[:2].isnan().all()
    assert_close(found[2:], reference(llama, [healthy]))


def test_a_context_past_max_model_len_is_refused(worker):
    with pytest.raises(ValueError, match="41 exceeds the largest bucket, 40"):
        worker.forward(window(worker, [(0, text(41), 1)]))


def test_head_norms_biases_and_sliding_windows_equal_transformers(qwen3):
    model, worker = qwen3
    rows = [(0, text(23), 10), (1, text(2), 2), (4, text(9, seed=1), 1)]
    assert_close(logits(worker, rows), reference(model, rows))


@pytest.mark.parametrize("prefix_length", [1, 7])
def test_each_node_of_a_tree_sees_only_its_path(qwen3, prefix_length):
    model, worker = qwen3
    parents = [None, 0, 0, 1, 2, 1, 4]  # wider than the widest bucket
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], node])
    prefix, nodes, chain = text(prefix_length), text(7, seed=1), (1, text(2, seed=2), 2)
    mask = torch.ones(2 + 7, 7, dtype=torch.bool)
    mask[2:] = torch.tensor([[column in path for column in range(7)] for path in paths])
    positions = torch.tensor([0, 1, *(prefix_length + len(path) - 1 for path in paths)])

    poison(worker)
    worker.forward(window(worker, [(3, prefix, prefix_length)]))
    tree = replace(window(worker, [chain, (3, prefix + nodes, 7)]), positions=positions, tree_mask=mask)
    expected = reference(model, [chain, *((3, prefix + [nodes[node] for node in path], 1) for path in paths)])
    assert_close(worker.logits(worker.forward(tree)), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_16_bit_logits_are_near_the_exact_ones(target, llama, dtype, tolerance):
    rows = [(0, text(13), 6)]
    found, expected = logits(start(target, ONE_SHAPE, dtype=dtype), rows), reference(llama, rows)
    assert found.dtype == getattr(torch, dtype)
    assert (found - expected).norm() < tolerance * expected.norm()


def test_workers_that_share_graphs_keep_their_own_weights(worker, llama, draft):
    other, rows = start(draft, TWO_CONTEXTS), [(0, text(12), 3)]
    assert_close(logits(other, rows), reference(tiny.perturbed(tiny.make_model()), rows))
    assert_close(logits(worker, rows), reference(llama, rows))


def test_models_that_differ_only_by_a_constant_share_no_graph(target, tmp_path):
    start(target, ONE_SHAPE)
    model, rows = tiny.make_model(rms_norm_eps=0.5), [(0, text(5), 5)]
    worker = start(tiny.save(tmp_path, model, tokenizer=None), ONE_SHAPE)
    assert_close(logits(worker, rows), reference(model, rows))
