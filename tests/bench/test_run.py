import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import hwspec
from hwspec import InvalidInputError, SamplingParams
from hwspec.bench import machine
from hwspec.bench.run import run_benchmark
from hwspec.bench.workload import random_prompts
from hwspec.llm import varied
from hwspec.workers.cpu import kernels
from tests import tiny
from tests.listener import Remembering
from tests.scripted import greedy

PARAMS = SamplingParams(temperature=0.8, max_tokens=20, ignore_eos=True)


@pytest.fixture
def known_bandwidth(monkeypatch):
    readings = itertools.cycle([1e9, 3e9, 2e9, 2e9, 2e9])
    monkeypatch.setattr(machine, "read_bandwidth", lambda info: next(readings))


@pytest.mark.usefixtures("known_bandwidth")
def test_modes_take_turns_after_a_warm_up_that_is_not_counted(make_llm, draft, monkeypatch):
    llm = make_llm(
        speculative_config={"model": draft, "num_speculative_tokens": 3}, enable_prefix_caching=False, block_size=8
    )
    calls, generate = [], llm.generate

    def recording(prompts, params, **options):
        calls.append(("S" if params.speculative else "P", generate(prompts, params, **options)))
        return calls[-1][1]

    monkeypatch.setattr(llm, "generate", recording)
    report = run_benchmark(llm, random_prompts(llm, 4, 10), PARAMS, batch_size=2, rounds=2)

    assert "".join(mode for mode, _ in calls) == "PS" + "PS" + "SP" + "SP" + "PS"
    metrics = [output.metrics for _, outputs in calls[2:] for output in outputs]
    accepted, drafted = sum(m.num_accepted_tokens for m in metrics), sum(m.num_draft_tokens for m in metrics)
    assert report.comparison.acceptance_rate == accepted / drafted
    assert report.comparison.identical, "sampling without a seed must still use the same noise in both modes"
    assert report.plain.output_tokens == report.speculative.output_tokens == 2 * 4 * 20
    assert (report.bandwidth.read_bytes_per_s, report.bandwidth.best_read_bytes_per_s) == (2e9, 3e9)
    info = llm.describe()
    assert report.memory.weight_bytes == info.weight_bytes + info.speculation.draft.weight_bytes
    assert (report.memory.peak_kv_blocks, report.memory.peak_kv_bytes) == (8, 8 * info.block_bytes)
    assert 2**26 < report.memory.peak_resident_bytes < 2**36  # a wrong unit is off by 1024


@pytest.mark.usefixtures("known_bandwidth")
def test_cached_prefixes_are_refused(make_llm):
    llm = make_llm(block_size=4)
    with pytest.raises(InvalidInputError, match="enable_prefix_caching=False"):
        run_benchmark(llm, random_prompts(llm, 1, 20), PARAMS)


def test_a_batch_that_cannot_run_together_is_refused(make_llm):
    with pytest.raises(InvalidInputError, match="max_num_seqs=2"):
        run_benchmark(make_llm(max_num_seqs=2), [[3]] * 3, PARAMS, batch_size=3)


@pytest.mark.skipif(not kernels.available(), reason="needs the CPU kernels")
def test_bandwidth_is_measured_in_another_process(make_llm, monkeypatch):
    info = make_llm().describe()
    monkeypatch.delattr(kernels, "read_bandwidth")
    assert machine.read_bandwidth(info) > 0
    assert machine.read_bandwidth(replace(info, device="cuda (emulated on the CPU)")) is None


def test_measuring_needs_neither_typer_nor_rich():
    code = "import sys; sys.modules.update(typer=None, rich=None); import hwspec.bench.run, hwspec.bench.workload"
    subprocess.run([sys.executable, "-c", code], cwd=Path(hwspec.__file__).parents[1], check=True)


@pytest.mark.usefixtures("known_bandwidth")
def test_variants_run_with_their_own_length_and_overlap(make_llm, target):
    config = {"model": target, "quantization": None, "num_speculative_tokens": 5}
    llm, params = make_llm(speculative_config=config, enable_prefix_caching=False), replace(PARAMS, max_tokens=13)
    report = run_benchmark(llm, random_prompts(llm, 2, 10), params, compare_lengths=[1, 3], compare_overlap=True)
    steps = {variant.name: variant.tokens_per_step for variant in report.variants}
    assert steps == {"length 1": 2, "length 3": 4, "overlap off": 6, "overlap on": 6}
    assert report.comparison.acceptance_per_position == [1] * 5  # the variants' drafts are not counted
    assert all(variant.configured_speedup.count == 2 for variant in report.variants)
    with pytest.raises(InvalidInputError, match="from 1 to 5"):
        run_benchmark(llm, [[3]], params, compare_lengths=[6])


def test_a_variation_ends_with_a_run_that_fails(make_llm, target):
    llm = make_llm(speculative_config={"model": target, "quantization": None, "num_speculative_tokens": 5})
    with pytest.raises(InvalidInputError, match="empty"), varied(llm, 1, None):
        llm.generate("")
    llm.generate("Hi", replace(PARAMS, max_tokens=7))
    assert llm.stats().num_accepted_tokens_per_pos == [1] * 5


@pytest.mark.usefixtures("known_bandwidth")
def test_another_llm_can_take_the_plain_runs(make_llm, draft):
    llm = make_llm(speculative_config={"method": "ngram"}, enable_prefix_caching=False)
    other = make_llm(draft, enable_prefix_caching=False)
    assert not run_benchmark(llm, random_prompts(llm, 1, 10), PARAMS, plain_llm=other).comparison.identical


@pytest.mark.usefixtures("known_bandwidth")
def test_a_proposer_that_learns_is_not_warmed_up_on_a_measured_prompt(make_llm, tmp_path, caplog):
    speculation = {"proposer": Remembering, "num_speculative_tokens": 4}
    llm = make_llm(tiny.save(tmp_path, tiny.make_model()), speculative_config=speculation, enable_prefix_caching=False)
    run_benchmark(llm, [[3, 4, 5]], greedy(max_tokens=8))
    assert (llm.stats().num_draft_tokens, caplog.messages) == (0, [])
    run_benchmark(llm, [[6, 7, 8]], greedy(max_tokens=8), rounds=2)
    assert ["If it learns, the speed-up is too high" in message for message in caplog.messages] == [True]


@pytest.mark.usefixtures("known_bandwidth")
def test_a_grammar_that_fails_is_not_blamed_on_the_checkpoint(make_llm):
    llm = make_llm(enable_prefix_caching=False)
    params = SamplingParams(min_tokens=5, structured_outputs={"regex": "ab"})
    with pytest.raises(InvalidInputError, match="the grammar allows no token"):
        run_benchmark(llm, random_prompts(llm, 1, 10), params, batch_size=1, rounds=1)
