"""Transports for host tensors between ranks."""

from __future__ import annotations

from datetime import timedelta
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# A timeout long enough never to fire: only the driver decides when a rank is late. In milliseconds it still fits a
# signed 32-bit integer.
PATIENCE = timedelta(days=20)


class LostPeerError(RuntimeError):
    """Another rank left in the middle of a collective, so the fault lies with that rank."""


class Links(Protocol):
    """Moves bytes and computes nothing. Arrays are contiguous [bytes], equally long on every rank."""

    def gather(self, data: Bytes) -> Bytes:
        """[ranks, bytes]: every rank's data."""

    def broadcast(self, data: Bytes) -> None:
        """Overwrite `data` with rank 0's."""


class GlooLinks:
    """Links between any hosts. The group is not torch's default one, which stays free for the device."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._size = size
        self._group = dist.ProcessGroupGloo(store, rank, size, PATIENCE)

    def gather(self, data: Bytes) -> Bytes:
        parts = torch.empty(self._size, len(data), dtype=torch.uint8)
        _finish(self._group.allgather([list(parts)], [torch.from_numpy(data)]))  # type: ignore[attr-defined]
        return parts.numpy()

    def broadcast(self, data: Bytes) -> None:
        _finish(self._group.broadcast([torch.from_numpy(data)]))  # type: ignore[attr-defined]


def _finish(work: dist.Work) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise LostPeerError(str(error)) from error
