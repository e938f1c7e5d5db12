"""Copying KV blocks between the device and pinned host memory, in stream order and without waiting.

Scattered device blocks pass through one staging tensor, so that each run of neighbouring host blocks is one transfer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

STAGING_BYTES = 32 * 2**20

Pairs = Sequence[tuple[int, int]]  # (device block, host block)
Upload = Callable[[Tensor], Tensor]


def to_host(caches: Sequence[Tensor], host_caches: Sequence[Tensor], pairs: Pairs, upload: Upload) -> None:
    for blocks, staged, runs in _batches(caches[0], pairs, upload):
        for cache, host_cache in zip(caches, host_caches, strict=True):
            torch.index_select(cache, 0, blocks, out=staged)
            for staged_run, host_run in runs:
                host_cache[host_run].copy_(staged_run, non_blocking=True)


def to_device(caches: Sequence[Tensor], host_caches: Sequence[Tensor], pairs: Pairs, upload: Upload) -> None:
    for blocks, staged, runs in _batches(caches[0], pairs, upload):
        for cache, host_cache in zip(caches, host_caches, strict=True):
            for staged_run, host_run in runs:
                staged_run.copy_(host_cache[host_run], non_blocking=True)
            cache.index_copy_(0, blocks, staged)


def _batches(
    cache: Tensor, pairs: Pairs, upload: Upload
) -> Iterator[tuple[Tensor, Tensor, list[tuple[Tensor, slice]]]]:
    """Yields device block ids, a staging tensor for them, and (staging slice, host blocks) for each run."""
    ordered = sorted(pairs, key=lambda pair: pair[1])
    most = max(1, STAGING_BYTES // cache[0].nbytes)
    staging = cache.new_empty((min(most, len(ordered)), *cache.shape[1:]))
    for start in range(0, len(ordered), most):
        blocks, hosts = zip(*ordered[start : start + most], strict=True)
        runs = []
        for shift, run in groupby(range(len(hosts)), key=lambda row: hosts[row] - row):
            rows = list(run)
            first, end = rows[0], rows[-1] + 1
            runs.append((staging[first:end], slice(first + shift, end + shift)))
        yield upload(torch.tensor(blocks)), staging[: len(blocks)], runs
