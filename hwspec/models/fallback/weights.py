"""transformers' model, with a checkpoint's weights in it."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.fallback.config import make_config
from hwspec.models.fallback.interface import EAGER
from hwspec.models.fallback.spec import FallbackSpec
from hwspec.models.fallback.trial import empty_model
from hwspec.models.weights.checkpoint import DummyCheckpoint, Weights
from hwspec.models.weights.extras import harmless_extras
from hwspec.models.weights.files import FLOATS
from hwspec.models.weights.tensors import Tensors
from hwspec.ops.packed import expanded

# Masks that earlier versions of transformers saved with each attention layer.
_SAVED_MASK = re.compile(r".*\.(attn|attention)\.(bias|masked_bias|causal_mask)")
# Loading changes settings of the whole process. Two loads at once would each restore what the other had set.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class _Unread:
    """transformers indexes each tensor when it needs it, as it does those of an open safetensors file."""

    weights: Weights
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return expanded(self.weights.read(self.name))[index]


def load_model(spec: FallbackSpec, checkpoint: Tensors, dtype: torch.dtype) -> Any:
    """The model on the host. A tensor that is missing, left over or of another shape is refused."""
    for name, entry in checkpoint.entries.items():
        if name.endswith(".weight") and entry.dtype not in FLOATS:
            raise InvalidInputError(f"{entry.file}: tensor {name!r} is {entry.dtype}, and not of a float type")
    try:
        model, report = _from_weights(spec, checkpoint, checkpoint.entries, dtype)
    except RuntimeError as error:  # as when it cannot stack a layer's experts
        raise InvalidInputError(f"checkpoint {checkpoint.name!r} does not fit its config.json: {error}") from error
    _check_report(report, checkpoint, spec)
    return model


def dummy_model(spec: FallbackSpec, dtype: torch.dtype) -> Any:
    """The model with random weights. transformers fills in the few that are no vector or matrix."""
    return _from_weights(spec, DummyCheckpoint(spec), [name for name, shape in spec.shapes.items() if shape], dtype)[0]


def _from_weights(
    spec: FallbackSpec, weights: Weights, names: Iterable[str], dtype: torch.dtype
) -> tuple[Any, Mapping[str, Any]]:
    """transformers renames, joins and ties the tensors, since it knows every form in which it has saved them."""
    empty = empty_model(make_config(spec.model_type, spec.config_fields))
    with _LOADING, _quietly():
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict={name: _Unread(weights, name) for name in names},
            dtype=dtype,
            attn_implementation=EAGER,
            experts_implementation=EAGER,
            use_kernels=False,  # they are code from the Hub
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
    return model.requires_grad_(False), report


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep transformers' progress bar and its report out of pipes and logs. Errors say what the report would."""
    from transformers.utils.logging import set_tqdm_hook

    reports: list[str] = []

    def is_shown(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            reports.append(record.getMessage())
        return not is_report

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_shown)
    hook = set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    except RuntimeError as error:  # Its message may only point to the report.
        if failed := re.search(r"^(\S+) +\|.*CONVERSION", "".join(reports), re.MULTILINE):
            raise RuntimeError(f"the parts of {failed[1]!r} are missing, or differ in shape") from error
        raise
    finally:
        set_tqdm_hook(hook)
        logger.removeFilter(is_shown)


def _check_report(report: Mapping[str, Collection[Any]], checkpoint: Tensors, spec: FallbackSpec) -> None:
    title = f"checkpoint {checkpoint.name!r}"
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise InvalidInputError(f"{title}: {name!r} has shape {tuple(stored)}; config.json implies {tuple(implied)}")
    if report["missing_keys"]:
        raise InvalidInputError(f"{title} has no tensor {min(report['missing_keys'])!r}")
    extras = {name for name in report["unexpected_keys"] if not _SAVED_MASK.fullmatch(name)}
    extras = {name for name in extras if not checkpoint.is_idle_bias(name)}
    if unused := extras - harmless_extras(extras, spec.num_layers, spec.config_fields.get("num_nextn_predict_layers")):
        raise InvalidInputError(f"{title} has the tensor {min(unused)!r}, which the model in config.json would not use")
