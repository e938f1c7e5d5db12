"""Each op, on each instruction set that this machine has, against torch's ops or float64 maths."""

import math
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import gelu
from torch.testing import assert_close

from hwspec.ops.base import Heads, Norm, Ops
from hwspec.ops.noise import gumbel
from hwspec.ops.window import Window
from hwspec.workers.cpu import kernels
from hwspec.workers.cpu.ops import KernelOps

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FORMATS = [*((dtype, None) for dtype in DTYPES), (torch.bfloat16, "int8"), (torch.bfloat16, "int4")]
REFERENCE = Ops(torch.device("cpu"), torch.float32)
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)]).double()

every_set = pytest.mark.parametrize("instruction_set", kernels.instruction_sets())
every_format = pytest.mark.parametrize(("dtype", "quantization"), FORMATS, ids=["fp32", "bf16", "fp16", "int8", "int4"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])


def make_ops(instruction_set=None, dtype=torch.float32, quantization=None, num_threads=2, **options):
    return KernelOps(
        dtype, quantization=quantization, num_threads=num_threads, instruction_set=instruction_set, **options
    )


def make_window(token_ids, starts, tables, block_size, *, positions=None, tree_mask=None):
    """Sequence b has `starts[b]` entries in the blocks `tables[b]`, and goes on with `token_ids[b]`."""
    entries = [torch.arange(start, start + len(ids)) for ids, start in zip(token_ids, starts, strict=True)]
    rows = [
        table[own // block_size] * block_size + own % block_size for table, own in zip(tables, entries, strict=True)
    ]
    query_lens = tuple(len(ids) for ids in token_ids)
    context_lens = torch.tensor(starts) + torch.tensor(query_lens)
    longest = int(context_lens.max())
    return Window(
        token_ids=torch.tensor([token for ids in token_ids for token in ids]),
        positions=torch.cat(entries) if positions is None else positions,
        cache_rows=torch.cat(rows),
        query_starts=torch.tensor([0, *accumulate(query_lens)]),
        context_lens=context_lens,
        block_tables=torch.stack(list(tables))[:, : math.ceil(longest / block_size)].contiguous(),
        query_lens=query_lens,
        max_context_len=longest,
        tree_mask=tree_mask,
    )


def ancestry(parents):
    """[nodes, nodes] bool: each node's path from the root, whose parent is -1."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored_weight(ops, matrix):
    ids = list(range(matrix.outputs))
    return ops.embed(matrix, make_window([ids], [0], torch.zeros(1, 1, dtype=torch.int64), len(ids)))


def in_groups(x):
    return torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))


def rotated(x):
    """The groups that int8 rounds. Rotating twice multiplies by 32."""
    return in_groups(x).double() @ HADAMARD


def int8_step(groups, most, most_pair=math.inf):
    pairs = groups.unflatten(2, (8, 2, 2))
    bounds = groups.abs() / most, pairs.norm(dim=(2, 4)) / 178.9, pairs.sum(4).flatten(2).abs() / most_pair
    return torch.cat(bounds, dim=2).amax(2, keepdim=True)


def test_the_extension_is_built_and_the_best_form_is_the_default():
    assert kernels.available()
    assert kernels.instruction_sets()[-1] == "portable"
    assert make_ops().instruction_set == kernels.instruction_sets()[0]


@pytest.mark.parametrize(("capability", "form"), [("AVX2", "avx2"), ("AVX512", "avx512")])
def test_a_form_is_offered_when_torch_finds_its_instructions(capability, form):
    if torch.backends.cpu.get_cpu_capability() != capability:
        pytest.skip(f"torch does not run on {capability} here")
    assert form in kernels.instruction_sets()


def test_read_bandwidth_is_in_bytes_per_second():
    assert 1e7 < kernels.read_bandwidth(2) < 1e13


@every_set
@every_dtype
@pytest.mark.parametrize("source", [*DTYPES, torch.float64], ids=str)
def test_embed_returns_the_weights_rounded_as_torch_does(instruction_set, dtype, source):
    weight = torch.randn(103, 45) * 10.0 ** torch.randint(-9, 6, (103, 45))
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519.0, 65520.0]
    weight[0, :12] = torch.tensor([*ties, math.inf, -math.inf, math.nan, 0.0])
    weight = weight.to(source)
    ops = make_ops(instruction_set, dtype)
    assert_close(stored_weight(ops, ops.matrix(weight)), weight.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@every_set
def test_a_matrix_of_several_parts_has_their_rows_in_order(instruction_set):
    ops, parts = make_ops(instruction_set), [torch.randn(rows, 45) for rows in (5, 0, 37, 1)]
    matrix = kernels.native.Matrix(ops.native_device, "float32", [part.numpy() for part in parts], None)
    assert torch.equal(stored_weight(ops, matrix), torch.cat(parts))
    for other in (torch.zeros(3, 44), torch.zeros(3, 45).half()):
        with pytest.raises(ValueError, match=r"weight must be float32 \[any, 45\]"):
            kernels.native.Matrix(ops.native_device, "float32", [parts[0].numpy(), other.numpy()], None)


@every_set
def test_int8_weights_are_within_half_a_step_of_their_rotated_group(instruction_set):
    weight = torch.randn(37, 128) * 10.0 ** torch.randint(-25, 25, (37, 1))
    weight[:, 32:64] *= 100
    weight[3] = 0
    ops = make_ops(instruction_set, quantization="int8")
    error = rotated(stored_weight(ops, ops.matrix(weight)) - weight).abs()
    assert (error <= int8_step(rotated(weight), 112) * 0.505).all()


@every_set
def test_int4_weights_are_the_nearest_of_their_groups_16_steps(instruction_set):
    weight = torch.randn(37, 1000) * 10.0 ** torch.randint(-25, 25, (37, 1))
    weight[:, 32:64] *= 100
    ops = make_ops(instruction_set, quantization="int4")
    groups, stored = in_groups(weight).double(), in_groups(stored_weight(ops, ops.matrix(weight))).double()
    step = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8).bfloat16().double()
    steps = stored / step
    assert torch.equal(steps, steps.round().clamp(-8, 7))
    assert ((steps - (groups / step).clamp(-8, 7)).abs() <= 0.5001).all()


@every_set
def test_int4_keeps_weights_that_it_can_hold_exactly(instruction_set):
    steps = torch.randint(-8, 8, (37, 3, 32)).index_fill(2, torch.tensor(5), -8)
    weight = (steps * torch.randn(37, 3, 1).bfloat16().float()).flatten(1)
    weight[3] = 0
    ops = make_ops(instruction_set, quantization="int4")
    assert torch.equal(stored_weight(ops, ops.matrix(weight)), weight)


@every_set
@every_format
def test_matrix_bytes_is_what_a_matrix_takes(instruction_set, dtype, quantization):
    ops = make_ops(instruction_set, dtype, quantization)
    weight = torch.arange(-103.0 * 12, 103 * 12).view(103, 24).div(64).exp2()  # too varied to compress
    assert ops.matrix_bytes(103, 24) == ops.matrix(weight).nbytes
    assert ops.matrix_bytes(64, 96) == 64 * 96 * {"int8": 34 / 32, "int4": 18 / 32, None: dtype.itemsize}[quantization]


@every_set
@every_format
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (6, 24), (103, 70), (96, 1100), (1100, 64), (8301, 40)])
def test_linear_matches_float64(instruction_set, dtype, quantization, outputs, inputs):
    ops = make_ops(instruction_set, dtype, quantization)
    if quantization == "int8":  # only a whole group can be exact once rotated; the next test covers the others
        inputs += -inputs % 32
    weight = torch.randn(outputs, inputs) / inputs**0.5
    for bias in (None, torch.randn(outputs)):
        matrix = ops.matrix(weight, bias)
        stored = stored_weight(ops, matrix).double()
        for tokens in (*range(14), 25, 77):
            x = torch.randn(tokens, inputs)
            if quantization:  # values that 8 bits hold exactly, at a scale of their own in each group
                most = 17 if quantization == "int8" else 127
                steps = in_groups(x).mul(most / 3).round().clamp(-most, most).index_fill(2, torch.tensor(0), -127)
                steps = steps @ HADAMARD.float() / 4 if quantization == "int8" else steps
                x = (steps * torch.rand(*steps.shape[:2], 1) / 40).flatten(1)[:, :inputs]
            rounds = (instruction_set, dtype, quantization) == ("avx512_bf16", torch.bfloat16, None)
            expected = (x.bfloat16() if rounds else x).double() @ stored.T + (0 if bias is None else bias)
            assert_close(ops.linear(x, matrix), expected.float(), rtol=1e-5, atol=2e-5)


@every_set
@pytest.mark.parametrize("inputs", [1, 24, 70])
def test_int8_pads_a_short_last_group_with_zeros(instruction_set, inputs):
    ops = make_ops(instruction_set, quantization="int8")
    x, weight = torch.randn(5, inputs), torch.randn(37, inputs)
    padded = ops.linear(in_groups(x).flatten(1), ops.matrix(in_groups(weight).flatten(1)))
    assert torch.equal(ops.linear(x, ops.matrix(weight)), padded)


@every_set
def test_int8_rounds_rotated_activations_to_the_nearest_step(instruction_set):
    ops = make_ops(instruction_set, quantization="int8")
    rotation = ops.matrix(torch.block_diag(*[HADAMARD * 112] * 3))  # which int8 holds exactly
    x = torch.randn(40, 96) * 10.0 ** torch.randint(-25, 25, (40, 1))
    x[2] = 0
    x[3:9, 40] *= 100
    error = (in_groups(ops.linear(x, rotation)) / 112 - rotated(x)).abs()
    assert (error <= int8_step(rotated(x), 127, 145) * 0.501).all()


@every_set
def test_int4_rounds_activations_to_the_nearest_step(instruction_set):
    ops = make_ops(instruction_set, quantization="int4")
    x = torch.randn(5, 70)
    x[2] = 0
    error = in_groups(ops.linear(x, ops.matrix(torch.eye(70))) - x).abs()
    assert (error <= in_groups(x).abs().amax(-1, keepdim=True) / 127 * 0.501).all()


@every_set
def test_int8_sums_do_not_overflow_on_parallel_vectors(instruction_set):
    ops = make_ops(instruction_set, quantization="int8")
    runs = torch.ones(32, 32).tril()
    shapes = torch.cat([runs, runs * HADAMARD[1], runs * HADAMARD[2], torch.randn(300, 32) * torch.rand(300, 32)])
    x = (torch.cat([shapes, -shapes]) @ HADAMARD).float()
    lengths = x.norm(dim=1)
    cosines = ops.linear(x, ops.matrix(x)) / lengths / lengths[:, None]
    assert_close(cosines, x @ x.T / lengths / lengths[:, None], rtol=0, atol=0.025)


@every_set
def test_int4_sums_do_not_overflow_on_their_largest_products(instruction_set):
    ops = make_ops(instruction_set, quantization="int4")
    pairs = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat_interleave(2, dim=1).repeat(1, 8)
    x, weight = 2.0 * pairs - 1, torch.tensor([-8.0, 7.0])[pairs]
    weight[:, 0] = -8
    assert_close(ops.linear(x, ops.matrix(weight)), x @ weight.T)


@every_set
@every_format
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_spoils_its_own_row_or_column_and_no_other(instruction_set, dtype, quantization, bad):
    ops = make_ops(instruction_set, dtype, quantization)
    x, weight = torch.randn(5, 70), torch.randn(40, 70)
    x[3, 41] = weight[17, 2] = bad
    spoiled = (torch.arange(5) == 3)[:, None] | (torch.arange(40) == 17)
    assert torch.equal(~ops.linear(x, ops.matrix(weight)).isfinite(), spoiled)


@every_set
@pytest.mark.parametrize("width", [1, 6, 24, 577, 4100])
def test_norms_and_activation_match_torch(instruction_set, width):
    ops = make_ops(instruction_set)
    x, residual, norm = torch.randn(7, width), torch.randn(7, width), Norm(torch.randn(width), 0.01)
    assert_close(ops.norm(x, norm), REFERENCE.norm(x, norm))
    assert_close(ops.norm(x[None], norm), REFERENCE.norm(x[None], norm))
    assert_close(ops.add_norm(x.clone(), residual.clone(), norm), REFERENCE.add_norm(x, residual, norm))
    gate_up = torch.randn(7, 2 * width) * torch.tensor([0, 0.01, 1, 3, 10, 100, 1e10])[:, None]
    gate_up[2, 0] = math.nan
    expected = REFERENCE.activation(gate_up.double()).float()
    assert_close(ops.activation(gate_up), expected, rtol=1e-6, atol=1e-25, equal_nan=True)


@every_set
@pytest.mark.parametrize("width", [1, 6, 24, 577, 4100])
def test_the_ops_of_model_features_match_float64(instruction_set, width):
    ops, sizes = make_ops(instruction_set), torch.tensor([0, 1e-6, 0.01, 1, 3, 100, 1e10])[:, None]
    x, other = torch.randn(7, width) * sizes, torch.randn(7, width)
    x[2, 0] = math.nan
    for found, expected in [
        (ops.gelu_activation(torch.cat((x, other), dim=1)), gelu(x.double(), approximate="tanh") * other),
        (ops.softcap(x.clone(), 2.5), (x.double() / 2.5).tanh() * 2.5),
        (ops.multiply(x.clone(), 0.3), x.double() * 0.3),
        (ops.add(x.clone(), other.clone()), x.double() + other),
        (ops.sigmoid_gate(other.clone(), x), other * x.double().sigmoid()),
    ]:
        assert_close(found, expected.float(), rtol=2e-6, atol=1e-6, equal_nan=True)


@every_set
@every_dtype
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "block_size", "sliding_window", "head_norms"),
    [
        (4, 4, 6, 1, None, False),
        (4, 2, 8, 3, 5, True),
        (9, 3, 64, 16, None, False),
        (2, 2, 64, 8, 20, False),
        (7, 1, 80, 48, 1, True),
        (2, 1, 128, 20, 70, False),
    ],
)
@pytest.mark.parametrize("scores", [{}, {"scale": 0.3, "softcap": 1.5}], ids=["plain", "capped"])
def test_attention_matches_torch(
    instruction_set, dtype, num_heads, num_kv_heads, head_dim, block_size, sliding_window, head_norms, scores
):
    ops = make_ops(instruction_set, dtype)
    norms = [Norm(torch.randn(head_dim), 1e-5) for _ in range(2 * head_norms)]
    heads = Heads(num_heads, num_kv_heads, head_dim, sliding_window, *norms, **scores)
    tables = torch.randperm(3 * math.ceil(130 / block_size)).view(3, -1)
    cache = ops.new_cache(tables.numel(), block_size, heads).fill_(math.nan)
    expected_cache = REFERENCE.new_cache(tables.numel(), block_size, heads).fill_(math.nan)
    angles = torch.rand(130, head_dim // 2) * 7
    rotary = torch.cat((angles.cos(), angles.sin()), dim=1)
    tree = ancestry([-1, 0, 0, 1, 2, 2, 4])
    starts = [0, 0, 0]
    # The last window holds only the tree's later nodes, so its mask reaches back into the cache.
    for lens, mask in ([(100, 1, 17), None], [(1, 5, 2), None], [(7, 7, 7), tree], [(3, 3, 3), tree[4:]]):
        window = make_window(
            [[0] * n for n in lens], starts, tables, block_size, tree_mask=None if mask is None else mask.repeat(3, 1)
        )
        qkv = torch.randn(sum(lens), (num_heads + 2 * num_kv_heads) * head_dim)
        q = ops.rotate_and_cache(qkv.clone(), rotary, heads, cache, window)
        assert_close(q, REFERENCE.rotate_and_cache(qkv, rotary, heads, expected_cache, window))
        keys = cache[:, :, 0].reshape(-1, num_kv_heads, head_dim, block_size).permute(0, 3, 1, 2)
        stored = torch.stack((keys, cache[:, :, 1].transpose(1, 2)), dim=2)
        assert_close(stored, expected_cache.to(dtype), equal_nan=True)
        expected = REFERENCE.attention(q.double(), heads, stored.double(), window)
        assert_close(ops.attention(q, heads, cache, window), expected.float(), rtol=1e-5, atol=1e-5)
        starts = [start + (4 if mask is tree else n) for start, n in zip(starts, lens, strict=True)]


@every_set
@pytest.mark.parametrize("vocabulary", [1, 6, 103, 49152])
def test_sample_follows_the_keyed_noise(instruction_set, vocabulary):
    rows = 24 if vocabulary > 1000 else 2000
    scores = torch.randn(rows, vocabulary) * torch.rand(rows, 1) * 4
    scores[:, 1:].masked_fill_(torch.rand(rows, vocabulary - 1) < 0.3, -math.inf)
    seeds, positions = torch.randint(-(2**63), 2**63 - 1, (rows,)), torch.randint(2**40, (rows,))
    for noisy in (None, torch.rand(rows) < 0.8):
        expected = REFERENCE.sample(scores, noisy, seeds, positions)
        assert torch.equal(make_ops(instruction_set).sample(scores, noisy, seeds, positions), expected)


@every_set
def test_sample_finds_a_token_that_wins_narrowly(instruction_set):
    seeds = positions = torch.arange(200)
    noise = gumbel(seeds, positions, 3000)
    winners = noise.argmax(dim=1)  # the bound that skips tokens is tightest for the largest noise
    scores = 1e-4 * torch.nn.functional.one_hot(winners, 3000) - noise
    noisy = torch.ones(200, dtype=torch.bool)
    assert torch.equal(make_ops(instruction_set).sample(scores, noisy, seeds, positions), winners)


@every_set
@pytest.mark.parametrize("noisy", [None, torch.ones(6, dtype=torch.bool)], ids=["greedy", "noisy"])
def test_sample_breaks_ties_low_and_reports_bad_rows(instruction_set, noisy):
    scores = torch.zeros(6, 103)
    scores[0, [40, 41, 99]] = 1e20
    scores[1, 102] = math.nan
    scores[2, 50] = math.inf
    scores[3:5] = -math.inf
    scores[4, 70] = torch.finfo().min
    scores[5, :2] = torch.tensor([1e20, math.nan])
    tokens = make_ops(instruction_set).sample(scores, noisy, torch.arange(6), torch.arange(6))
    assert tokens.tolist() == [40, -1, -1, -1, 70, -1]


@every_set
@pytest.mark.parametrize("vocabulary", [1, 6, 103, 49152])
def test_cutoff_matches_a_float64_sort(instruction_set, vocabulary):
    rows = 18 if vocabulary > 1000 else 360
    scores = torch.randn(rows, vocabulary) * torch.rand(rows, 1) * 6 + torch.randn(rows, 1) * 10
    scores[::4] = scores[::4].round()
    scores[::5, 1:].masked_fill_(torch.rand_like(scores[::5, 1:]) < 0.6, -math.inf)
    top_k = torch.where(torch.arange(rows) % 2 == 0, vocabulary, vocabulary ** torch.rand(rows)).long()
    top_p = torch.where(torch.arange(rows) % 3 == 0, 1, torch.rand(rows) * 0.98 + 0.01)
    cutoffs = make_ops(instruction_set).cutoff(scores, top_k, top_p)
    slack = torch.where(top_p < 1, 2e-6, 0).double()  # the kernel sums float32 probabilities
    assert (cutoffs >= REFERENCE.cutoff(scores.double(), top_k, top_p + slack)).all()
    assert (cutoffs <= REFERENCE.cutoff(scores.double(), top_k, top_p - slack)).all()
    assert (scores == cutoffs[:, None]).any(dim=1).all()


@every_set
def test_cutoff_handles_extreme_rows(instruction_set):
    inf, nan = math.inf, math.nan
    scores = torch.tensor([[-0.0, 0.0, -1], [-0.0, -0.0, -0.0], [3, 1, 2], [-inf] * 3, [inf, 0, 1], [nan] * 3])
    top_p = torch.tensor([0.5, 0.1, 1e-30, 0.5, 0.5, 0.5])
    cutoffs = make_ops(instruction_set).cutoff(scores, torch.tensor([1, 2, 3, 2, 2, 2]), top_p)
    assert cutoffs.tolist() == [0, 0, 3, -inf, -inf, -inf]
