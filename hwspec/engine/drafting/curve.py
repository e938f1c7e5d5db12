"""The cost of a pass by its number of tokens, from noisy timings."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from hwspec.workers.info import WorkerInfo

# Kernels work in tiles, so in a short pass one token more can cost nothing, or a whole second tile. Sizes up to here
# are timed one by one. Larger ones are grouped into classes.
EXACT_SIZES = 16
CLASSES_PER_DOUBLING = 5
# The timings kept for each class. Their median is used, so a slow step or two changes nothing.
SAMPLES = 5
# A class that was not timed in this many passes is forgotten. Otherwise slow timings could rule it out for good.
LIFETIME = 2000
# The share taken off an optimistic estimate when its class has 0, 1 or 2 timings, so that the class gets tried.
DISCOUNTS = (0.20, 0.10, 0.05)
# Large passes have no steps in cost to discover, so they get only this much of the discount.
LARGE_DISCOUNT_SHARE = 0.3


class _Sample(NamedTuple):
    tokens: float
    seconds: float
    number: int  # how many passes had been timed by then


class _Points(NamedTuple):
    tokens: np.ndarray
    seconds: np.ndarray


class CostCurve:
    """The seconds of a pass by its number of tokens: recent medians, joined by straight lines."""

    def __init__(self, growth: float, model: WorkerInfo | None = None) -> None:
        """Beyond the largest pass timed, cost is taken to grow as size ** `growth`."""
        self._growth, self._model = growth, model
        self._samples: dict[int, deque[_Sample]] = {}  # by size class
        self._num_timed = 0
        self._fitted: _Points | None = None  # None once a timing has outdated them
        self._discounts = np.full(_size_class(2.0**32) + 1, DISCOUNTS[0])  # by size class

    def __bool__(self) -> bool:
        """Whether any pass has been timed."""
        return bool(self._samples)

    @property
    def largest(self) -> float:
        """The tokens of the longest pass timed."""
        return float(self._points.tokens[-1])

    def has_timed(self, tokens: int) -> bool:
        return _size_class(tokens) in self._samples

    def is_well_timed(self, tokens: int) -> bool:
        """Whether one more timing of this size is unlikely to change much."""
        return len(self._samples.get(_size_class(tokens), ())) == SAMPLES

    def cheapest_token(self, least_size: float) -> float | None:
        """The seconds for a token in the longest passes, or None if none of this size or more has been timed.

        The longest one is often the engine's first, which is slow, so the next longest counts too.
        """
        tokens, seconds = self._points.tokens[-2:], self._points.seconds[-2:]
        large = tokens >= least_size
        return float((seconds[large] / tokens[large]).min()) if large.any() else None

    def add(self, tokens: float, seconds: float) -> None:
        self._num_timed += 1
        size = _size_class(tokens)
        samples = self._samples.setdefault(size, deque(maxlen=SAMPLES))
        samples.append(_Sample(tokens, seconds, self._num_timed))
        self._discounts[size] = DISCOUNTS[len(samples)] if len(samples) < len(DISCOUNTS) else 0.0
        self._forget_stale_classes()
        self._fitted = None

    def __call__(self, tokens: np.ndarray | float, optimistic: bool = False) -> np.ndarray:
        """The seconds for each size. With `optimistic`, sizes that have few timings look cheaper."""
        beyond = np.maximum(tokens / max(self.largest, 1), 1)
        seconds = np.interp(tokens, *self._points) * beyond**self._growth
        if not optimistic:
            return seconds
        sizes = np.where(tokens <= EXACT_SIZES, np.ceil(tokens), _large_size_class(np.maximum(tokens, 1))).astype(int)
        return seconds * (1 - self._discounts[sizes] * np.where(sizes <= EXACT_SIZES, 1, LARGE_DISCOUNT_SHARE))

    def _forget_stale_classes(self) -> None:
        largest = max(self._samples)  # It stays, since nothing else tells what a long pass costs.
        for size, samples in list(self._samples.items()):
            if size != largest and self._num_timed - samples[-1].number > LIFETIME:
                del self._samples[size]
                self._discounts[size] = DISCOUNTS[0]

    @property
    def _points(self) -> _Points:
        self._fitted = self._fitted or self._fit()
        return self._fitted

    def _fit(self) -> _Points:
        medians = [_median(samples) for _, samples in sorted(self._samples.items())]
        tokens = np.array([0.0, *(sample.tokens for sample in medians)])
        seconds = np.array([0.0, *(sample.seconds for sample in medians)])
        # Noise only adds time, so no pass is taken to cost more than a larger one did.
        points = _Points(tokens, np.minimum.accumulate(seconds[::-1])[::-1])
        if self._model and self._model.expert_bytes:
            self._price_extra_experts(points, self._model)
        return points

    def _price_extra_experts(self, points: _Points, model: WorkerInfo) -> None:
        """Until the smallest pass is well timed, cap its time at the next larger one's times the ratio of their bytes.

        Otherwise one slow plain step would make a short draft look free, although its tokens bring more experts to
        read. The policy would then always draft, and never time a plain step again.
        """
        if len(self._samples) > 1 and self._discounts[min(self._samples)]:
            share = model.pass_bytes(points.tokens[1]) / model.pass_bytes(points.tokens[2])
            points.seconds[1] = min(points.seconds[1], share * points.seconds[2])


def _median(samples: deque[_Sample]) -> _Sample:
    return sorted(samples, key=lambda sample: sample.seconds / sample.tokens)[(len(samples) - 1) // 2]


def _size_class(tokens: float) -> int:
    return math.ceil(tokens) if tokens <= EXACT_SIZES else int(_large_size_class(tokens))


def _large_size_class(tokens: np.ndarray | float) -> np.ndarray:
    return EXACT_SIZES + np.ceil(np.log2(tokens / EXACT_SIZES) * CLASSES_PER_DOUBLING)
