"""Fitting a draft model to its target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.config import SpeculationConfig, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.models.weights.shard import why_indivisible
from hwspec.text.tokenizer import TokenList, list_tokens, share_tokenizer_file
from hwspec.workers.info import WorkerInfo
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.registry import choose_backend

MAX_PADDING_ROWS = 1024  # trainers round a vocabulary up to a multiple of some power of two, seldom a larger one
_NO_PAIR = "With another vocabulary the pair cannot work; choose a draft from the target's family"
_SHARED_LIMITS = ("block_size", "max_num_seqs", "max_num_batched_tokens")


def make_draft_worker(
    target: ModelWorker, model: str, device: str | None = None, quantization: str | None = "auto", **options: Any
) -> ModelWorker:
    """A worker for `model` with the target's settings, but for `options`, which are those of a `WorkerConfig`."""
    backend = type(target) if device is None else choose_backend(device)
    inherited = (
        "download_dir",
        "skip_tokenizer_init",
        "dtype",
        "load_format",
        "gpu_memory_utilization",
        "enforce_eager",
    )
    settings = {name: getattr(target.config, name) for name in inherited}
    if backend is type(target):
        settings["device_options"] = target.config.device_options
    if options.get("kv_cache_dtype") is None and target.config.kv_cache_dtype in backend.kv_cache_dtypes:
        options["kv_cache_dtype"] = target.config.kv_cache_dtype
    settings["quantization"] = backend.draft_quantization() if quantization == "auto" else quantization
    return backend(WorkerConfig(model, **settings | options))


def implied_draft(target: ModelWorker, config: SpeculationConfig, **options: Any) -> ModelWorker | None:
    """The draft worker when no model is named. Only MTP has one, for the head in the target's own checkpoint."""
    if config.model_method != "mtp":
        return None
    own = {"revision": target.config.revision, "model_impl": target.config.model_impl}
    return make_draft_worker(target, target.config.model, **own | options)


def draft_ranks(draft: ModelWorker, target: ModelWorker, size: int, asked: int | None) -> int:
    """How many of the target's `size` ranks hold the draft: all of them, or rank 0 alone."""
    if asked not in (None, 1, size):
        raise InvalidInputError(f"draft_tensor_parallel_size must be 1 or the target's {size}, not {asked}")
    if 1 in (asked, size):
        return 1
    elsewhere = draft.ray_resource != target.ray_resource
    obstacle = "it is on another device" if elsewhere else why_indivisible(draft.spec, size)
    if obstacle and asked:
        raise InvalidInputError(f"draft_tensor_parallel_size must be 1 for {draft.config.model!r}: {obstacle}")
    return 1 if obstacle else size


def adopt_limits(draft: ModelWorker, target: WorkerInfo) -> None:
    """Give the draft the target's block size and batch limits, so that one block table and one batch serve both."""
    shared = {name: getattr(target, name) for name in _SHARED_LIMITS}
    draft.config = replace(
        draft.config,
        max_model_len=min(draft.config.max_model_len or draft.spec.max_positions, target.max_model_len),
        cpu_kvcache_space=draft.config.cpu_kvcache_space or target.config.cpu_kvcache_space,
        swap_space=target.config.swap_space,
        max_num_snapshots=target.config.max_num_snapshots,
        **shared,
    )
    adopted = draft.describe()
    for name, value in shared.items():
        if getattr(adopted, name) != value:
            raise InvalidInputError(
                f"the draft on {type(draft).__name__} needs {name}={getattr(adopted, name)} and cannot adopt the "
                f"target's {value}; put the draft on a backend with a paged cache"
            )


def compare_tokenizers(draft: WorkerInfo, target: WorkerInfo) -> bool:
    """Refuse a draft whose ordinary tokens differ from the target's: it would run, and almost never be accepted.

    Returns False if there was nothing to compare, since one of the two has no tokenizer.
    """
    if draft.config.skip_tokenizer_init or target.config.skip_tokenizer_init:
        return False
    if share_tokenizer_file(draft.config, target.config):
        return True
    if (ours := list_tokens(target.config)) is None or (theirs := list_tokens(draft.config)) is None:
        return False
    special = ours.added | theirs.added
    wanted, found = _ordinary_tokens(ours, special), _ordinary_tokens(theirs, special)
    if wanted != found:
        index = min(index for index in wanted.keys() | found.keys() if wanted.get(index) != found.get(index))
        raise InvalidInputError(
            f"the draft {draft.config.model!r} has another tokenizer than the target: token {index} is "
            f"{found.get(index)!r}, not {wanted.get(index)!r}. {_NO_PAIR}"
        )
    return True


def compare_vocabulary_sizes(draft: WorkerInfo, target: WorkerInfo) -> None:
    """Refuse what configs alone can show of another vocabulary. Models of one tokenizer differ only by padding."""
    smaller, larger = sorted((draft.vocab_size, target.vocab_size))
    if larger - smaller > min(MAX_PADDING_ROWS, smaller // 2):
        raise InvalidInputError(
            f"the draft {draft.config.model!r} has vocab_size {draft.vocab_size:,} and the target "
            f"{target.vocab_size:,}, which is more than padding explains. {_NO_PAIR}"
        )


def _ordinary_tokens(tokens: TokenList, special: set[int]) -> dict[int, str]:
    return {index: token for index, token in tokens.texts.items() if index not in special}
