from dataclasses import astuple

import pytest

from hwspec.bench.report import Bandwidth, Comparison, Rates
from hwspec.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput, Stats


def output(num_tokens, times, *, drafts=0, accepted=0, token=7):
    """A request with a prompt of 10 tokens. `times` are its arrival, first token and end."""
    choice = CompletionOutput(0, "", [token] * num_tokens, "length", None, None, None)
    return RequestOutput("0", None, [1] * 10, None, [choice], True, RequestMetrics(*times, drafts, 0, accepted))


def stats(num_drafts, num_draft_tokens, per_position):
    return Stats(num_drafts, num_draft_tokens, sum(per_position), per_position, 0, 0, 0, 0, 0, 0)


def test_rates_divide_totals_and_leave_out_the_first_token():
    rates = Rates.of([[output(11, (0, 1, 2))], [output(31, (10, 12, 21))], [output(1, (30, 37, 37.5))]])
    assert rates.decode_tokens_per_s == pytest.approx((10 + 30) / (1 + 9))
    assert rates.prefill_tokens_per_s == pytest.approx(30 / (1 + 2 + 7))
    assert (rates.median_ttft_s, rates.output_tokens) == (2, 43)


def test_a_batch_is_timed_by_the_wall_clock():
    rates = Rates.of([[output(5, (0, 1, 3)), output(9, (0, 2, 5))]])
    assert rates.decode_tokens_per_s == pytest.approx(12 / 4)
    assert rates.prefill_tokens_per_s == pytest.approx(20 / 2)


def test_the_comparison_gives_the_ratio_of_totals_and_the_paired_ratios():
    plain = [[output(13, (0, 1, 13))]] * 3
    speculative = [[output(13, (0, 1, 1 + seconds), drafts=3, accepted=8)] for seconds in (12, 6, 2)]
    comparison = Comparison.of(plain, speculative, [(stats(5, 20, [5, 5, 5]), stats(15, 50, [14, 11, 8]))])
    assert comparison.speedup == pytest.approx(36 / 20)
    assert astuple(comparison.paired_speedup) == pytest.approx((3, 1, 1.5, 2, 4, 6))
    assert comparison.acceptance_rate == pytest.approx(18 / 30)
    assert comparison.acceptance_per_position == pytest.approx([0.9, 0.6, 0.3])
    assert comparison.tokens_per_step == pytest.approx(12 / 4)  # three steps with a draft, and one without
    assert comparison.identical


def test_an_answer_that_ends_inside_a_draft_still_took_that_step():
    batches = [[output(3, (0, 1, 2), drafts=1, accepted=4)]]
    assert Comparison.of(batches, batches, [(stats(0, 0, [0] * 4), stats(1, 4, [1] * 4))]).tokens_per_step == 2


def test_different_tokens_are_counted():
    same, other, nothing = output(3, (0, 1, 2)), output(3, (0, 1, 2), token=8), stats(0, 0, [0])
    comparison = Comparison.of([[same, same]], [[same, other]], [(nothing, nothing)])
    assert (comparison.identical, comparison.num_different, comparison.acceptance_rate) == (False, 1, None)


def test_one_pass_over_the_weights_serves_a_whole_batch():
    batches = [[output(5, (0, 1, 2)), output(9, (0, 1, 3))]]
    assert Bandwidth.of(batches, lambda _: 100, [200, 800]) == Bandwidth(500, 8 * 100 / 2, 0.8, 800, 0.5)
    assert Bandwidth.of(batches, lambda _: 100, []).share is None


def test_idle_is_the_wall_time_in_which_the_worker_ran_no_step():
    batches = [[output(3, (0, 1, 2)), output(3, (0, 1, 4))], [output(3, (10, 11, 16))]]
    assert Rates.of(batches, busy_seconds=9).idle_share == pytest.approx(0.1)
