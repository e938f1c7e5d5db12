"""From finished requests to figures. A figure is None where there was nothing to divide by."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from hwspec.engine.outputs import RequestOutput, Stats

Batch = Sequence[RequestOutput]  # requests that were submitted together


@dataclass(frozen=True)
class Setup:
    """What was measured."""

    model: str
    device: str
    dtype: str
    quantization: str | None
    speculative_method: str | None
    draft_model: str | None
    num_speculative_tokens: int | str | None
    num_prompts: int
    batch_size: int
    rounds: int
    max_tokens: int | None
    temperature: float


@dataclass(frozen=True)
class Rates:
    """One mode's speed. Times are wall times, so the rates of a batch are for all its requests together."""

    decode_tokens_per_s: float | None
    prefill_tokens_per_s: float | None
    median_ttft_s: float
    prompt_tokens: int
    output_tokens: int
    prefill_s: float
    decode_s: float
    idle_share: float | None  # the worker's idle share of the time from submitting a batch to its last token

    @classmethod
    def of(cls, batches: Sequence[Batch], busy_seconds: float | None = None) -> Self:
        prefill_s = decode_s = wall_s = 0.0
        for batch in batches:
            firsts = [output.metrics.first_token_time for output in batch]
            prefill_s += max(firsts) - min(output.metrics.arrival_time for output in batch)
            wall_s += max(o.metrics.finished_time for o in batch) - min(o.metrics.arrival_time for o in batch)
            if any(map(_decoded, batch)):
                decode_s += max(output.metrics.finished_time for output in batch) - min(firsts)
        outputs = list(chain.from_iterable(batches))
        prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        return cls(
            decode_tokens_per_s=_ratio(sum(map(_decoded, outputs)), decode_s),
            prefill_tokens_per_s=_ratio(prompt_tokens, prefill_s),
            median_ttft_s=statistics.median(o.metrics.first_token_time - o.metrics.arrival_time for o in outputs),
            prompt_tokens=prompt_tokens,
            output_tokens=sum(len(output.outputs[0].token_ids) for output in outputs),
            prefill_s=prefill_s,
            decode_s=decode_s,
            idle_share=None if busy_seconds is None else max(0.0, 1 - busy_seconds / wall_s),
        )


@dataclass(frozen=True)
class Spread:
    count: int
    min: float
    q1: float
    median: float
    q3: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(len(values), *np.percentile(values, [0, 25, 50, 75, 100]).tolist())


@dataclass(frozen=True)
class Comparison:
    """Speculative decoding against plain decoding of the same batches."""

    speedup: float | None  # of the decode rates over all batches
    paired_speedup: Spread | None  # of the decode rates batch by batch
    identical: bool
    num_different: int
    acceptance_rate: float | None
    acceptance_per_position: list[float]  # entry i: the share of drafts whose token i was accepted
    tokens_per_step: float | None  # per request, not per batch

    @classmethod
    def of(cls, plain: Sequence[Batch], speculative: Sequence[Batch], counts: Sequence[tuple[Stats, Stats]]) -> Self:
        """`counts` are the engine's stats before and after each speculative batch."""
        outputs = list(chain.from_iterable(speculative))
        num_different = sum(
            one.outputs[0].token_ids != other.outputs[0].token_ids
            for one, other in zip(chain.from_iterable(plain), outputs, strict=True)
        )
        num_drafts = sum(after.num_drafts - before.num_drafts for before, after in counts)
        num_draft_tokens = sum(after.num_draft_tokens - before.num_draft_tokens for before, after in counts)
        gains = [
            np.subtract(after.num_accepted_tokens_per_pos, before.num_accepted_tokens_per_pos)
            for before, after in counts
        ]
        accepted = np.sum(gains, axis=0).tolist()
        return cls(
            speedup=_speedup(plain, speculative),
            paired_speedup=_paired_speedup(plain, speculative),
            identical=not num_different,
            num_different=num_different,
            acceptance_rate=_ratio(sum(accepted), num_draft_tokens),
            acceptance_per_position=[count / num_drafts for count in accepted] if num_drafts else [],
            tokens_per_step=_tokens_per_step(speculative),
        )


@dataclass(frozen=True)
class Variant:
    """The same batches with one setting changed, against the settings as configured."""

    name: str
    rates: Rates
    tokens_per_step: float | None
    configured_speedup: Spread | None  # the configured decode rate ÷ this one, batch by batch

    @classmethod
    def of(cls, name: str, rates: Rates, batches: Sequence[Batch], configured: Sequence[Batch]) -> Self:
        return cls(name, rates, _tokens_per_step(batches), _paired_speedup(batches, configured))


@dataclass(frozen=True)
class Memory:
    peak_resident_bytes: int  # of the whole process, loading included
    weight_bytes: int  # the target's and the draft's
    peak_kv_blocks: int
    peak_kv_bytes: int


@dataclass(frozen=True)
class Bandwidth:
    """How close plain decoding comes to the memory bandwidth, which shows whether it is a fair baseline."""

    read_bytes_per_s: float | None  # the mean of readings spread over the run; None: not measured
    streamed_bytes_per_s: float | None
    share: float | None
    best_read_bytes_per_s: float | None
    share_of_best: float | None

    @classmethod
    def of(cls, plain: Sequence[Batch], pass_bytes: Callable[[int], float], readings: Sequence[float]) -> Self:
        """One pass serves a whole batch. `pass_bytes` gives the weights that it reads for a count of tokens."""
        streamed = _ratio(sum(map(pass_bytes, chain.from_iterable(map(_step_sizes, plain)))), Rates.of(plain).decode_s)
        mean, best = (statistics.mean(readings), max(readings)) if readings else (None, None)
        return cls(mean, streamed, _ratio(streamed, mean), best, _ratio(streamed, best))


@dataclass(frozen=True)
class Report:
    """A benchmark's result. `dataclasses.asdict` of it is what `hwspec bench --json` prints."""

    setup: Setup
    plain: Rates
    speculative: Rates | None  # None, like `comparison`, for an LLM that does not speculate
    comparison: Comparison | None
    variants: list[Variant]
    memory: Memory
    bandwidth: Bandwidth


def _decoded(output: RequestOutput) -> int:
    """The number of decoded tokens: all but the first, which comes from prefill."""
    return len(output.outputs[0].token_ids) - 1


def _step_sizes(batch: Batch) -> list[int]:
    """The number of requests in each step of plain decoding."""
    lengths = list(map(_decoded, batch))
    return [sum(length > step for length in lengths) for step in range(max(lengths))]


def _decode_steps(output: RequestOutput) -> int:
    """Each step yields its accepted tokens and a bonus token, unless the answer ends before the bonus token."""
    return max(_decoded(output) - output.metrics.num_accepted_tokens, output.metrics.num_drafts)


def _tokens_per_step(batches: Sequence[Batch]) -> float | None:
    outputs = list(chain.from_iterable(batches))
    return _ratio(sum(map(_decoded, outputs)), sum(map(_decode_steps, outputs)))


def _paired_speedup(slower: Sequence[Batch], faster: Sequence[Batch]) -> Spread | None:
    ratios = [_speedup([one], [other]) for one, other in zip(slower, faster, strict=True)]
    paired = [ratio for ratio in ratios if ratio is not None]
    return Spread.of(paired) if paired else None


def _speedup(plain: Sequence[Batch], speculative: Sequence[Batch]) -> float | None:
    return _ratio(Rates.of(speculative).decode_tokens_per_s, Rates.of(plain).decode_tokens_per_s)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
