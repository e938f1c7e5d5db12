"""The automatic length with a drafter that writes a whole block in one pass, on the simulated machine."""

from dataclasses import replace
from statistics import mean

import pytest

from hwspec import SamplingParams
from hwspec.engine.drafting.budget import DraftPlan
from hwspec.engine.drafting.costs import Costs
from hwspec.engine.drafting.planner import Planner
from hwspec.engine.drafting.policy import length_policy
from hwspec.engine.drafting.probing import FIRST_PROBES, PROBE_SHARE, Prober
from hwspec.engine.sequence import Sequence
from tests.engine.drafting.simulator import CPU_BLOCK, GPU, GPU_BLOCK, Passage, Request, Scenario, simulate, worker_info

SEEDS = range(2)
COSTLY_LEVELS, FREE_LEVELS = replace(GPU_BLOCK, level_share=0.2), replace(GPU_BLOCK, level_share=0)


def scenario(machine, acceptance_rate, batch_size=1):
    return Scenario(machine, [Request((Passage(200, acceptance_rate),))] * 2 * batch_size, batch_size)


def token_rate(scenario, length):
    return mean(simulate(scenario, length, seed).token_rate for seed in SEEDS)


def mean_width(scenario):
    return mean(result.draft_width for step in simulate(scenario, "auto", 0).steps for result in step)


@pytest.mark.parametrize(
    ("machine", "acceptance_rate", "least_share"),
    [(GPU_BLOCK, 0.85, 0.93), (CPU_BLOCK, 0.85, 0.97), (GPU_BLOCK, 0.05, 0.96), (COSTLY_LEVELS, 0.6, 0.94)],
    ids=["good, GPU", "good, CPU", "useless", "costly levels"],
)
def test_auto_nearly_reaches_the_best_fixed_length(machine, acceptance_rate, least_share):
    traffic = scenario(machine, acceptance_rate)
    assert token_rate(traffic, "auto") > least_share * max(token_rate(traffic, length) for length in (0, 2, 5, 11, 15))


def test_a_block_is_used_deeper_than_a_draft_model_of_its_size_could_be():
    assert mean_width(scenario(GPU, 0.8)) < 6 < 11 < mean_width(scenario(FREE_LEVELS, 0.8))


def test_confidence_shortens_drafts_where_verifying_costs_and_that_is_faster():
    machine = replace(CPU_BLOCK, level_share=0)
    without = scenario(replace(machine, on_host=False), 0.8)
    assert token_rate(scenario(machine, 0.8), "auto") > 1.05 * token_rate(without, "auto")
    steps = simulate(scenario(machine, 0.8), "auto", 0).steps
    assert {1, 2, 3, 4, 5} <= {result.draft_width for (result,) in steps[len(steps) // 2 :]}


@pytest.mark.parametrize(("machine", "least", "most"), [(FREE_LEVELS, 0, 0.04), (COSTLY_LEVELS, 0.05, 0.2)])
def test_a_chain_is_cut_to_save_its_levels_but_not_the_pass(monkeypatch, machine, least, most):
    thresholds, early_stopping = [], Planner.early_stopping

    def noting(*arguments):
        thresholds.append((result := early_stopping(*arguments))[1])
        return result

    monkeypatch.setattr(Planner, "early_stopping", noting)
    simulate(scenario(replace(machine, on_host=True), 0.8), "auto", 0)
    assert least <= mean(thresholds[len(thresholds) // 2 :]) < most


def decoding_sequence():
    sequence = Sequence(0, [0] * 4, 4, 100, SamplingParams(), seed=0)
    sequence.token_ids.append(0)
    sequence.len_bound = 5
    return sequence


def test_a_probe_is_priced_as_one_block():
    info = worker_info(scenario(GPU_BLOCK, 0.5), "auto")
    costs, sequences = Costs(info, info.speculation), [decoding_sequence()]
    costs.target.add(2, 1 / PROBE_SHARE)
    costs.target.add(1, 1 / PROBE_SHARE)  # So each plain step saves a second for probes, and verifying is free.
    costs.draft.add(1, 9.9)
    prober = Prober(costs, topk=1)
    assert (
        sum(prober.choose(sequences, 1, chance=0) is not None for _ in range(FIRST_PROBES + 100)) == FIRST_PROBES + 10
    )


def test_a_probe_that_its_own_token_pays_for_runs_in_every_step():
    info = worker_info(scenario(GPU_BLOCK, 0.5), "auto")
    costs, sequences = Costs(info, info.speculation), [decoding_sequence()]
    costs.target.add(1, 1.0)
    costs.target.add(2, 1.1)
    costs.draft.add(1, 0.3)
    for chance, probes in ((0.5, 100), (0.0, FIRST_PROBES + 1)):
        prober = Prober(costs, topk=1)
        assert sum(prober.choose(sequences, 1, chance) is not None for _ in range(100)) == probes


def test_sequences_that_get_no_block_take_no_share_of_the_targets_budget():
    info = replace(worker_info(scenario(GPU_BLOCK, 0.5), 15), max_num_batched_tokens=512)
    plan, sequences = DraftPlan(info, length_policy(info), 64), [decoding_sequence() for _ in range(64)]
    plan.add_decoding(sequences, 512 - 64)
    assert plan.depths == dict.fromkeys(sequences[:32], 14)
