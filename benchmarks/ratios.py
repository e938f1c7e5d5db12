"""Speed as a ratio of interleaved runs, which is all that a noisy machine can tell."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

from hwspec import RequestOutput

T = TypeVar("T")


def in_turn(variants: Sequence[Callable[[], T]], round_index: int) -> list[T]:
    """The result of each. Which runs first changes with the round."""
    order = [(round_index + offset) % len(variants) for offset in range(len(variants))]
    results = {index: variants[index]() for index in order}
    return [results[index] for index in range(len(variants))]


def same_tokens(outputs: list[RequestOutput]) -> list[RequestOutput]:
    if len({tuple(output.outputs[0].token_ids) for output in outputs}) > 1:
        raise SystemExit("speculation changed the tokens")
    return outputs


def decode_seconds(output: RequestOutput) -> float:
    return output.metrics.finished_time - output.metrics.first_token_time


def decode_rate(output: RequestOutput) -> float:
    return (len(output.outputs[0].token_ids) - 1) / decode_seconds(output)


def interval(ratios: Sequence[float]) -> tuple[float, float]:
    """The 90% bootstrap interval of the median."""
    draw = random.Random(0).choices
    low, *_, high = statistics.quantiles([statistics.median(draw(ratios, k=len(ratios))) for _ in range(2000)], n=20)
    return low, high


def report(name: str, ratios: Sequence[float], goal: float | None = None) -> bool:
    """Print the median with its interval, and say whether it meets the goal."""
    low, high = interval(ratios)
    wanted = "" if goal is None else f", goal {goal}"
    print(f"{name}: {statistics.median(ratios):.2f} ({low:.2f} to {high:.2f}, n = {len(ratios)}){wanted}", flush=True)
    return goal is None or statistics.median(ratios) >= goal
