"""The automatic length on a simulated machine with noisy timings, and what each of its tuned constants buys.

`python -m tests.engine.drafting.test_noisy_clock` prints the table of constants over 40 seeds, in a few minutes.
"""

import ast
import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from hwspec.engine import drafting
from hwspec.engine.drafting.acceptance import LeafYield
from hwspec.engine.drafting.costs import Costs
from hwspec.engine.drafting.planner import Planner
from hwspec.workers.messages import WorkResult
from tests.engine.drafting.simulator import (
    CPU,
    EXPERTS,
    GPU,
    GPU_BLOCK,
    Lookup,
    Noise,
    Passage,
    PassCost,
    Request,
    Scenario,
    simulate,
    worker_info,
)

SEEDS = range(4)


def request(num_tokens, acceptance_rate, *lookups, **options):
    """A request whose whole output is one passage."""
    return Request((Passage(num_tokens, acceptance_rate, lookups),), **options)


# The automatic length against fixed ones

# For each regime: the scenario, and the least share of the best fixed length's token rate that any seed may give.
REGIMES = {
    "good draft, CPU": (Scenario(CPU, [request(150, 0.8)] * 2), 0.95),
    "good draft, GPU": (Scenario(GPU, [request(150, 0.8)] * 2), 0.9),
    "useless draft, CPU": (Scenario(CPU, [request(100, 0.05)] * 3), 0.97),
    "useless draft, GPU": (Scenario(GPU, [request(100, 0.05)] * 3), 0.97),
    "experts make a fair draft a loss": (Scenario(EXPERTS, [request(60, 0.6)] * 2), 0.93),
    "experts leave a very good draft a gain": (Scenario(EXPERTS, [request(200, 0.95)] * 2), 0.9),
    "large batch that fills a CPU": (Scenario(CPU, [request(30, 0.7)] * 64, batch_size=32), 0.97),
    # This one is over in under 50 steps, so the first tries and the slow first passes weigh more.
    "large batch with room on a GPU": (Scenario(GPU, [request(100, 0.8)] * 16, batch_size=16), 0.8),
    "draft becomes good, CPU": (Scenario(CPU, [request(100, 0.05)] * 2 + [request(100, 0.85)] * 8), 0.95),
    "draft becomes good, GPU": (Scenario(GPU, [request(100, 0.05)] * 2 + [request(100, 0.85)] * 8), 0.95),
    "the first and longest prefill is slow": (
        Scenario(
            replace(CPU, noise=Noise(spike_chance=0, cold_passes=1)),
            [request(40 + 7 * index % 50, 0.85) for index in range(40)],
            batch_size=4,
        ),
        0.88,
    ),
}
FIXED_LENGTHS = (0, 1, 2, 3, 5, 8)


@pytest.mark.parametrize(("scenario", "least_share"), REGIMES.values(), ids=REGIMES)
def test_auto_nearly_reaches_the_best_fixed_length_under_noise(scenario, least_share):
    for seed in SEEDS:
        best_fixed = max(simulate(scenario, length, seed).token_rate for length in FIXED_LENGTHS)
        assert simulate(scenario, "auto", seed).token_rate > least_share * best_fixed, f"seed {seed}"


def test_one_slow_prefill_does_not_switch_drafting_off_for_the_first_request():
    scenario = Scenario(replace(CPU, noise=Noise(cold_passes=1, cold=8)), [request(100, 0.9, prompt_tokens=6)])
    for seed in SEEDS:
        assert simulate(scenario, "auto", seed).token_rate > 1.4 * simulate(scenario, 0, seed).token_rate


def test_a_low_acceptance_rate_does_not_pass_for_a_full_machine_for_good():
    quiet = replace(GPU, noise=Noise(jitter=0, spike_chance=0, cold_passes=0, drift=0))
    scenario = Scenario(quiet, [request(60, 0.05)] * 64 + [request(100, 0.9)] * 320, batch_size=32)
    assert simulate(scenario, "auto", 0).token_rate > 0.9 * simulate(scenario, 3, 0).token_rate


def test_a_seed_repeats_its_run_and_another_seed_does_not():
    scenario = Scenario(CPU, [request(50, 0.7)])
    assert simulate(scenario, "auto", 0) == simulate(scenario, "auto", 0) != simulate(scenario, "auto", 1)


# Leaves


def shares_with_leaves(machine, requests, **options):
    """For each seed: the token rate with leaves, as a share of that with chains."""
    chains, trees = (Scenario(replace(machine, adds_leaves=on), requests, **options) for on in (False, True))
    return [simulate(trees, "auto", seed).token_rate / simulate(chains, "auto", seed).token_rate for seed in SEEDS]


def test_leaves_gain_where_a_pass_has_room_for_them():
    roomy = replace(CPU, target=PassCost(0.1, 0.05, 0.001, tile_size=12))
    assert min(shares_with_leaves(roomy, [request(200, 0.7)] * 2)) > 1.05


@pytest.mark.parametrize("batch_size", [1, 8])
def test_leaves_cost_nothing_where_every_token_is_dear(batch_size):
    dear = replace(CPU, target=PassCost(0.1, 0, 0.03, tile_size=1))
    assert statistics.mean(shares_with_leaves(dear, [request(100, 0.8)] * 8, batch_size=batch_size)) > 0.98


def test_the_planner_counts_what_leaves_have_gained():
    """A level takes 0.4 of a step, and gains 0.3 tokens. Leaves have been accepted at half of the rejections."""
    info = worker_info(Scenario(CPU, [request(10, 0.3)]), "auto")
    costs, leaves = Costs(info, info.speculation), LeafYield()
    for tokens in (1, 12):
        costs.target.add(tokens, 1.0)
        costs.draft.add(tokens, 0.4)
    planner, given = Planner(costs, 1, 8, 1, leaves), (np.array([0.3]), np.array([8]))
    assert not planner.fastest(*given).depths.any()
    for accepted in [0, 1] * 100:
        leaves.add(WorkResult(0, [0] * (1 + accepted), 2, 2, num_leaves=1, accepted_leaves=accepted))
    plan = planner.fastest(*given)
    assert (plan.depths.tolist(), plan.leaves) == ([1], pytest.approx(1))
    assert plan.tokens == pytest.approx(1 + 0.3 + 0.7 * 0.5, abs=0.03)


# Free sources


def late_shares_of_steps(outcome):
    """By free source: the share of steps for which it gave the draft, in the second half of a run of batch size 1."""
    late = outcome.steps[len(outcome.steps) // 2 :]
    counts = Counter(result.free_source for (result,) in late)
    return {source: counts[source] / len(late) for source in (0, 1)}


@pytest.mark.parametrize("bad_source", [0, 1], ids=["bad one asked first", "good one asked first"])
def test_a_bad_free_source_drops_out_and_a_good_one_beside_it_stays(bad_source):
    lookups = [Lookup(match_rate=0.5, acceptance_rate=0.9)]
    lookups.insert(bad_source, Lookup(match_rate=1.0, acceptance_rate=0.1))  # It would take any step that it is given.
    for seed in SEEDS:
        shares = late_shares_of_steps(simulate(Scenario(CPU, [request(600, 0.6, *lookups)]), "auto", seed))
        assert shares[bad_source] < 0.1, f"seed {seed}"
        assert shares[1 - bad_source] > 0.35, f"seed {seed}"


def test_a_slow_proposer_is_dropped_while_it_has_no_guess_and_kept_while_its_guesses_pay():
    """Each call takes as long as a plain step."""
    for seed in SEEDS:
        without = simulate(Scenario(CPU, [request(900, 0.7)]), "auto", seed).token_rate
        silent, helpful = (
            simulate(Scenario(CPU, [request(900, 0.7, lookup)], asking_seconds=(0.1,)), "auto", seed).token_rate
            for lookup in (Lookup(0, 0), Lookup(0.9, 0.98))
        )
        assert silent > 0.93 * without, f"seed {seed}"
        assert helpful > 1.5 * without, f"seed {seed}"


# What each constant buys


@dataclass(frozen=True)
class Row:
    constant: str  # "module.NAME", within `hwspec.engine.drafting`
    neutral: object  # the value that takes its effect away
    goes_wrong: str  # with that value
    scenario: Scenario
    seeds: range = SEEDS


HARD, EASY = Passage(100, 0.02), Passage(400, 0.9)
COPYING = Scenario(CPU, [request(300, 0.6, Lookup(match_rate=0.9, acceptance_rate=0.97))])
GPU_WITH_SLOW_DRIVER = replace(GPU, driver_seconds=0.006, draft=GPU.target.scaled(0.5))

ROWS = [
    Row(
        "acceptance.MAIN_PRIOR",
        neutral=0.1,  # Only a low prior does harm: 0.5 is as good as the real value.
        goes_wrong="A good draft model is hardly tried",
        scenario=Scenario(CPU, [request(100, 0.8)] * 2),
    ),
    Row(
        "acceptance.FREE_PRIOR",
        neutral=0.5,
        goes_wrong="In a batch, lookup is not tried on text that is a copy",
        scenario=Scenario(CPU, [request(100, 0.5, Lookup(0.8, 0.95))] * 8, batch_size=4),
    ),
    Row(
        "acceptance.PRIOR_TOKENS",
        neutral=1e-6,  # Zero would divide by zero.
        goes_wrong="One early rejection stops a request's drafting",
        scenario=Scenario(GPU, [request(20, 0.6)] * 16, batch_size=4),
    ),
    Row(
        "acceptance.ENGINE_DECAY",
        neutral=1.0,
        goes_wrong="After traffic turns hard, each new request still starts with long drafts",
        scenario=Scenario(GPU, [request(300, 0.9)] * 3 + [request(20, 0.05)] * 25),
    ),
    Row(
        "acceptance.SEQUENCE_DECAY",
        neutral=1.0,
        goes_wrong="Long drafts go on after a request's text turns hard",
        scenario=Scenario(GPU, [Request((EASY, HARD))]),
    ),
    Row(
        "acceptance.MAIN_IDLE_DECAY",
        neutral=1.0,
        goes_wrong="A request that starts with hard text is slow to draft again",
        scenario=Scenario(GPU, [Request((EASY,))] * 2 + [Request((HARD, EASY))] * 2, batch_size=4),
    ),
    Row(
        "acceptance.FREE_IDLE_DECAY",
        neutral=1.0,
        goes_wrong="Lookup that did badly is not tried again when copying starts",
        scenario=Scenario(
            CPU, [Request((Passage(100, 0.6, (Lookup(0.5, 0.1),)), Passage(500, 0.6, (Lookup(0.9, 0.95),))))]
        ),
    ),
    Row(
        "costs.OVERHEAD_SMOOTHING",
        neutral=0.0,  # This removes the estimate. With 1.0, which removes only the smoothing, nothing is lost.
        goes_wrong="Drafts are too short where the driver takes much of a step",
        scenario=Scenario(GPU_WITH_SLOW_DRIVER, [request(150, 0.6)] * 2),
    ),
    Row(
        "costs.ASKING_DECAY",
        neutral=1.0,
        goes_wrong="A slow proposer that had no guess is not asked again when it has learnt",
        scenario=Scenario(CPU, [request(100, 0.6), request(1500, 0.6, Lookup(0.9, 0.98))], asking_seconds=(0.2,)),
    ),
    Row(
        "curve.EXACT_SIZES",
        neutral=1,  # Small passes then also get only the large ones' share of the discount.
        goes_wrong="Lookup is slow to find the lengths that fill a tile",
        scenario=COPYING,
    ),
    Row(
        "curve.SAMPLES",
        neutral=1,
        goes_wrong="One slow step rules out a good length",
        scenario=Scenario(replace(GPU, noise=Noise(spike_chance=0.05)), [request(100, 0.8)] * 32, batch_size=16),
        seeds=range(12),  # In some seeds a pause in the very first draft decides more than this constant does.
    ),
    Row(
        "curve.LIFETIME",
        neutral=math.inf,
        goes_wrong="Long drafts that were last timed while the machine was busy stay ruled out",
        # The machine becomes free during the hard request, whose short drafts time only small passes again.
        scenario=Scenario(
            replace(GPU, noise=Noise(slow_steps=range(300))),
            [request(500, rate, prompt_tokens=1000) for rate in (0.92, 0.92, 0.45)]
            + [request(1000, 0.92, prompt_tokens=1000)] * 12,
        ),
        seeds=range(3, 4),  # A run must outlast LIFETIME, so there is time for only one. Not every seed gets stuck.
    ),
    Row(
        "curve.DISCOUNTS",
        neutral=(0.0,),
        goes_wrong="Lookup keeps to the lengths that were timed first",
        scenario=COPYING,
    ),
    Row(
        "planner.FREE_MARGIN",
        neutral=0.0,
        goes_wrong="Poor lookup keeps taking the place of a better draft model",
        scenario=Scenario(GPU, [request(150, 0.6, Lookup(0.8, 0.15))] * 2),
    ),
    Row(
        "planner.MIN_GAIN_SHARE",
        neutral=0.0,
        goes_wrong="Hard requests draft as deep as easy ones, and fill the pass",
        scenario=Scenario(GPU, [request(240, 0.9), request(60, 0.05)] * 16, batch_size=32),
    ),
    Row(
        "levels.SHARES",
        neutral=np.zeros(1),
        goes_wrong="A block's further levels look free, so drafts go too deep",
        scenario=Scenario(replace(GPU_BLOCK, level_share=0.2), [request(200, 0.6)]),
    ),
    Row(
        "planner.MAX_EXTRA_GAIN",
        neutral=math.inf,
        goes_wrong="Chains may always go on to the greatest depth, whatever a level costs",
        scenario=Scenario(CPU, [request(100, 0.7)] * 2),
    ),
    Row(
        "planner.SATURATION_FACTOR",
        neutral=math.inf,
        goes_wrong="A batch that fills the machine keeps trying lookup",
        scenario=Scenario(CPU, [request(40, 0.6, Lookup(0.5, 0.4))] * 24, batch_size=8),
    ),
    Row(
        "planner.HORIZON",
        neutral=math.inf,
        goes_wrong="The draft model reads long prompts for answers that stop far before max_tokens",
        scenario=Scenario(CPU, [request(20, 0.55, prompt_tokens=4000, max_tokens=8000)] * 6),
    ),
    Row(
        "policy.PLAN_LIFETIME",
        neutral=0.0,
        goes_wrong="Planning takes much of a small model's step",
        scenario=Scenario(replace(GPU, planning_seconds=0.001), [request(400, 0.6)]),
    ),
    Row(
        "probing.PROBE_SHARE",
        neutral=0.0,
        goes_wrong="Drafting stays off after traffic turns easy",
        scenario=Scenario(GPU, [request(100, 0.05)] * 2 + [request(150, 0.85)] * 3),
    ),
    Row(
        "probing.FIRST_PROBES",
        neutral=0,
        goes_wrong="The draft model's slow first passes switch drafting off",
        scenario=Scenario(replace(GPU, noise=Noise(cold_passes=3, cold=8)), [request(200, 0.75)]),
    ),
]

# Constants that bought no measurable speed in any scenario that was tried.
NOT_SHOWN = {
    "curve.CLASSES_PER_DOUBLING": "Neither 1 nor 1000 is clearly slower, in batches of 4 to 64.",
    "curve.LARGE_DISCOUNT_SHARE": "The whole discount loses under 1%, in batches of 4 to 64.",
    "levels.DECAY": "0 loses up to 2%, and 1 nothing, since a simulated level's share never changes.",
    "planner.MAX_LEAF_GAIN": "It only spares blocks and token budget, of which the simulated engine has enough.",
    "planner.MARGIN": "It gains under 1% where a draft just fails to pay, and loses more where one just pays.",
}
# Constants that state a fact, and so have no other value to try.
FACTS = {"costs.USUAL_LAG"}


def shares_without_the_constant(row, seeds):
    """For each seed: the token rate with the neutral value, as a share of the rate with the real one."""
    real = [simulate(row.scenario, "auto", seed).token_rate for seed in seeds]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{drafting.__name__}.{row.constant}", row.neutral)
        neutral = [simulate(row.scenario, "auto", seed).token_rate for seed in seeds]
    return [without / with_it for without, with_it in zip(neutral, real, strict=True)]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.constant)
def test_decoding_is_slower_without_the_constant(row):
    assert statistics.mean(shares_without_the_constant(row, row.seeds)) < 0.98, f"expected: {row.goes_wrong}"


def constants_defined_in(path):
    """The upper-case names that a module assigns at its top level. Those that it imports do not count."""
    assignments = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign | ast.AnnAssign)]
    names = [node for assignment in assignments for node in ast.walk(assignment) if isinstance(node, ast.Name)]
    return [f"{path.stem}.{name.id}" for name in names if isinstance(name.ctx, ast.Store) and name.id.isupper()]


def test_every_constant_has_a_row_or_a_reason():
    defined = [name for path in Path(drafting.__file__).parent.glob("*.py") for name in constants_defined_in(path)]
    assert sorted(defined) == sorted([*(row.constant for row in ROWS), *NOT_SHOWN, *FACTS])


def print_table(seeds):
    print("| Constant | Set to | What then goes wrong | Share of the token rate, ± standard error |\n|---|---|---|---|")
    for row in ROWS:
        shares = shares_without_the_constant(row, seeds)
        mean, error = statistics.mean(shares), statistics.stdev(shares) / math.sqrt(len(shares))
        print(f"| `{row.constant}` | {row.neutral} | {row.goes_wrong} | {mean:.2f} ± {error:.3f} |")
    for constant, reason in NOT_SHOWN.items():
        print(f"| `{constant}` | | Not shown. {reason} | |")


if __name__ == "__main__":
    print_table(seeds=range(100, 140))  # Not the seeds with which the scenarios were chosen.
