"""The interface between executors and workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hwspec.config import WorkerConfig
from hwspec.ops.group import Group
from hwspec.workers.info import WorkerInfo
from hwspec.workers.messages import Step, StepResult


class BaseWorker(ABC):
    """One rank's share of a model, behind methods that take and return only host data.

    An executor calls the methods in the order below, never two at once, but not always from one thread. A worker is
    cheap and picklable until `init_device`. To write a backend, subclass `ModelWorker` instead.
    """

    ray_resource = "CPU"  # what one rank asks of a cluster: "CPU", "GPU" or a custom resource
    has_executor = False  # set by `LocalExecutor`; a worker has one KV cache, so it serves one executor

    @property
    def workers(self) -> Sequence[BaseWorker]:
        """The workers that hold models: this one, or those that it wraps, the target first."""
        return [self]

    def read_configs(self) -> Sequence[WorkerConfig]:
        """Read each model's config, which pins a Hub model's commit for every copy of this worker. Needs no device."""
        return []

    @abstractmethod
    def init_device(self, group: Group | None = None) -> None:
        """Take the device and this rank's place in `group`, which defaults to a single rank."""

    @abstractmethod
    def load_model(self) -> None:
        """Load this rank's weights."""

    @abstractmethod
    def describe(self) -> WorkerInfo:
        """The resolved settings."""

    @abstractmethod
    def get_cache_block_size_bytes(self) -> int:
        """The bytes of one KV block on this rank."""

    @abstractmethod
    def determine_num_available_blocks(self) -> tuple[int, int]:
        """(num_gpu_blocks, num_cpu_blocks): blocks to compute on, and blocks to swap to."""

    @abstractmethod
    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        """Allocate the cache and warm up. Counts that cannot work raise `ValueError` before anything changes."""

    @abstractmethod
    def submit(self, step: Step) -> None:
        """Start a step. On an asynchronous device this does not wait."""

    @abstractmethod
    def collect(self) -> StepResult:
        """Wait for the oldest step that has not been collected, and return its result."""

    def execute_model(self, step: Step) -> StepResult:
        """Run one step to its end."""
        self.submit(step)
        return self.collect()

    @abstractmethod
    def shutdown(self) -> None:
        """Release everything. Safe to call twice, and at any stage of starting."""
