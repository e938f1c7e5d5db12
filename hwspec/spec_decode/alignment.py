"""Fitting a drafter that reads hidden states to its target: an EAGLE head, an MTP head or a block drafter."""

from __future__ import annotations

from dataclasses import dataclass

from hwspec.config import MAX_MODEL_DEPTH, SpeculationConfig
from hwspec.errors import InvalidInputError
from hwspec.models.drafters.block.reading import read_block_spec
from hwspec.models.drafters.block.spec import BLOCK_METHODS, BlockSpec
from hwspec.models.drafters.eagle.layouts import read_head_spec
from hwspec.models.drafters.eagle.spec import HEAD_METHODS
from hwspec.models.drafters.mtp import read_mtp_spec
from hwspec.models.drafters.spec import HeadSpec
from hwspec.models.opening import read_model
from hwspec.models.spec import ModelSpec
from hwspec.workers.claims import runs_shared_decoder
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.static.worker import StaticShapeWorker


@dataclass(frozen=True)
class Alignment:
    """Where a head's cache entries stand, and where those of a prompt come from."""

    spec: HeadSpec
    shifted: bool  # whether the pair of token i and state i - 1 is entry i - 1, and not entry i
    shared_layers: dict[int, int]  # {head layer: the target layer whose KV it takes for the prompt}

    @property
    def block_rows(self) -> int:
        """0 unless it is a block drafter."""
        return self.spec.block_rows if isinstance(self.spec, BlockSpec) else 0

    @property
    def auto_depth(self) -> int:
        """The deepest draft of an automatic length."""
        return self.spec.max_depth if isinstance(self.spec, BlockSpec) else MAX_MODEL_DEPTH

    def check_workers(self, head: ModelWorker | None, target: ModelWorker) -> None:
        """What shows only once both have their device. `head` is None on a rank that does not hold it."""
        if target.max_num_batched_tokens < self.block_rows:
            raise InvalidInputError(
                f"max_num_batched_tokens={target.max_num_batched_tokens} is too few for this drafter, whose block of "
                f"{self.block_rows} rows runs in one pass"
            )
        if head and head.max_model_len < target.max_model_len:
            raise InvalidInputError(
                f"a {self.spec.noun} follows its target through the whole context; leave its max_model_len unset"
            )
        if head and self.shared_layers and _cache_kind(head) != _cache_kind(target):
            raise InvalidInputError(
                f"kv_sharing_mapping needs both caches alike, but the head's is {_cache_kind(head)} and the target's "
                f"{_cache_kind(target)}"
            )


def align_head(draft: ModelWorker | None, target: ModelWorker, config: SpeculationConfig) -> Alignment | None:
    """How the drafter in `draft` fits `target`, or None if it reads no hidden states."""
    spec = _read_spec(draft, target, config) if draft else None
    if draft and spec is None and config.method in (*HEAD_METHODS, *BLOCK_METHODS):
        needed = "a head" if config.method in HEAD_METHODS else "a block drafter"
        raise InvalidInputError(f"method={config.method!r} needs {needed}, but {draft.config.model!r} is not one")
    has_eagle_options = config.prefill_token_shift is not None or config.kv_sharing_mapping
    if has_eagle_options and (spec is None or isinstance(spec, BlockSpec)):
        raise InvalidInputError("prefill_token_shift and kv_sharing_mapping need an EAGLE head as the draft")
    if draft is None or spec is None:
        return None
    if config.model_method not in (None, spec.method):
        raise InvalidInputError(
            f"{draft.config.model!r} is a {spec.noun} for method={spec.method!r}, not {config.method!r}; "
            "leave method out"
        )
    for worker in (target, draft):
        if not worker.capabilities.hidden_states:
            raise InvalidInputError(
                f"{type(worker).__name__} does not support hidden states, which a {spec.noun} needs"
            )
    if isinstance(spec, BlockSpec):
        _check_block_drafter(spec, draft, config)
        return Alignment(spec, shifted=False, shared_layers={})
    shared = dict(spec.kv_sharing_mapping if config.kv_sharing_mapping is None else config.kv_sharing_mapping)
    if shared:
        _check_sharing(shared, spec, target.spec, config)
    return Alignment(spec, not shared and config.prefill_token_shift is not False, shared)


def _read_spec(draft: ModelWorker, target: ModelWorker, config: SpeculationConfig) -> HeadSpec | None:
    dummy, dummy_target = (worker.config.load_format == "dummy" for worker in (draft, target))
    block = read_block_spec(draft.source, target.spec, target.source, dummy=dummy, dummy_target=dummy_target)
    if config.model_method == "mtp" and not block:
        return read_mtp_spec(read_model(draft.source, draft.config.model_impl), draft.config.model, target.spec)
    return block or read_head_spec(
        draft.source, config.model_method, target.spec, target.source, dummy=dummy, dummy_target=dummy_target
    )


def _check_block_drafter(spec: BlockSpec, draft: ModelWorker, config: SpeculationConfig) -> None:
    name = draft.config.model
    if config.level_size > 1:
        raise InvalidInputError(f"{name!r} is a block drafter, which gives one chain, so topk must be 1")
    if isinstance(length := config.num_speculative_tokens, int) and length > spec.max_depth:
        raise InvalidInputError(
            f"num_speculative_tokens={length} is more than the {spec.max_depth} tokens that a block of {name!r} gives"
        )
    if spec.method == "dspark" and not runs_shared_decoder(draft):
        raise InvalidInputError(
            f"{type(draft).__name__} loads a model of its own, so it cannot run DSpark's Markov and confidence heads"
        )


def _check_sharing(shared: dict[int, int], head: HeadSpec, target: ModelSpec, config: SpeculationConfig) -> None:
    if config.prefill_token_shift:
        raise InvalidInputError("a head that shares KV (kv_sharing_mapping) needs prefill_token_shift=False")
    if sorted(shared) != list(range(head.num_layers)) or max(shared.values()) >= target.num_layers:
        raise InvalidInputError(
            f"kv_sharing_mapping must give each layer of the head (0 to {head.num_layers - 1}) a layer of the target "
            f"(0 to {target.num_layers - 1}), not {shared}"
        )
    if target.recurrence:
        raise InvalidInputError("kv_sharing_mapping does not work with a target that has recurrent layers")
    ours, theirs = head.layer_ropes, target.layer_ropes
    alike = {
        "number of KV heads": head.num_kv_heads == target.num_kv_heads,
        "head_dim": head.head_dim == target.head_dim,
        "RoPE": all(ours[own] == theirs[other] for own, other in shared.items()),
    }
    for what, is_alike in alike.items():
        if not is_alike:
            raise InvalidInputError(f"kv_sharing_mapping needs a head with the target's {what}, and this one differs")


def _cache_kind(worker: ModelWorker) -> str:
    stored = worker.config.kv_cache_dtype
    dtype = str(worker.dtype).removeprefix("torch.") if stored == "auto" else stored
    if isinstance(worker, StaticShapeWorker):  # these share their ops, but each has buffers of its own kind
        return f"{dtype} on {worker.device_name()}"
    return f"{dtype} on {worker.device} with {type(worker.ops).__name__}"
