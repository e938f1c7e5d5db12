"""A token's logits have the same bits however it is computed."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from hwspec.models.decoder import Decoder
from hwspec.models.spec import ModelSpec
from tests.workers.cpu.test_kernels import ancestry, every_set, make_ops, make_window

# Wide enough for threads and cache blocking to come into play, with no size a multiple of a vector.
SPEC = ModelSpec(
    vocab_size=103,
    hidden_size=70,
    intermediate_size=1100,
    num_heads=6,
    num_kv_heads=2,
    head_dim=38,
    sliding_windows=(None, 11, 2),
    max_positions=128,
    norm_eps=1e-5,
    rope_frequencies=tuple(0.7**i for i in range(19)),
    rope_scale=1.0,
    qkv_bias=True,
    out_bias=False,
    mlp_bias=True,
    head_norms=True,
    tied_embeddings=False,
    dtype=torch.float32,
    eos_token_ids=(),
)
POISON = SPEC.vocab_size - 1  # its embedding holds a NaN
PROMPT = torch.randint(POISON, (75,), generator=torch.Generator().manual_seed(0)).tolist()
STORAGES = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16, "compress_weights": False},
    "fp16": {"dtype": torch.float16},
    "int8": {"dtype": torch.bfloat16, "quantization": "int8"},
    "int4": {"dtype": torch.bfloat16, "quantization": "int4"},
    "12-bit weights, int8 cache": {"dtype": torch.bfloat16, "compress_weights": True, "int8_cache": True},
}


@cache
def weights():
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator) / math.prod(shape[1:]) ** 0.5
        for name, shape in SPEC.tensor_shapes().items()
    }
    tensors["model.embed_tokens.weight"][POISON, 40] = math.nan
    return tensors


class Model:
    """The decoder with room for three sequences, in shuffled blocks that start as NaN."""

    def __init__(self, ops, block_size=16):
        self.decoder = Decoder(SPEC, ops, weights().__getitem__, SPEC.max_positions)
        self.block_size = block_size
        num_blocks = 3 * math.ceil(SPEC.max_positions / block_size)
        self.tables = torch.randperm(num_blocks, generator=torch.Generator().manual_seed(0)).view(3, -1)
        self.caches = self.decoder.new_caches(num_blocks, block_size)
        for layer in self.caches:
            layer.view(torch.int8).fill_(-1)  # NaN in every type, and in an int8 cache's scales

    def window(self, token_ids, starts, **options):
        return make_window(token_ids, starts, self.tables[: len(starts)], self.block_size, **options)

    def forward(self, window):
        return self.decoder.logits(self.decoder.forward(window, self.caches))

    def logits(self, token_ids, start=0, **options):
        return self.forward(self.window([token_ids], [start], **options))


@every_set
@pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
class TestSameBits:
    @pytest.fixture
    def ops(self, instruction_set, storage):
        return make_ops(instruction_set, **storage)

    @pytest.fixture
    def expected(self, ops):
        logits = Model(ops).logits(PROMPT)
        assert logits.isfinite().all()
        return logits

    def test_however_the_prompt_is_chunked(self, ops, expected):
        for sizes in ([1] * 75, [*range(2, 12), 10], [12, 13, 50]):
            model, start = Model(ops), 0
            for size in sizes:
                assert torch.equal(model.logits(PROMPT[start : start + size], start), expected[start : start + size])
                start += size

    def test_at_any_block_size(self, ops, expected):
        for block_size in (1, 3, 8, 20, 128):
            assert torch.equal(Model(ops, block_size).logits(PROMPT), expected)

    def test_at_any_thread_count(self, instruction_set, storage, expected):
        for num_threads in (1, 7, 3):
            model = Model(make_ops(instruction_set, num_threads=num_threads, **storage))
            assert torch.equal(model.logits(PROMPT), expected)
            assert torch.equal(model.logits(PROMPT[73:], 73), expected[73:])

    def test_beside_other_sequences_that_hold_nan(self, ops, expected):
        model = Model(ops)
        first = model.forward(model.window([[1, POISON, 2], PROMPT[:70], [POISON]], [0, 0, 0]))
        second = model.forward(model.window([[3], PROMPT[70:], [4, 5]], [3, 70, 1]))
        assert torch.equal(torch.cat((first[3:73], second[1:6])), expected)
        assert first[0].isfinite().all()
        assert torch.cat((first[1:3], first[73:], second[:1], second[6:])).isnan().all()

    @pytest.mark.parametrize("context", [0, 5, 61])
    def test_for_a_tree_node_and_its_path_as_a_chain(self, ops, context):
        mask = ancestry([-1, 0, 0, 0, 1, 3, 3, 6, 4, 7, 9])
        tokens = torch.tensor([10, 11, POISON, 13, 14, POISON, 16, 17, 18, 19, 20])
        positions = context + mask.sum(dim=1) - 1
        model = Model(ops)
        model.logits(PROMPT)
        tree = model.logits(tokens.tolist(), context, positions=positions, tree_mask=mask)
        later_nodes = model.logits(tokens[7:].tolist(), context + 7, positions=positions[7:], tree_mask=mask[7:])
        assert torch.equal(later_nodes, tree[7:])
        for leaf in (8, 10):
            assert torch.equal(model.logits(tokens[mask[leaf]].tolist(), context), tree[mask[leaf]])


def test_python_threads_can_share_the_pool():
    expected = Model(make_ops()).logits(PROMPT)

    def agrees(num_threads):
        model = Model(make_ops(num_threads=num_threads))
        return all(torch.equal(model.logits(PROMPT), expected) for _ in range(20))

    with ThreadPoolExecutor(3) as executor:
        assert all(executor.map(agrees, (2, 3, 5)))


FORK_WHILE_BUSY = """
import os, signal, threading
import numpy as np
import hwspec.workers.cpu._kernels as native

signal.alarm(60)
device = native.Device(native.instruction_sets()[0], 3)
matrix = native.Matrix(device, "float32", np.ones((2048, 512), np.float32), None)
out = np.zeros((256, 2048), np.float32)
program = native.Program(device, 256)
for _ in range(20):
    program.linear(np.ones((256, 512), np.float32), matrix, out)
busy = threading.Thread(target=program.run, args=(None,))
busy.start()
while not out.any():
    pass
if (child := os.fork()) == 0:
    signal.alarm(30)
    out[:] = 0
    program.run(None)
    os._exit(0 if (out == 512).all() else 1)
busy.join()
raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_kernel_can_compute_and_the_parent_exits_cleanly():
    assert subprocess.run([sys.executable, "-c", FORK_WHILE_BUSY], check=False).returncode == 0
