"""Timing the parts of a step without waiting for the device."""

from __future__ import annotations

import time
from itertools import pairwise

import torch


class Stopwatch:
    """Starts when made. On an accelerator its marks are events in the stream, so it times the work, not its launch."""

    def __init__(self, device: torch.device) -> None:
        accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
        self._device = device if accelerator is not None and accelerator.type == device.type else None
        self._times: list[float] = []
        self._events: list[torch.Event] = []
        self.mark()

    def mark(self) -> None:
        if self._device is None:
            self._times.append(time.perf_counter())
        else:
            self._events.append(torch.Event(self._device, enable_timing=True))
            self._events[-1].record(torch.accelerator.current_stream(self._device))

    def laps(self) -> list[float]:
        """The seconds between marks. Waits for the last one."""
        if not self._events:
            return [end - start for start, end in pairwise(self._times)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
