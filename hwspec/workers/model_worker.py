"""The class that a backend subclasses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hwspec.config import GIB, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.models.decoder import Decoder
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.models.opening import read_model
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.shard import RankWeights, Shard
from hwspec.ops.base import Ops
from hwspec.ops.features import FEATURES
from hwspec.ops.group import Group
from hwspec.ops.window import Window
from hwspec.options import refusal, refuse_unknown
from hwspec.source import Source
from hwspec.workers.base import BaseWorker
from hwspec.workers.claims import (
    ANY,
    FALLBACK,
    FORMATS,
    check_fallback_ops,
    check_loaded_ops,
    check_worker,
    runs_default_recurrence,
    runs_shared_decoder,
    unclaimed_features,
    with_default_ops,
)
from hwspec.workers.fallback_sizing import FallbackSizing
from hwspec.workers.host import free_host_memory
from hwspec.workers.info import Capabilities, WorkerInfo
from hwspec.workers.loading import ModelLoader
from hwspec.workers.messages import Step, StepResult
from hwspec.workers.recurrent_rows import RecurrentRows
from hwspec.workers.role import RoleField, role_of
from hwspec.workers.settings import Settings
from hwspec.workers.sizing import Sizing
from hwspec.workers.step.runner import StepRunner
from hwspec.workers.step.slots import Slots


class ModelWorker(BaseWorker):
    """A model on one device. Subclass it to add a backend; sampling and speculation then work with no more code.

    Go as deep as you need:

    1. For a torch device, override `select_device`, and whichever other device facts differ from the defaults.
    2. For speed, return your own kernels from `make_ops`, and wrap `forward` in graph capture or compilation.
    3. For a runtime that is not torch, override `load_model`, the cache methods and `forward`.

    This class lists what a backend may override. `Settings`, `ModelLoader`, `Sizing` and `StepRunner` do the work.
    """

    capabilities = Capabilities()
    # A subclass that overrides `forward` or `logits` must list the features that those implement. One that overrides
    # `load_model` as well must list its families by `model_type`, or "*" if it still runs the shared decoder, and
    # each format that it can read, such as "gguf".
    # One that overrides any of the three lists "transformers" if it can run a model through transformers' code.
    model_features: Collection[str] = tuple(FEATURES)
    model_families: Collection[str] = (ANY, FALLBACK, *FORMATS)
    # True has the conformance suite check two ranks, and False refuses tensor parallelism. None does neither.
    supports_ranks: bool | None = None
    device_option_names: ClassVar[tuple[str, ...]] = ()  # the keys that `device_options` may have
    quantizations: ClassVar[tuple[str, ...]] = ()  # the values that `quantization` may have
    kv_cache_dtypes: ClassVar[tuple[str, ...]] = ()  # the same for `kv_cache_dtype`, beside "auto"
    default_block_size = 16
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 512
    # The fields of the worker's `Role`, which it gets before `init_device`.
    state_layers: RoleField[tuple[int, ...]] = RoleField()
    tree_columns: RoleField[int] = RoleField()
    is_draft: RoleField[bool] = RoleField()
    _hwspec_num_blocks: int | None = None  # what `caches` hold beyond this many blocks is scratch space

    def __init__(self, config: WorkerConfig) -> None:
        if not isinstance(config, WorkerConfig):
            raise refusal("a worker's config", "a WorkerConfig", config)
        refuse_unknown(config.device_options, self.device_option_names, f"device_options of {type(self).__name__}")
        if config.quantization not in (None, *self.quantizations):
            raise InvalidInputError(f"{type(self).__name__} does not support quantization={config.quantization!r}")
        if config.kv_cache_dtype not in ("auto", *self.kv_cache_dtypes):
            raise InvalidInputError(f"{type(self).__name__} does not support kv_cache_dtype={config.kv_cache_dtype!r}")
        self.config = config
        self.group = Group()
        self.device = torch.device("cpu")
        self._decoder: Decoder | None = None
        self.caches: list[Tensor] = []  # one for each attention layer, with the block as first dimension
        self.host_caches: list[Tensor] = []  # the same for swapped blocks
        self.recurrent_states: list[Tensor] = []  # one for each recurrent layer, with the row as first dimension
        self.source = Source(config.model, config.revision, config.download_dir)
        self._runner: StepRunner | None = None

    # Facts about the device

    @classmethod
    def unavailable_reason(cls, device_options: Mapping[str, Any]) -> str | None:
        """What is missing on this machine and how to get it, or None if the backend can run."""
        return None

    @classmethod
    def draft_quantization(cls) -> str | None:
        """The quantization that a draft gets on this backend unless told otherwise."""
        return None

    def select_device(self) -> torch.device:
        """The device of this rank, which is number `self.group.local_rank` on its host."""
        return torch.device("cpu")

    def device_name(self) -> str:
        """The device in words, for logs and benchmarks."""
        return str(self.device)

    def free_memory(self) -> int:
        """The bytes that this rank can still allocate on the device."""
        if self.device.type == "cpu":
            return free_host_memory(self.group.local_size)
        return torch.accelerator.get_memory_info(self.device)[0]

    @property
    def memory_pool(self) -> str | None:
        """Workers with an equal name here share memory and split it. None shares with nobody."""
        return None if self._decoder is None else str(self.device)

    @property
    def state_device(self) -> torch.device:
        """Where slot state lives, windows arrive and sampling runs. The host suits a device with static shapes."""
        return self.device

    def make_ops(self) -> Ops:
        """The ops to build the model on."""
        return Ops(self.device, self.dtype)

    # Settings, resolved from the config and the model

    @cached_property
    def spec(self) -> ModelSpec:
        return read_model(self.source, self.config.model_impl)

    def read_configs(self) -> Sequence[WorkerConfig]:
        spec = self.spec
        if runs_shared_decoder(self):
            self.__loader().check_headers(spec)
        return [self.config]

    @property
    def shard(self) -> Shard:
        """This rank's part of the model."""
        return Shard(self.spec, self.group.rank, self.group.size)

    @cached_property
    def ops(self) -> Ops:
        return self.make_ops()

    @property
    def sampling_ops(self) -> Ops:
        """The ops that sample, on `state_device`."""
        return self.ops if self.state_device == self.ops.device else Ops(self.state_device, torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        return self.__settings().dtype(self.spec)

    @property
    def max_model_len(self) -> int:
        return self.__settings().max_model_len(self.spec)

    @property
    def block_size(self) -> int:
        return self.__settings().block_size()

    @property
    def max_num_batched_tokens(self) -> int:
        return self.__settings().max_num_batched_tokens()

    @property
    def max_num_seqs(self) -> int:
        return self.__settings().max_num_seqs(self.spec, self.max_num_batched_tokens)

    def describe(self) -> WorkerInfo:
        check_worker(self)
        capabilities, names = self.capabilities, (type(self).__name__, self.config.model)
        if self._decoder is not None:
            check_loaded_ops(self._decoder.ops, self.spec, *names)
        unclaimed = unclaimed_features(self.ops, self.spec, *names)
        if unclaimed or runs_default_recurrence(self.ops, self.spec):
            capabilities = replace(capabilities, batch_invariant=False)  # torch's ops will stand in
        if isinstance(self.spec, FallbackSpec):
            check_fallback_ops(self, self.ops)
            capabilities = replace(capabilities, batch_invariant=False, hidden_states=False, prompt_embeds=False)
        if self.spec.recurrence:  # A tree would need a state for each branch.
            capabilities = replace(capabilities, trees=False)
        sizing, rows = self.__sizing(), self.__rows()
        weight_bytes, streamed_bytes = sizing.weights(self.ops)
        return WorkerInfo(
            config=replace(self.config, revision=self.source.commit or self.config.revision),
            device=self.device_name(),
            dtype=str(self.dtype).removeprefix("torch."),
            vocab_size=self.spec.vocab_size,
            eos_token_ids=self.spec.eos_token_ids,
            max_model_len=self.max_model_len,
            block_size=self.block_size,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            tensor_parallel_size=self.group.size,
            weight_bytes=weight_bytes,
            streamed_bytes=streamed_bytes,
            block_bytes=self.get_cache_block_size_bytes(),
            capabilities=capabilities,
            hidden_size=self.spec.hidden_size,
            expert_bytes=sizing.experts(self.ops),
            expert_share=sizing.expert_share(self.ops),
            is_recurrent=self.spec.recurrence is not None,
            num_snapshots=rows.num_snapshots,
            max_unsettled=rows.max_unsettled,
            recurrent_bytes=rows.bytes_on(with_default_ops(self.ops, unclaimed)),
        )

    # Starting and stopping

    def init_device(self, group: Group | None = None) -> None:
        if reason := self.unavailable_reason(self.config.device_options):
            raise InvalidInputError(f"{type(self).__name__} cannot run here: {reason}")
        check_worker(self)
        if group and group.size > 1 and self.supports_ranks is False:
            raise InvalidInputError(f"{type(self).__name__} runs on one rank only, so tensor_parallel_size must be 1")
        self.group = group or Group()
        self.device = self.select_device()
        vars(self).pop("ops", None)  # an early describe() made them for no device

    def open_weights(self) -> Callable[[str], Tensor]:
        """Download and check the checkpoint. The function returned reads this rank's part of a tensor, to the host.

        `self.shard.spec.tensor_shapes()` has the names and shapes.
        """
        self.spec, weights = self.__loader().open(self.spec)
        return RankWeights(self.shard, weights)

    def load_model(self) -> None:
        weights, tables = self.describe().weight_bytes, self.__sizing().rotary_tables(self.max_model_len)
        self._require(weights, f"the weights of {self.config.model!r}", "a smaller model or dtype")
        self._require(weights + tables, "the weights and RoPE tables", f"a max_model_len below {self.max_model_len}")
        if isinstance(self.spec, FallbackSpec):
            self._decoder = self.__loader().load_fallback(self.spec, self.ops, self.max_model_len, self.block_size)
            return
        opened, sizing = self.open_weights(), self.__sizing()  # in this order, since the files can correct the spec
        read = opened.as_stored if sizing.may_stay_packed and isinstance(opened, RankWeights) else opened
        self._decoder = self.__loader().build(sizing, self.ops, read, self.max_model_len, self.state_layers)

    def shutdown(self) -> None:
        self._decoder = self._runner = None
        self.caches, self.host_caches, self.recurrent_states = [], [], []

    # The cache

    def get_cache_block_size_bytes(self) -> int:
        return self.__sizing().block(self.block_size)

    def step_bytes(self) -> int:
        """The memory that the largest step needs beside weights and cache. This default is an estimate from above."""
        sizing, tokens = self.__sizing(), self.max_num_batched_tokens
        activations = sizing.activations(tokens, len(self.state_layers))
        logits = sizing.logits(tokens, self.max_num_seqs)
        slots = 0 if self.is_draft else Slots.size_bytes(self.describe())
        # An override of `attention_bytes` may speak only for its own attention.
        recurrence = self.__rows().default_op_bytes(tokens) if runs_default_recurrence(self.ops, self.spec) else 0
        return activations + logits + max(self.attention_bytes(), recurrence) + slots

    def attention_bytes(self) -> int:
        """The part of `step_bytes` for attention, and for a recurrence in its place."""
        tokens = self.max_num_batched_tokens
        attention = self.__sizing().default_attention(tokens, self.max_num_seqs, self.max_model_len)
        return max(attention, self.__rows().default_op_bytes(tokens))

    def cache_budget(self, reserved: int = 0) -> int:
        """The bytes for KV blocks, when recurrent states, and the steps of a draft in the pool, take `reserved`."""
        return int(self.free_memory() * self.config.gpu_memory_utilization) - self.step_bytes() - reserved

    def determine_num_available_blocks(self) -> tuple[int, int]:
        block_bytes = self.get_cache_block_size_bytes()
        swap_bytes = int(self.config.swap_space * GIB) if self.capabilities.swap else 0
        budget = self.cache_budget(self.describe().recurrent_bytes) if self.spec.recurrence else self.cache_budget()
        return max(budget, 0) // block_bytes, swap_bytes // block_bytes

    def check_cache(self, num_gpu_blocks: int, num_cpu_blocks: int, reserved: int = 0) -> None:
        """Raise unless such a cache can work, when a draft's cache in the same pool takes `reserved` bytes more."""
        if num_cpu_blocks < 0 or (num_cpu_blocks and not self.capabilities.swap):
            raise InvalidInputError(
                f"{type(self).__name__} cannot swap to {num_cpu_blocks} blocks; num_cpu_blocks must be 0"
            )
        info = self.describe()
        info.fitting_model_len(num_gpu_blocks)
        if self._decoder is not None:
            needed = num_gpu_blocks * self.get_cache_block_size_bytes() + reserved + info.recurrent_bytes
            what = f"{num_gpu_blocks} KV blocks{' and the recurrent states' if self.spec.recurrence else ''}"
            self._require(needed, what, "fewer")
        swap_bytes, free = num_cpu_blocks * self.get_cache_block_size_bytes(), free_host_memory()
        if swap_bytes > free:
            raise InvalidInputError(f"swap_space needs {swap_bytes:,} bytes of host memory, but {free:,} are available")

    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        self.check_cache(num_gpu_blocks, num_cpu_blocks)
        self._hwspec_num_blocks = num_gpu_blocks
        self.caches = self.decoder.new_caches(num_gpu_blocks, self.block_size)
        self.host_caches = [
            self.new_host_cache((num_cpu_blocks, *cache.shape[1:]), cache.dtype) for cache in self.caches
        ]
        if self.spec.recurrence:
            rows = self.__rows()
            self.recurrent_states = self.decoder.new_recurrent_states(rows.count, rows.max_unsettled)

    def new_host_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One layer's blocks to swap to."""
        return torch.empty(shape, dtype=dtype)

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (device block, host block). Needs the `swap` capability."""
        _copy_blocks(self.caches, self.host_caches, pairs)

    def swap_in(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (host block, device block). Needs the `swap` capability."""
        _copy_blocks(self.host_caches, self.caches, pairs)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy cache rows, numbered as in `Window.cache_rows`, one after another or all at once: no row is written
        before it is read. Needs the `trees` capability."""
        for cache in self.caches:
            self.ops.move_kv(cache, sources, destinations)

    def copy_recurrent_rows(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (source row, destination row), one after another. Only a model with `recurrence` is asked."""
        for state in self.recurrent_states:
            for source, destination in pairs:
                self.decoder.ops.copy_recurrent_row(state, source, destination)

    def share_kv(self, target: ModelWorker, layers: Mapping[int, int], blocks: Tensor) -> None:
        """Copy whole blocks from the caches of `target`, a worker like this one, by {own layer: its layer}."""
        for own, other in layers.items():
            self.caches[own][blocks] = target.caches[other][blocks]

    def read_kv_block(self, block: int) -> Sequence[Tensor | np.ndarray]:
        """Host copies of all that the cache holds for one block, as a rule one for each layer.

        Only the conformance suite calls this and `fill_kv_blocks`. Override both if the cache is not in `caches`.
        """
        return [cache[block].to("cpu", copy=True) for cache in self.caches]

    def fill_kv_blocks(self, value: float) -> None:
        """Set every entry of every block to `value`, which may be NaN. Scratch space and integers stay as they are."""
        with torch.inference_mode():  # the caches may have been made under it
            for cache in self.caches:
                if cache.is_floating_point():
                    cache[: self._hwspec_num_blocks] = value

    # A step

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise RuntimeError("no model is loaded: call load_model() first, and nothing after shutdown()")
        return self._decoder

    def forward(self, window: Window) -> Tensor:
        """Write the window's KV and return one row per token for `logits`, which may be valid only until the next call.

        With `state_layers`, each row goes on with the unnormalized input of each of those layers, and `logits` gets
        only its first `hidden_size` columns. A runtime with its own model may return [T, vocab_size] logits instead,
        as a host tensor or NumPy array.
        """
        if self.spec.recurrence:
            return self.decoder.forward(window, self.caches, self.recurrent_states)
        return self.decoder.forward(window, self.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, vocab_size] for some rows of what `forward` returned."""
        return hidden if self._decoder is None else self._decoder.logits(hidden)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to `state_device`, if possible without waiting."""
        return tensor.to(self.state_device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying a step's results to the host. The function returned waits for them."""
        return lambda: [tensor.cpu() for tensor in tensors]

    def submit(self, step: Step) -> None:
        self._step_runner().submit(step)

    def collect(self) -> StepResult:
        return self._step_runner().collect()

    # These four are made anew for each use, since pairing changes `config` and loading can correct `spec`. Their
    # names are mangled so that they cannot clash with a backend's own.

    def __settings(self) -> Settings:
        defaults = self.default_block_size, self.default_max_num_seqs, self.default_max_num_batched_tokens
        return Settings(self.config, *defaults)

    def __loader(self) -> ModelLoader:
        return ModelLoader(self.config, self.source, self.group, type(self).__name__, role_of(self))

    def __sizing(self) -> Sizing:
        if isinstance(self.spec, FallbackSpec):
            return FallbackSizing(self.shard, self.dtype)
        # A backend's own `open_weights` gives plain tensors.
        return Sizing(self.shard, self.dtype, may_stay_packed=type(self).open_weights is ModelWorker.open_weights)

    def __rows(self) -> RecurrentRows:
        num_snapshots = self.__settings().num_snapshots(self.spec, self.max_num_seqs)
        return RecurrentRows(self.shard.spec, self.max_num_seqs, num_snapshots, role_of(self).max_unsettled)

    def _step_runner(self) -> StepRunner:
        # Made on first use, since a worker inside a SpecDecodeWorker never needs one of its own.
        self._runner = self._runner or StepRunner(self)
        return self._runner

    def _require(self, needed: int, what: str, fix: str) -> None:
        if needed > (free := self.free_memory()):
            raise InvalidInputError(
                f"{what} need {needed:,} bytes ({needed / GIB:.1f} GiB), but {self.device_name()} has {free:,} "
                f"({free / GIB:.1f} GiB) available; choose {fix}"
            )


def _copy_blocks(sources: Sequence[Tensor], destinations: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    read, write = (list(blocks) for blocks in zip(*pairs, strict=True))
    for source, destination in zip(sources, destinations, strict=True):
        destination[write] = source[read].to(destination.device)
