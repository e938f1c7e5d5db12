"""The kernels for experts, against a token-by-token reference."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from hwspec.models.weights.checkpoint import random_packed
from hwspec.ops import packed
from hwspec.ops.experts import Clamp, Experts
from hwspec.workers.cpu import kernels
from hwspec.workers.cpu.ops import KernelOps

COUNT, PER_TOKEN, HIDDEN, WIDTH = 19, 3, 70, 37
TOKENS = 210  # their choices fill several waves


def make_ops(instruction_set=None, threads=2, quantization=None):
    return KernelOps(torch.float32, quantization=quantization, num_threads=threads, instruction_set=instruction_set)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


GATE_UP, DOWN = randn(COUNT, 2 * WIDTH, HIDDEN) / 4, randn(COUNT, HIDDEN, WIDTH, seed=1) / 6
GATE_UP_BIAS, DOWN_BIAS = randn(COUNT, 2 * WIDTH, seed=2), randn(COUNT, HIDDEN, seed=3)


def make_experts(ops, renormalize=True, clamp=None):
    return Experts(
        gate_up=ops.stack_experts(list(map(ops.matrix, GATE_UP, GATE_UP_BIAS))),
        down=ops.stack_experts(list(map(ops.matrix, DOWN, DOWN_BIAS))),
        count=COUNT,
        per_token=PER_TOKEN,
        renormalize=renormalize,
        clamp=clamp,
    )


def reference(x, logits, renormalize, clamp):
    chosen = sorted(range(COUNT), key=lambda expert: -logits[expert])[:PER_TOKEN]
    weights, total = logits.softmax(dim=0), 0
    for expert in chosen:
        gate, up = (GATE_UP[expert] @ x + GATE_UP_BIAS[expert]).chunk(2)
        if clamp:
            gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
        activated = gate * (gate * clamp.alpha).sigmoid() * (up + 1) if clamp else functional.silu(gate) * up
        total += weights[expert] * (DOWN[expert] @ activated + DOWN_BIAS[expert])
    return total / weights[chosen].sum() if renormalize else total


@pytest.mark.parametrize(("renormalize", "clamp"), [(True, Clamp(1.7, 1.5)), (False, None)])
def test_each_token_gets_the_weighted_sum_of_its_experts(renormalize, clamp):
    x, logits = randn(TOKENS, HIDDEN), randn(TOKENS, COUNT, seed=1)
    logits[:20] = logits[:20].round()  # the lower number wins a tie
    expected = torch.stack([reference(*row, renormalize, clamp) for row in zip(x, logits, strict=True)])
    for ops in map(make_ops, kernels.instruction_sets()):
        found = ops.experts(x, logits, make_experts(ops, renormalize, clamp))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, msg=ops.instruction_set)


def packed_experts(ops):
    generator = torch.Generator().manual_seed(0)

    def matrix(*packings):
        return ops.packed_matrix([random_packed(packing, 256, 256, generator) for packing in packings])

    gate_up = [matrix(packed.Q4_K, packed.Q5_K if expert % 2 else packed.Q4_K) for expert in range(COUNT)]
    down = [matrix(packed.Q6_K) for _ in range(COUNT)]
    return replace(make_experts(ops), gate_up=ops.stack_experts(gate_up), down=ops.stack_experts(down))


@pytest.mark.parametrize("instruction_set", kernels.instruction_sets())
@pytest.mark.parametrize("weights", ["float32", "int8", "int4", "packed"])
def test_a_token_has_the_same_bits_in_any_batch_and_nan_stays_in_its_own(instruction_set, weights):
    quantization = weights if weights.startswith("int") else None
    ops, alone = make_ops(instruction_set, 2, quantization), make_ops(instruction_set, 1, quantization)
    experts = packed_experts(ops) if weights == "packed" else make_experts(ops)
    x, logits = randn(TOKENS, experts.down[0].outputs), randn(TOKENS, COUNT, seed=1)
    x[9], logits[9] = torch.nan, torch.nan
    together = ops.experts(x, logits, experts)
    assert together.isnan().any(dim=1).nonzero().flatten().tolist() == [9]
    sizes = list(range(1, 21))
    apart = [alone.experts(*part, experts) for part in zip(x.split(sizes), logits.split(sizes), strict=True)]
    torch.testing.assert_close(torch.cat(apart), together, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("renormalize", [True, False])
def test_one_nan_among_the_routers_logits_is_not_passed_over(renormalize):
    x, logits = randn(COUNT, HIDDEN), randn(COUNT, COUNT).fill_diagonal_(torch.nan)
    for ops in map(make_ops, kernels.instruction_sets()):
        assert ops.experts(x, logits, make_experts(ops, renormalize)).isnan().all()


def test_the_shared_expert_is_weighted_by_a_sigmoid():
    x, shared, gate = randn(5, HIDDEN), randn(5, HIDDEN, seed=1), torch.tensor([[-200.0], [-1], [0], [2], [200]])
    for ops in map(make_ops, kernels.instruction_sets()):
        torch.testing.assert_close(ops.add_gated(x, shared, gate), x + shared / (1 + (-gate).exp()))


def test_experts_that_do_not_fit_are_refused():
    ops = make_ops()
    experts, x, logits = make_experts(ops), randn(2, HIDDEN), randn(2, COUNT)
    narrow = (*experts.down[:-1], ops.matrix(DOWN[0, :, 1:]))
    for arguments, message in [
        ((x, logits, replace(experts, per_token=COUNT + 1)), "per_token"),
        ((x, logits, replace(experts, down=experts.down[1:])), "both of its matrices"),
        ((x, logits, replace(experts, down=narrow)), "same width"),
        ((x[:, 1:], logits, experts), "fit x"),
        ((x, logits[:, 1:], experts), "router_logits"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.experts(*arguments)
