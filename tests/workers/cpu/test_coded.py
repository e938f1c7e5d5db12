"""bfloat16 weights in 12 bits: nothing is lost, and no result changes."""

import pytest
import torch

from hwspec import InvalidInputError, WorkerConfig
from hwspec.workers.cpu import CPUWorker
from tests import tiny
from tests.scripted import greedy
from tests.workers.cpu.test_kernels import every_set, make_ops, make_window


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both_ops(instruction_set, num_threads=2):
    """With 16 bits, and with 12."""
    return [make_ops(instruction_set, torch.bfloat16, None, num_threads, compress_weights=on) for on in (False, True)]


def from_bits(bits):
    return bits.to(torch.int16).view(torch.bfloat16)


def assert_holds(ops, weight, rows):
    """The matrix is compressed, and gives back these rows bit for bit."""
    matrix = ops.matrix(weight)
    assert matrix.nbytes < 0.78 * ops.matrix_bytes(*weight.shape)
    found = ops.embed(matrix, make_window([rows], [0], torch.zeros(1, 1, dtype=torch.int64), len(rows)))
    assert torch.equal(found.view(torch.int32), weight[rows].view(torch.int16).int() << 16)


@every_set
def test_every_bit_pattern_is_decoded_exactly_through_the_table(instruction_set):
    ops = both_ops(instruction_set)[1]
    for high_bytes in torch.randperm(256).view(16, 16):
        patterns = (high_bytes[:, None] << 8 | torch.arange(256)).flatten()
        assert_holds(ops, from_bits(patterns[torch.randperm(4096)]).view(32, 128), list(range(32)))


@pytest.fixture(scope="module")
def with_every_pattern():
    """A matrix of ones, so large that every other pattern is rare in it, and the rows that hold those."""
    generator, weight = torch.Generator().manual_seed(0), torch.ones(8448, 2048, dtype=torch.bfloat16)
    rows = torch.randperm(len(weight), generator=generator)[:32]
    weight[rows] = from_bits(torch.randperm(2**16, generator=generator)).view(32, 2048)
    return weight, rows.tolist()


@every_set
def test_every_bit_pattern_is_decoded_exactly_among_rare_ones(instruction_set, with_every_pattern):
    assert_holds(both_ops(instruction_set)[1], *with_every_pattern)


@every_set
@pytest.mark.parametrize(("outputs", "inputs"), [(4200, 96), (260, 1100)], ids=["four panels at once", "two slabs"])
def test_products_have_the_bits_of_sixteen_bit_weights(instruction_set, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    # Outliers are rare weights that would show in any product. Some stand side by side, and at both ends.
    weight.view(-1)[torch.randint(weight.numel(), (200,))] *= 1e6
    weight[:3, :2] = weight[-1, -1] = -3e9
    x = torch.randn(64, inputs)
    plain = both_ops(instruction_set)[0]
    expected = plain.linear(x, plain.matrix(weight, bias))
    for num_threads in (1, 3):
        ops = both_ops(instruction_set, num_threads)[1]
        matrix = ops.matrix(weight, bias)
        assert matrix.nbytes < 0.78 * ops.matrix_bytes(outputs, inputs)
        for tokens in (*range(1, 14), 25, 64):
            assert torch.equal(ops.linear(x[:tokens], matrix), expected[:tokens]), f"{tokens} tokens"


@every_set
def test_weights_with_many_rare_values_keep_sixteen_bits(instruction_set):
    weight, x = (torch.randn(64, 256) * 10.0 ** torch.randint(-20, 20, (64, 256))).bfloat16(), torch.randn(3, 256)
    plain, ops = both_ops(instruction_set)
    matrix = ops.matrix(weight)
    assert matrix.nbytes == ops.matrix_bytes(64, 256) == 2 * weight.numel()
    assert torch.equal(ops.linear(x, matrix), plain.linear(x, plain.matrix(weight)))


def test_a_row_too_long_for_the_list_of_rare_weights_keeps_sixteen_bits():
    weight = torch.ones(1, 2**18 + 32, dtype=torch.bfloat16)
    weight[0, -1] = 2.0**20
    ops = both_ops(None)[1]
    matrix = ops.matrix(weight)
    assert matrix.nbytes == ops.matrix_bytes(*weight.shape)
    assert ops.linear(torch.ones(weight.shape), matrix).item() == 2**18 + 31 + 2**20


def test_an_llm_gives_the_same_logprobs_from_fewer_bytes(make_llm, target, draft):
    prompts, params = [tiny.prompt(length, seed=length) for length in (3, 20)], greedy(max_tokens=20, logprobs=3)
    plain = make_llm(dtype="bfloat16", device_options={"compress_weights": False})
    options = {"dtype": "bfloat16", "device_options": {"compress_weights": True}}
    compressed = make_llm(speculative_config={"model": draft, "num_speculative_tokens": 3}, **options)
    assert [each.outputs for each in compressed.generate(prompts, params)] == [
        each.outputs for each in plain.generate(prompts, params)
    ]
    before_loading, info = CPUWorker(WorkerConfig(target, **options)).describe(), compressed.describe()
    assert before_loading.weight_bytes == plain.describe().weight_bytes
    assert 0.75 < info.weight_bytes / before_loading.weight_bytes < 0.85
    assert info.streamed_bytes < 0.85 * before_loading.streamed_bytes


def test_compress_weights_must_be_a_flag(make_llm):
    with pytest.raises(InvalidInputError, match="compress_weights must be True or False"):
        make_llm(device_options={"compress_weights": "no"})
