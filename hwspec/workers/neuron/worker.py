"""The Neuron worker."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hwspec.config import WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.models.drafters.eagle.spec import HeadSpec
from hwspec.ops.base import Ops
from hwspec.ops.features import DENSE_FEATURES, EXPERT_FEATURES
from hwspec.ops.group import Group
from hwspec.ops.window import Window
from hwspec.workers.claims import ANY, FORMATS
from hwspec.workers.info import Capabilities, logit_rows
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.neuron.runtime import NativeRuntime, choose_runtime
from hwspec.workers.passes import PassKind
from hwspec.workers.sizing import Sizing
from hwspec.workers.static import buckets
from hwspec.workers.static.experts import expert_bytes, gathers
from hwspec.workers.static.model import CompiledModel, attends, buckets_by_kind, token_counts
from hwspec.workers.static.ops import StaticOps
from hwspec.workers.static.program import Compiler

DEFAULT_MODEL_LEN = 4096  # each sequence holds its whole context's memory, and longer ones add buckets to compile
SHORTEST_DEFAULT_MODEL_LEN = 128
# Unset limits are chosen before any weights load, so this share of the memory left after the weights is kept free for a
# draft on the same device.
HEADROOM = 0.25

logger = logging.getLogger(__name__)


class NeuronWorker(ModelWorker):
    """Runs a model on a NeuronCore, where every shape must be compiled ahead of time.

    Each sequence owns one block of `max_model_len` tokens, windows are padded to buckets, and sampling stays on the
    host. `device_options` takes `runtime` ("native", or "emulated" for a stand-in on the CPU) and the lists
    `batch_buckets`, `width_buckets` and `context_buckets`. See `docs/neuron.md`.

    >>> worker = NeuronWorker(WorkerConfig(model, max_model_len=2048, max_num_seqs=4))
    """

    capabilities = Capabilities(trees=True, hidden_states=True, prompt_embeds=True)
    model_features = (*DENSE_FEATURES, *EXPERT_FEATURES)
    model_families = (ANY, *FORMATS)
    device_option_names = ("runtime", *buckets.OPTIONS)
    ray_resource = NativeRuntime.ray_resource
    default_max_num_seqs = 8

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        buckets.check_options(config.device_options)
        self._runtime = choose_runtime(config.device_options)
        self.ray_resource = self._runtime.ray_resource
        self._process_group: str | None = None
        self._default_model_len = DEFAULT_MODEL_LEN
        self._compiled: CompiledModel | None = None

    # Facts about the device

    @classmethod
    def unavailable_reason(cls, device_options: Mapping[str, Any]) -> str | None:
        return choose_runtime(device_options).unavailable_reason()

    def select_device(self) -> torch.device:
        if self.group.size > 1:  # first, since TorchNeuron refuses to form a group once its runtime has started
            self._process_group = self.group.process_group(self._runtime.collective_backend)
        return self._runtime.device()

    def device_name(self) -> str:
        return self._runtime.name

    def free_memory(self) -> int:
        on_device = self._runtime.free_memory()
        return super().free_memory() if on_device is None else on_device

    @property
    def state_device(self) -> torch.device:
        return torch.device("cpu")

    def make_ops(self) -> Ops:
        return StaticOps(self.device, self.dtype, self._process_group)

    # Settings

    @property
    def max_model_len(self) -> int:
        return min(super().max_model_len, self.config.max_model_len or self._default_model_len)

    @property
    def block_size(self) -> int:
        """At least `max_model_len`. A draft's may be more, as it takes its target's."""
        size, length = self.config.block_size, self.max_model_len
        if size is not None and size < length:
            raise InvalidInputError(
                f"NeuronWorker keeps a sequence in one block, so block_size={size} cannot hold max_model_len={length}. "
                "Leave block_size unset. A draft takes its target's block size, so for a target with a paged cache, "
                "put the draft on a paged backend too"
            )
        return size or length

    @property
    def num_graphs(self) -> int:
        """How many graphs have been compiled."""
        return self._compiled.num_graphs if self._compiled else 0

    def pass_bytes(self, num_tokens: int) -> int:
        """The weights that are read for this many tokens of one sequence. Padding tokens choose experts too."""
        info, experts, total = self.describe(), self.spec.experts, 0.0
        (sizes,) = self._buckets().values()  # only an EAGLE head has more kinds of pass
        for shape, _ in sizes.plan([num_tokens], [num_tokens]):
            padded = shape.batch * shape.width
            share = padded * info.expert_share if experts and gathers(padded, experts.per_token, experts.count) else 1
            total += info.streamed_bytes + info.expert_bytes * (share - info.expert_share)
        return round(total)

    def _buckets(self) -> dict[PassKind, buckets.Buckets]:
        limits = self.max_num_seqs, self.max_num_batched_tokens, self.max_model_len
        return buckets_by_kind(
            self.spec, buckets.Buckets.choose(self.config.device_options, *limits), self.tree_columns > 0
        )

    # Starting and stopping

    def init_device(self, group: Group | None = None) -> None:
        super().init_device(group)
        self._shrink_defaults()

    def _shrink_defaults(self) -> None:
        """Halve an unset `max_num_seqs`, then an unset `max_model_len`, until the cache fits.

        This cannot wait for the engine to size the cache: the block size follows from `max_model_len`, and a draft
        adopts it before anything loads.
        """
        weights = self.describe().weight_bytes
        room = (self.free_memory() - weights) * self.config.gpu_memory_utilization * (1 - HEADROOM)
        if self._process_group:  # ranks must compile the same shapes
            room = self.group.all_gather(torch.tensor([room])).min().item()
        while self.max_num_seqs * self.get_cache_block_size_bytes() + self.step_bytes() > room:
            if self.config.max_num_seqs is None and self.max_num_seqs > 1:
                self.default_max_num_seqs = self.max_num_seqs // 2
            elif self.config.max_model_len is None and self.max_model_len > SHORTEST_DEFAULT_MODEL_LEN:
                self._default_model_len = max(self.max_model_len // 2, SHORTEST_DEFAULT_MODEL_LEN)
            else:
                break

    def load_model(self) -> None:
        if self.config.max_model_len is None and self.max_model_len < self.spec.max_positions:
            logger.warning(
                "max_model_len is %d, not the model's %d, since on Neuron every sequence reserves its whole context.",
                self.max_model_len,
                self.spec.max_positions,
            )
        super().load_model()

    def shutdown(self) -> None:
        self._compiled = None
        super().shutdown()

    # The cache

    def step_bytes(self) -> int:
        """The largest pass, the logits, blank embeddings and the scratch block. Slots and sampling are on the host."""
        spec, by_kind, block_bytes = self.shard.spec, self._buckets(), self.get_cache_block_size_bytes()
        feed_forward = Sizing(self.shard, self.dtype).feed_forward_values()
        per_token = 4 * (feed_forward + (8 + 2 * len(self.state_layers)) * spec.hidden_size)
        has_more_scores = spec.attention_softcap is not None or spec.attention_sinks
        per_entry, per_pair = 16 * spec.num_kv_heads * spec.head_dim, (12 + 8 * has_more_scores) * spec.num_heads
        largest = max(
            batch
            * (
                width * (per_token + 8 * kind.state_width)
                + attends(spec, kind) * context * (per_entry + width * per_pair)
            )
            + expert_bytes(spec, batch * width, self.dtype)
            for kind, sizes in by_kind.items()
            for batch, width, context in sizes.shapes()
        )
        if isinstance(spec, HeadSpec):  # compiling `share_kv` takes a stand-in for one layer of the target's cache
            largest = max(largest, (self.max_num_seqs + 2) * block_bytes // spec.num_layers)
        no_embeds = sum(token_counts(by_kind)) * (spec.hidden_size * self.dtype.itemsize + 1)
        return largest + 4 * logit_rows(self.max_num_seqs) * self.spec.vocab_size + no_embeds + block_bytes

    def determine_num_available_blocks(self) -> tuple[int, int]:
        budget, block_bytes = max(self.cache_budget(), 0), self.get_cache_block_size_bytes()
        needed = self.max_num_seqs if self.config.max_num_seqs else 1
        if budget < needed * block_bytes:
            raise InvalidInputError(
                f"the KV cache for max_num_seqs={needed} and max_model_len={self.max_model_len} needs "
                f"{needed * block_bytes:,} bytes, but {budget:,} are available on {self.device_name()}; lower either "
                "one, or raise gpu_memory_utilization"
            )
        return min(self.max_num_seqs, budget // block_bytes), 0

    def check_cache(self, num_gpu_blocks: int, num_cpu_blocks: int, reserved: int = 0) -> None:
        scratch = self.get_cache_block_size_bytes()
        super().check_cache(num_gpu_blocks, num_cpu_blocks, reserved + scratch)

    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        super().initialize_cache(num_gpu_blocks, num_cpu_blocks)
        self._compiled = None
        compiler: Compiler = (lambda graph: graph.forward) if self.config.enforce_eager else self._runtime.compile
        compiled = CompiledModel(self.decoder, self.caches, self._buckets(), logit_rows(self.max_num_seqs), compiler)
        compiled.warm_up(f"Compiling {self.config.model}", quiet=self.group.rank > 0)
        self._compiled = compiled

    # A step

    def forward(self, window: Window) -> Tensor:
        return self._ready().forward(window)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ready().logits(hidden)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._ready().move_kv(sources, destinations)

    def share_kv(self, target: ModelWorker, layers: Mapping[int, int], blocks: Tensor) -> None:
        for own, other in layers.items():
            self._ready().copy_blocks(target.caches[other], own, blocks)

    def _ready(self) -> CompiledModel:
        if self._compiled is None:
            raise RuntimeError("nothing is compiled: call initialize_cache() first, and nothing after shutdown()")
        return self._compiled
