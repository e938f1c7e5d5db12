"""The one place that turns options into workers and an executor."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hwspec import vllm_options
from hwspec.config import EngineConfig, SpeculationConfig, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.executor.base import BaseExecutor
from hwspec.executor.config import ExecutorConfig
from hwspec.executor.local import LocalExecutor
from hwspec.images.options import ImageConfig
from hwspec.models.weights.shard import Shard
from hwspec.options import refusal, refuse_unknown
from hwspec.spec_decode.pairing import implied_draft, make_draft_worker
from hwspec.spec_decode.proposers.public import HostProposer
from hwspec.spec_decode.worker import SpecDecodeWorker
from hwspec.text.conversations import check_parsers
from hwspec.workers.base import BaseWorker
from hwspec.workers.claims import check_worker
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.registry import choose_backend, load_backend

_OWN_OPTIONS = ("device", "speculative_config")
_DRAFT_OPTIONS = (
    "model",
    "revision",
    "load_format",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "model_impl",
    "device",
    "device_options",
)

logger = logging.getLogger(__name__)


def assemble(model: str, options: Mapping[str, Any]) -> tuple[BaseExecutor, EngineConfig]:
    """Check every option of `LLM`, and only then load anything."""
    options = vllm_options.without_no_ops(options, vllm_options.OF_LLM)
    known = [*WorkerConfig.names(), *EngineConfig.names(), *ExecutorConfig.names(), *_OWN_OPTIONS]
    known += ImageConfig.names()  # The caller has taken these out. They are here so that a typo gets its suggestion.
    for name in options:
        if name not in known and (outer := option_with_key(name)):
            raise InvalidInputError(f"{name!r} is a key of {outer}, not an option of LLM")
    refuse_unknown(options, known, "LLM")
    engine_config = EngineConfig(**_pick(options, EngineConfig.names()))
    check_parsers(engine_config)
    executor_config = ExecutorConfig(**_pick(options, ExecutorConfig.names()))
    config = WorkerConfig(model, **_pick(options, WorkerConfig.names()))
    device, speculative = options.get("device", "auto"), options.get("speculative_config")
    if executor_config.uses_ray:
        return _on_ray(config, device, speculative, executor_config), engine_config
    return LocalExecutor(with_speculation(choose_backend(device)(config), speculative)), engine_config


def option_with_key(name: str) -> str | None:
    """The option of `LLM` whose dict takes this key, which users may mistake for an option of its own."""
    if name in SpeculationConfig.names():
        return "speculative_config"
    return "device_options" if name in load_backend("cpu").device_option_names else None


def _on_ray(config: WorkerConfig, device: str, speculative: object, options: ExecutorConfig) -> BaseExecutor:
    import ray

    from hwspec.executor.ray.cluster import Connection, has_cluster
    from hwspec.executor.ray.executor import RayExecutor

    with ExitStack() as stack:
        # Without a cluster, Ray would have only this host's devices, so the choice is made without starting it.
        if device == "auto" and has_cluster():
            stack.enter_context(Connection())
            resources = ray.cluster_resources()
            device = next((name for name in ("cuda", "neuron") if load_backend(name).ray_resource in resources), "cpu")
            logger.info("device='auto' chose %s, by the Ray cluster's resources", device)
        target = choose_backend(device)(config)
        worker = with_speculation(target, speculative)
        # Check the configs first, so that a mistake in them is reported before time is spent on placing Ray actors.
        Shard(target.spec, 0, options.tensor_parallel_size)
        _ = target.max_model_len
        check_worker(target)
        if isinstance(worker, SpecDecodeWorker):
            worker.proposing_ranks(options.tensor_parallel_size)
        return RayExecutor(
            worker,
            tensor_parallel_size=options.tensor_parallel_size,
            step_timeout=options.step_timeout,
            placement_timeout=options.placement_timeout,
        )


def with_speculation(target: ModelWorker, options: object) -> BaseWorker:
    """The worker for `target` under a `speculative_config`, which may be None."""
    if options is None:
        return target
    if not isinstance(options, Mapping):
        raise refusal("speculative_config", "a dict such as {'model': ...} or {'method': 'ngram'}", options)
    options = vllm_options.without_no_ops(options, vllm_options.OF_SPECULATIVE_CONFIG)
    refuse_unknown(options, [*_DRAFT_OPTIONS, *SpeculationConfig.names()], "speculative_config")
    draft_options = _pick(options, _DRAFT_OPTIONS)
    draft = draft_options.pop("model", None)
    config = SpeculationConfig(**_pick(options, SpeculationConfig.names()))
    if draft is None:
        draft = implied_draft(target, config, **draft_options)
    elif not isinstance(draft, HostProposer):
        if draft == "ngram" or callable(draft):
            raise refusal(
                "the draft", "a model or an object with a propose method (for n-grams, set method='ngram')", draft
            )
        draft = make_draft_worker(target, draft, **draft_options)
    if draft_options and not isinstance(draft, ModelWorker):
        raise InvalidInputError(f"{next(iter(draft_options))!r} in speculative_config needs a draft model")
    return SpecDecodeWorker.create(target, draft, **_pick(options, SpeculationConfig.names()))


def _pick(options: Mapping[str, Any], names: list[str] | tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}
