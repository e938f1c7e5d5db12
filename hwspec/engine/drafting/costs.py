"""What a pass costs, as measured."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

EXACT_SIZES = 16  # kernels work in tiles, so up to here one token more can cost nothing, or a second tile
SIZES_PER_DOUBLING = 5
SAMPLES = 5
LIFETIME = 2000  # measurements; an older one is dropped, so that an unlucky one cannot rule a size out for good
# By the number of measurements of a size: the share of its cost that is waived, so that it gets tried.
BENEFIT_OF_DOUBT = np.array([0.20, 0.10, 0.05, 0.0, 0.0, 0.0])


class _Sample(NamedTuple):
    tokens: float
    seconds: float
    birth: int


class CostCurve:
    """The seconds of a pass by its number of tokens: recent medians, joined by straight lines."""

    def __init__(self, growth: float) -> None:
        """Beyond the largest pass measured, cost is taken to grow as size ** `growth`."""
        self._growth = growth
        self._samples: dict[int, deque[_Sample]] = {}  # by size class
        self._count = 0
        self._tokens = self._seconds = np.zeros(1)
        self._counts = np.zeros(_size_class(2.0**32) + 1, dtype=np.int64)

    def __bool__(self) -> bool:
        return bool(self._samples)

    @property
    def largest(self) -> float:
        """The tokens of the longest pass measured."""
        return float(self._tokens[-1])

    def add(self, tokens: float, seconds: float) -> None:
        self._count += 1
        self._samples.setdefault(_size_class(tokens), deque(maxlen=SAMPLES)).append(
            _Sample(tokens, seconds, self._count)
        )
        largest = max(self._samples)  # kept, as the only price of a long pass
        points = [(0.0, 0.0)]
        for size, samples in sorted(self._samples.items()):
            if size != largest and self._count - samples[-1].birth > LIFETIME:
                del self._samples[size]
                self._counts[size] = 0
            else:
                self._counts[size] = len(samples)
                points.append(
                    sorted(samples, key=lambda sample: sample.seconds / sample.tokens)[(len(samples) - 1) // 2][:2]
                )
        self._tokens, medians = np.array(points).T
        # Noise only adds time, so no pass costs more than a larger one was seen to.
        self._seconds = np.minimum.accumulate(medians[::-1])[::-1]

    def __call__(self, tokens: np.ndarray | float, hopeful: bool = False) -> np.ndarray:
        """With `hopeful`, sizes that have few measurements look cheaper."""
        beyond = np.maximum(tokens / max(self.largest, 1), 1)
        seconds = np.interp(tokens, self._tokens, self._seconds) * beyond**self._growth
        if not hopeful:
            return seconds
        sizes = np.where(tokens <= EXACT_SIZES, np.ceil(tokens), _large_size_class(np.maximum(tokens, 1))).astype(int)
        return seconds * (1 - BENEFIT_OF_DOUBT[self._counts[sizes]] * np.where(sizes <= EXACT_SIZES, 1, 0.3))


def _size_class(tokens: float) -> int:
    return math.ceil(tokens) if tokens <= EXACT_SIZES else int(_large_size_class(tokens))


def _large_size_class(tokens: np.ndarray | float) -> np.ndarray:
    return EXACT_SIZES + np.ceil(np.log2(tokens / EXACT_SIZES) * SIZES_PER_DOUBLING)
