"""Bad input raises before anything is written, and memory is taken only as needed."""

import sys
from dataclasses import replace

import psutil
import pytest
import torch

from hwspec.ops.base import Heads, Norm
from hwspec.workers.cpu import kernels
from hwspec.workers.cpu.recording import RecordedForward
from tests.workers.cpu.test_kernels import make_ops, make_window
from tests.workers.cpu.test_kernels_invariance import Model

HEADS = Heads(4, 2, 8)
WINDOW = make_window([[0, 0]], [0], torch.tensor([[1]]), 4)
IDS = torch.arange(2)


@pytest.mark.parametrize("recorded", [False, True], ids=["eager", "recorded"])
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("token_ids", [1, 103, 3], "token id 103"),
        ("token_ids", [1, -1, 3], "token_ids must not be negative"),
        ("token_ids", [1.0, 2.0, 3.0], "token_ids must be int64"),
        ("positions", [0, 128, 0], "position 128"),
        ("positions", [0, 1], r"positions must be int64 \[3\]"),
        ("cache_rows", [0, 24 * 16, 1], "cache row 384"),
        ("cache_rows", [0, -1, 1], "cache_rows must not be negative"),
        ("block_tables", [[0], [24]], "block id 24"),
        ("block_tables", [[0], [-1]], "block_tables must not be negative"),
        ("block_tables", [[0]], r"block_tables must be int64 \[2, any\]"),
        ("context_lens", [2, 17], "must cover context_lens"),
        ("context_lens", [1, 1], "must include the window's tokens"),
        ("query_starts", [0, 2, 4], "must run from 0"),
        ("query_starts", [1, 2, 3], "must run from 0"),
        ("query_starts", [0, 0, 3], "give each sequence a token"),
        ("tree_mask", [[True]], r"tree_mask must be bool \[3, any\]"),
    ],
)
def test_a_bad_window_is_refused(recorded, field, value, message):
    model = Model(ops := make_ops())
    forward = RecordedForward(ops, model.forward, 8) if recorded else model.forward
    window = replace(model.window([[1, 2], [3]], [0, 0]), **{field: torch.tensor(value)})
    with pytest.raises(ValueError, match=message):
        forward(window)
    if recorded:
        assert all(cache.isnan().all() for cache in model.caches)


def attend(ops, q=None, heads=HEADS, cache=None):
    cache = ops.new_cache(2, 4, HEADS) if cache is None else cache
    return ops.attention(torch.ones(2, 32) if q is None else q, heads, cache, WINDOW)


def rotate(ops, qkv_width=64, rotary_width=8):
    cache = ops.new_cache(2, 4, HEADS)
    return ops.rotate_and_cache(torch.ones(2, qkv_width), torch.ones(4, rotary_width), HEADS, cache, WINDOW)


BAD_CALLS = {
    r"x must be float32 \[2, 5\], not float32 \[2, 4\]": lambda o: o.linear(torch.ones(2, 4), o.matrix(torch.eye(5))),
    "x must be float32 .* not float64": lambda o: o.linear(torch.eye(5).double(), o.matrix(torch.eye(5))),
    r"weight must be float32 \[any, any\]": lambda o: o.matrix(torch.ones(5)),
    "must not be empty": lambda o: o.matrix(torch.ones(0, 5)),
    "bias must be": lambda o: o.matrix(torch.eye(5), torch.ones(4)),
    "norm's weight must be": lambda o: o.norm(torch.eye(5), Norm(torch.ones(4), 1.0)),
    "addend must be": lambda o: o.add_norm(torch.ones(4, 5), torch.eye(5), Norm(torch.ones(5), 1.0)),
    "gate_up must be": lambda o: o.activation(torch.eye(5)),
    "qkv must be": lambda o: rotate(o, qkv_width=56),
    "rotary must be": lambda o: rotate(o, rotary_width=4),
    "q must be": lambda o: attend(o, q=torch.ones(2, 24)),
    "has 2 tokens, but the input has 3": lambda o: attend(o, q=torch.ones(3, 32)),
    "multiple of num_kv_heads": lambda o: attend(o, heads=Heads(4, 3, 8)),
    "positive and even": lambda o: attend(o, heads=Heads(4, 2, 7)),
    "sliding_window must be positive": lambda o: attend(o, heads=Heads(4, 2, 8, 0)),
    "cache must be float32": lambda o: attend(o, cache=o.new_cache(2, 4, Heads(4, 1, 8))),
    "cache must be contiguous": lambda o: attend(o, cache=o.new_cache(4, 4, HEADS)[::2]),
    "block size must be positive": lambda o: attend(o, cache=o.new_cache(2, 0, HEADS)),
    "top_k must be from 1": lambda o: o.cutoff(torch.eye(2), IDS, torch.ones(2)),
    "top_p must be in": lambda o: o.cutoff(torch.eye(2), IDS + 1, torch.zeros(2)),
    "seeds must be": lambda o: o.sample(torch.eye(2), None, IDS[:1], IDS),
    "noisy must be": lambda o: o.sample(torch.eye(2), IDS, IDS, IDS),
    "must have a column": lambda o: o.sample(torch.ones(2, 0), None, IDS, IDS),
    "not torch.float64": lambda _: make_ops(dtype=torch.float64),
    "not 'int3'": lambda _: make_ops(quantization="int3"),
    "num_threads must be": lambda _: make_ops(num_threads=0),
    "cannot run 'mmx'; it has .*portable": lambda _: make_ops("mmx"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_refused(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](make_ops())


@pytest.mark.skipif(len(kernels.instruction_sets()) < 2, reason="this machine has one instruction set")
def test_a_matrix_packed_for_another_instruction_set_is_refused():
    with pytest.raises(ValueError, match="not packed for this instruction set"):
        make_ops().linear(torch.eye(5), make_ops("portable").matrix(torch.eye(5)))


def test_without_the_extension_nothing_is_offered_and_the_error_names_the_fix(monkeypatch):
    monkeypatch.setattr(kernels, "native", None)
    assert not kernels.available()
    assert kernels.instruction_sets() == []
    with pytest.raises(RuntimeError, match="compiler"):
        make_ops()


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's resident pages")
def test_a_cache_takes_memory_only_for_the_blocks_in_use():
    before = resident_mib()
    cache = make_ops().new_cache(2**17, 16, HEADS)  # 256 MiB
    cache[:4096] = 1  # blocks are handed out in order
    assert resident_mib() - before < 32


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's resident pages")
def test_a_dropped_matrix_gives_its_memory_back():
    ops = make_ops()
    matrix = ops.matrix(torch.ones(4096, 4096, dtype=torch.bfloat16))  # 64 MiB packed
    before = resident_mib()
    del matrix
    assert before - resident_mib() > 48
