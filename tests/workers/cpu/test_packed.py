"""The kernels' formats that keep a checkpoint's integers, against float64 arithmetic on the expanded weights."""

from dataclasses import replace

import pytest
import torch

from hwspec.models.weights.checkpoint import random_packed
from hwspec.ops import packed
from hwspec.ops.packed import Packing, expanded
from hwspec.ops.window import Window
from hwspec.workers.cpu import kernels
from hwspec.workers.cpu.ops import KernelOps

PACKINGS = {name: getattr(packed, name) for name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")}
PACKINGS |= {f"four-bit-{size}": Packing.four_bit(size) for size in (32, 64, 128, 256)}
PACKINGS["reordered"] = Packing.four_bit(128, reordered=True)
OUTPUTS, INPUTS = 135, 1280  # a last panel that is not full, and more than one slab

every_packing = pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)


@pytest.fixture(params=kernels.instruction_sets())
def ops(request):
    return KernelOps(torch.float32, quantization=None, num_threads=2, instruction_set=request.param)


def weights(packing, outputs=OUTPUTS, inputs=INPUTS, seed=0):
    """Scales have both signs, and multipliers their whole range."""
    generator = torch.Generator().manual_seed(seed)
    weight = random_packed(packing, outputs, inputs, generator)
    signs = torch.randint(2, weight.scales.shape, generator=generator) * 2 - 1
    weight = replace(weight, scales=(weight.scales * signs).half().to(packing.scale_dtype))
    if (multipliers := weight.scale_multipliers) is not None:
        low, high = (0, 64) if packing.has_offsets else (-128, 128)
        multipliers.copy_(torch.randint(low, high, multipliers.shape, generator=generator))
    return weight


def whole_bytes(tokens, inputs=INPUTS):
    """Inputs that rounding to bytes leaves as they are, however they are grouped: each is one of two extremes."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(2, (tokens, inputs), generator=generator) * 2 - 1) * torch.rand(
        tokens, 1, generator=generator
    )


def rounded(x, order):
    """The inputs as the kernels round them: to 255 levels, in groups of 32 columns."""
    columns = torch.arange(x.shape[1]) if order is None else order.long()
    groups = x[:, columns].unflatten(1, (-1, 32))
    steps = groups.abs().amax(dim=2, keepdim=True) * (1 / 127)
    return torch.empty_like(x).index_copy_(1, columns, ((groups * (1 / steps)).round() * steps).flatten(1))


def assert_product(found, x, weight, bias=0):
    expected = x.double() @ expanded(weight).double().T + bias
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@every_packing
def test_the_embedding_gives_exactly_the_stored_weights(ops, packing):
    weight, ids = weights(packing), torch.tensor([0, 17, 63, OUTPUTS - 1])
    one = torch.tensor([len(ids)])
    window = Window(ids, ids, ids, torch.tensor([0, len(ids)]), one, torch.zeros(1, 1).long(), (len(ids),), len(ids))
    assert torch.equal(ops.embed(ops.packed_matrix([weight]), window), weight.expand()[ids])


@every_packing
def test_the_product_is_that_of_the_stored_weights_and_the_rounded_inputs(ops, packing):
    generator = torch.Generator().manual_seed(2)
    weight, bias = weights(packing), torch.randn(OUTPUTS, generator=generator)
    x = torch.randn(45, INPUTS, generator=generator) * torch.rand(INPUTS, generator=generator) ** 4
    matrix = ops.packed_matrix([weight], bias)
    assert_product(ops.linear(x, matrix), rounded(x, weight.order), weight, bias)
    assert matrix.nbytes <= ops.packed_bytes(packing, OUTPUTS, INPUTS) < 1.1 * matrix.nbytes


@every_packing
@pytest.mark.parametrize("highest", [False, True])
def test_no_integer_sum_overflows(ops, packing, highest):
    weight = weights(packing, 40, 256)
    weight.integers.fill_((2**packing.bits - 1) * highest)
    x = torch.cat((torch.ones(9, 256), -torch.ones(9, 256), whole_bytes(2, 256)))
    assert_product(ops.linear(x, ops.packed_matrix([weight])), x, weight)


@every_packing
def test_a_token_has_the_same_bits_in_any_batch_and_nan_stays_in_its_own(ops, packing):
    matrix = ops.packed_matrix([weights(packing, 4200, 256)])  # enough panels for one token to take four at once
    x = torch.randn(66, 256, generator=torch.Generator().manual_seed(3))
    x[5, 7], x[20, 100], x[30] = torch.nan, torch.inf, 0
    together = ops.linear(x, matrix)
    assert together.isnan().all(dim=1).nonzero().flatten().tolist() == [5, 20]
    assert int(together.isnan().any(dim=1).sum()) == 2
    apart = torch.cat([ops.linear(part, matrix) for part in x.split(list(range(1, 12)))])
    torch.testing.assert_close(apart, together, rtol=0, atol=0, equal_nan=True)


def test_parts_in_different_formats_are_one_matrix(ops):
    reordered, odd = PACKINGS["reordered"], Packing.four_bit(16)
    packings = [packed.Q4_K, packed.Q4_K, packed.Q6_K, reordered, reordered, odd]
    parts = [weights(packing, 37 + seed, 256, seed) for seed, packing in enumerate(packings)]
    parts.insert(3, torch.randn(5, 256) / 16)
    whole = torch.cat([expanded(part) for part in parts])
    bias = torch.randn(len(whole))
    for tokens in (1, 20):
        x = whole_bytes(tokens, 256)
        assert_product(ops.linear(x, ops.packed_matrix(parts, bias)), x, whole, bias)
    assert ops.packed_bytes(odd, 32, 256) is None


@pytest.mark.parametrize(
    ("packing", "change", "message"),
    [
        (packed.Q4_K, {"offsets": None}, "needs offsets"),
        (packed.Q4_0, {"zeros": torch.zeros(8, 8, dtype=torch.uint8)}, "has no zeros"),
        (packed.Q4_0, {"scales": torch.zeros(8, 7).half()}, r"scales must be float16 \[8, 8\]"),
        (packed.Q6_K, {"integers": torch.zeros(8, 128, dtype=torch.uint8)}, "whole blocks"),
        (PACKINGS["reordered"], {"order": torch.arange(1, 257).int()}, "each input once"),
        (PACKINGS["reordered"], {"order": torch.zeros(256).int()}, "each input once"),
    ],
)
def test_arrays_that_do_not_fit_their_format_are_refused(packing, change, message):
    ops = KernelOps(torch.float32, quantization=None, num_threads=1)
    with pytest.raises(ValueError, match=message):
        ops.packed_matrix([replace(weights(packing, 8, 256), **change)])
