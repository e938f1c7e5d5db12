"""The CPU worker."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from hwspec.config import GIB, KV_CACHE_DTYPES, QUANTIZATIONS
from hwspec.errors import InvalidInputError
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.ops.base import Ops
from hwspec.ops.window import Window
from hwspec.options import is_integer, refusal
from hwspec.workers.claims import ANY, FALLBACK, FORMATS
from hwspec.workers.cpu import kernels
from hwspec.workers.cpu.ops import KernelOps
from hwspec.workers.cpu.recording import RecordedForward
from hwspec.workers.host import room_for_threads, usable_cores
from hwspec.workers.info import Capabilities, WorkerInfo
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.role import role_of

DEFAULT_CACHE_BYTES = 4 * GIB
MAX_THREADS = 1024
_FIX = "install a C++ compiler (g++ or clang++) and Python's headers, then reinstall hwspec with pip's --no-cache-dir"

logger = logging.getLogger(__name__)


class CPUWorker(ModelWorker):
    """Runs a model on this host's cores, with kernels that verify several tokens in about the time of one.

    Its KV cache in RAM counts as the "gpu" cache, and there is nothing to swap to. `device_options` takes `num_threads`
    (by default this rank's share of the usable cores), `instruction_set` (by default the best one here) and
    `compress_weights` (whether bfloat16 weights take 12 bits, which changes no result; by default where it is faster).

    >>> worker = CPUWorker(WorkerConfig(model, quantization="int8"))
    """

    model_features = KernelOps.model_features
    model_families = (ANY, FALLBACK, *FORMATS)
    device_option_names = ("num_threads", "instruction_set", "compress_weights")
    quantizations = QUANTIZATIONS
    kv_cache_dtypes = KV_CACHE_DTYPES
    _hwspec_bytes_saved = 0  # by compressing the loaded weights
    _recorded: Callable[[Window], Tensor] | None = None

    @classmethod
    def draft_quantization(cls) -> str | None:
        return "int8" if kernels.available() else None

    def make_ops(self) -> Ops:
        options = self.config.device_options
        threads = options.get("num_threads", usable_cores(1 if self.group.others_wait else self.group.local_size))
        if not (is_integer(threads) and 1 <= threads <= MAX_THREADS):
            raise refusal("num_threads", f"an integer from 1 to {MAX_THREADS}", threads)
        if not isinstance(compress := options.get("compress_weights"), bool | None):
            raise refusal("compress_weights", "True or False", compress)
        if not kernels.available():
            if compress:
                raise InvalidInputError(f"compress_weights needs hwspec's CPU kernels: {_FIX}")
            if self.config.quantization or "instruction_set" in options:
                raise InvalidInputError(f"quantization and instruction_set need hwspec's CPU kernels: {_FIX}")
            _warn_of_missing_kernels()
            return super().make_ops()
        usable = kernels.instruction_sets()
        chosen = options.get("instruction_set", usable[0])
        if chosen not in usable:
            raise refusal("instruction_set", f"one of {', '.join(usable)} on this CPU", chosen)
        return KernelOps(
            self.dtype,
            quantization=self.config.quantization,
            num_threads=threads,
            instruction_set=chosen,
            compress_weights=compress,
            int8_cache=self.config.kv_cache_dtype == "int8",
        )

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return Capabilities(
            prefix_sharing=True, trees=True, batch_invariant=kernels.available(), hidden_states=True, prompt_embeds=True
        )

    def device_name(self) -> str:
        if isinstance(self.ops, KernelOps):
            return f"cpu ({self.ops.instruction_set} kernels, threads: {self.ops.num_threads})"
        return "cpu (torch's ops)"

    def describe(self) -> WorkerInfo:
        """How well weights compress is known only once they are loaded. Until then their sizes are upper bounds."""
        info = super().describe()
        if not self._hwspec_bytes_saved:
            return info
        share = 1 - self._hwspec_bytes_saved / info.weight_bytes
        return replace(
            info,
            weight_bytes=info.weight_bytes - self._hwspec_bytes_saved,
            streamed_bytes=round(share * info.streamed_bytes),
            expert_bytes=round(share * info.expert_bytes),
        )

    def get_cache_block_size_bytes(self) -> int:
        in_floats, head_dim = super().get_cache_block_size_bytes(), self.spec.head_dim
        if self.config.kv_cache_dtype == "auto":
            return in_floats
        if not (isinstance(self.ops, KernelOps) and self.ops.int8_cache):
            fix = f"{type(self).__name__} makes other ops" if kernels.available() else _FIX
            raise InvalidInputError(f"kv_cache_dtype='int8' needs hwspec's CPU kernels: {fix}")
        return in_floats // (head_dim * self.dtype.itemsize) * kernels.native.int8_entry_bytes(head_dim)

    def attention_bytes(self) -> int:
        if not isinstance(self.ops, KernelOps):
            return super().attention_bytes()
        if (shape := self.shard.spec.recurrence) is None:
            return 0
        # The kernel's scratch memory covers the entries in the tails too, and grows to half as much again as it needs.
        return 6 * self.max_num_seqs * shape.tail_len(role_of(self).max_unsettled) * shape.input_size

    def cache_budget(self, reserved: int = 0) -> int:
        free = self.free_memory() - self.step_bytes() - reserved
        if self.config.cpu_kvcache_space is None:
            # Leave room for this and other processes to grow.
            return min(DEFAULT_CACHE_BYTES, max(free * 3 // 4 - room_for_threads(), free // 8))
        wanted = int(self.config.cpu_kvcache_space * GIB)
        if wanted > free:
            raise InvalidInputError(f"cpu_kvcache_space needs {wanted:,} bytes, but {max(free, 0):,} are available")
        return wanted

    def load_model(self) -> None:
        self._hwspec_bytes_saved, before = 0, _bytes_saved(self.ops)
        super().load_model()
        self._hwspec_bytes_saved = _bytes_saved(self.ops) - before

    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        super().initialize_cache(num_gpu_blocks, num_cpu_blocks)
        # A recording holds only ops, and so would miss what transformers' code computes between them.
        is_eager = self.config.enforce_eager or isinstance(self.spec, FallbackSpec)
        if isinstance(self.ops, KernelOps) and not is_eager:
            self._recorded = RecordedForward(self.ops, super().forward, self.max_num_batched_tokens)

    def forward(self, window: Window) -> Tensor:
        return (self._recorded or super().forward)(window)

    def shutdown(self) -> None:
        self._recorded = None
        super().shutdown()


def _bytes_saved(ops: Ops) -> int:
    return ops.native_device.bytes_saved if isinstance(ops, KernelOps) else 0


@functools.cache
def _warn_of_missing_kernels() -> None:
    logger.warning(
        "hwspec's CPU kernels are not built, so it runs on torch's ops, where speculation rarely pays. To fix it, %s.",
        _FIX,
    )
