"""Measuring the device's memory bandwidth and this process's peak memory."""

from __future__ import annotations

import logging
import os
import re
import resource
import subprocess
import sys

import torch

from hwspec.workers.cpu import kernels
from hwspec.workers.host import usable_cores
from hwspec.workers.info import WorkerInfo

_CUDA_BYTES = 512 * 2**20  # far more than a GPU's caches hold
_CUDA_PASSES = 10

logger = logging.getLogger(__name__)


def peak_resident_bytes() -> int:
    """The most memory that this process has held since it started."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def read_bandwidth(info: WorkerInfo) -> float | None:
    """Bytes per second that a worker's device can read from its memory now, or None if that cannot be measured."""
    if info.device.startswith("cpu") and kernels.available():
        return _cpu_bandwidth(info.config.device_options.get("num_threads", usable_cores()))
    if cuda := re.match(r"cuda:\d+", info.device):  # an emulated CUDA device has no index
        return _cuda_bandwidth(torch.device(cuda[0]))
    return None


def _cpu_bandwidth(threads: int) -> float | None:
    """Measured in a subprocess, because its buffer would otherwise count toward the model's peak memory."""
    code = f"from hwspec.workers.cpu import kernels; print(kernels.read_bandwidth({threads:d}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    child = subprocess.run([sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        logger.warning("Could not measure the memory bandwidth: %s", cause)
        return None
    return float(child.stdout.split()[-1])


def _cuda_bandwidth(device: torch.device) -> float | None:
    with torch.cuda.device(device):
        try:
            data = torch.ones(_CUDA_BYTES // 4, dtype=torch.float32, device=device)
        except torch.OutOfMemoryError:
            logger.warning("Could not measure the memory bandwidth: lower gpu_memory_utilization to leave 512 MiB.")
            return None
        data.sum()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(_CUDA_PASSES):  # queued together, so that launch overhead is not measured
            data.sum()
        end.record()
        end.synchronize()
        return _CUDA_PASSES * _CUDA_BYTES / (start.elapsed_time(end) / 1000)
