"""The KV cache in 8-bit integers. test_kernels_invariance.py shows that its bits do not depend on the batch."""

import math

import pytest
import torch

from hwspec import LLM, InvalidInputError, WorkerConfig
from hwspec.ops.base import Heads, Ops
from hwspec.workers import ModelWorker
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.scripted import greedy, tokens
from tests.workers.cpu.test_kernels import REFERENCE, every_set, make_ops, make_window

LENGTH = 150
PROMPTS = [tiny.prompt(length, seed=length) for length in (3, 8, 20)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend(ops, qkv, heads, block_size=16):
    """Attention over one sequence, without rotary angles."""
    table = torch.randperm(math.ceil(len(qkv) / block_size))[None]
    cache, window = (
        ops.new_cache(table.numel(), block_size, heads),
        make_window([[0] * len(qkv)], [0], table, block_size),
    )
    rotary = torch.tensor([1.0, 0.0]).repeat_interleave(heads.head_dim // 2).repeat(len(qkv), 1)
    return ops.attention(
        ops.rotate_and_cache(qkv.flatten(1).clone(), rotary, heads, cache, window), heads, cache, window
    )


def relative_error(instruction_set, qkv, heads, block_size=16):
    expected = attend(REFERENCE, qkv, heads)
    return (
        attend(make_ops(instruction_set, int8_cache=True), qkv, heads, block_size) - expected
    ).norm() / expected.norm()


@every_set
@pytest.mark.parametrize(("head_dim", "block_size"), [(2, 16), (38, 5), (64, 16), (96, 128), (256, 8)])
def test_attention_is_near_that_of_floats(instruction_set, head_dim, block_size):
    qkv = torch.randn(LENGTH, 8, head_dim)
    qkv[:, 6:] *= 10.0 ** torch.randint(-3, 3, (LENGTH, 2, 1))  # Each value needs its own scale.
    for heads in (Heads(4, 2, head_dim), Heads(4, 2, head_dim, 20, softcap=3.0, sinks=torch.randn(4))):
        assert 0 < relative_error(instruction_set, qkv, heads, block_size) < 0.015


@every_set
def test_one_large_dimension_of_the_keys_costs_the_others_little(instruction_set):
    """In steps of 40 / 127, the others would be rounded by 0.09 of their size."""
    qkv = torch.randn(LENGTH, 3, 64)
    qkv[:, 0, 5::32], qkv[:, 1, 5::32] = 0, 40
    assert relative_error(instruction_set, qkv, Heads(1, 1, 64)) < 0.06


@every_set
def test_keys_that_all_point_one_way_do_not_overflow_a_sum(instruction_set):
    qkv = torch.randn(LENGTH, 3, 32)
    qkv[:, :2] = 0
    qkv[:, :2, 0] = 3 * torch.randn(LENGTH, 2)  # The rotation makes all 32 integers alike.
    assert relative_error(instruction_set, qkv, Heads(1, 1, 32)) < 0.03


@every_set
def test_zeros_give_zeros(instruction_set):
    assert not attend(make_ops(instruction_set, int8_cache=True), torch.zeros(5, 3, 32), Heads(1, 1, 32)).any()


@pytest.mark.parametrize("head_dim", [2, 38, 64, 96, 576])
@pytest.mark.parametrize("int8_cache", [True, False])
def test_a_moved_entry_is_as_if_written_there(head_dim, int8_cache):
    ops, heads, table = make_ops(int8_cache=int8_cache), Heads(2, 2, head_dim), torch.arange(2)[None]
    qkv, rotary = torch.randn(10, 6 * head_dim), torch.randn(1, head_dim).repeat(10, 1)
    caches = [ops.new_cache(2, 5, heads) for _ in range(2)]
    for cache, order in zip(caches, (range(10), [0, 7, 4, *range(3, 10)]), strict=True):
        ops.rotate_and_cache(qkv[list(order)], rotary, heads, cache, make_window([[0] * 10], [0], table, 5))
    ops.move_kv(caches[0], torch.tensor([7, 4]), torch.tensor([1, 2]))
    assert torch.equal(*caches)
    with pytest.raises(ValueError, match="cache row 10 is out of range"):
        ops.move_kv(caches[0], torch.tensor([0]), torch.tensor([10]))


def test_speculation_and_batching_change_no_logprob(make_llm, draft):
    params = greedy(max_tokens=40, logprobs=2, temperature=0.8, seed=0)
    plain = make_llm(kv_cache_dtype="int8", enable_prefix_caching=False)
    expected = [plain.generate(prompt, params)[0].outputs for prompt in PROMPTS]
    assert expected != [each.outputs for each in make_llm().generate(PROMPTS, params)]
    tree = {"model": draft, "topk": 2, "num_speculative_tokens": 3}
    llm = make_llm(kv_cache_dtype="int8", speculative_config=tree, block_size=4)
    for _ in range(2):  # the second time from the prefix cache
        assert [each.outputs for each in llm.generate(PROMPTS, params)] == expected
    assert llm.stats().num_accepted_tokens > 100


def test_a_block_takes_the_bytes_that_are_reported(target):
    worker = CPUWorker(WorkerConfig(target, kv_cache_dtype="int8"))
    worker.init_device()
    worker.load_model()
    worker.initialize_cache(3, 0)
    assert sum(cache.nbytes for cache in worker.caches) == 3 * worker.describe().block_bytes


@pytest.mark.parametrize(
    ("own", "expected"), [({}, "int8"), ({"kv_cache_dtype": None}, "int8"), ({"kv_cache_dtype": "auto"}, "auto")]
)
def test_a_draft_takes_the_targets_cache_type_unless_it_has_its_own(make_llm, draft, own, expected):
    llm = make_llm(kv_cache_dtype="int8", speculative_config={"model": draft, **own})
    assert llm.describe().speculation.draft.config.kv_cache_dtype == expected


def test_transformers_code_runs_on_it(make_llm):
    own, through = (make_llm(kv_cache_dtype="int8", model_impl=name) for name in ("hwspec", "transformers"))
    assert tokens(through.generate(PROMPTS, greedy(max_tokens=4))) == tokens(
        own.generate(PROMPTS, greedy(max_tokens=4))
    )


def test_a_recurrent_model_keeps_its_attention_layers_in_it(make_llm, recurrent_target, recurrent_draft):
    plain = make_llm(recurrent_target, kv_cache_dtype="int8")
    speculation = {"model": recurrent_draft, "num_speculative_tokens": 3}
    llm = make_llm(recurrent_target, kv_cache_dtype="int8", speculative_config=speculation)
    assert tokens(llm.generate(PROMPTS, greedy())) == tokens(plain.generate(PROMPTS, greedy()))
    assert plain.describe().block_bytes < make_llm(recurrent_target).describe().block_bytes


class TorchOps(CPUWorker):
    def make_ops(self):
        return Ops(self.device, self.dtype)


def test_what_has_no_such_cache_says_so(target):
    config = WorkerConfig(target, kv_cache_dtype="int8")
    with pytest.raises(InvalidInputError, match="ModelWorker does not support kv_cache_dtype='int8'"):
        ModelWorker(config)
    with pytest.raises(InvalidInputError, match="kv_cache_dtype='int8' needs hwspec's CPU kernels: TorchOps makes"):
        TorchOps(config).describe()
    with pytest.raises(InvalidInputError, match=r"kv_cache_dtype must be .*'int8', not 'fp8'"):
        LLM(target, kv_cache_dtype="fp8")
