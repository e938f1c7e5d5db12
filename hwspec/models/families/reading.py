"""From a checkpoint's `config.json` to its `ModelSpec`."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.families.base import Family
from hwspec.models.families.registry import find_family
from hwspec.models.spec import MAX_LAYERS, ModelSpec
from hwspec.options import is_integer, refusal
from hwspec.source import read_json

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "max_position_embeddings",
    "num_hidden_layers",
    "num_key_value_heads",
    "head_dim",
)
_FACTORS = (
    "embedding_scale",
    "input_scale",
    "attention_scale",
    "residual_scale",
    "logit_scale",
    "attention_softcap",
    "logit_softcap",
)


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the checkpoint in `folder`. Whatever the decoder would compute wrongly is refused."""
    raw = read_json(folder / "config.json")
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else {}
    return parse_spec(raw, generation, folder / "config.json")


def parse_spec(raw: dict[str, Any], generation: dict[str, Any], path: Path) -> ModelSpec:
    """The spec for the contents of the config at `path`, and of the generation config beside it."""
    try:
        config = complete_config(raw)
        spec = _checked_spec(find_family(raw), config)
        eos = {*_as_list(config.eos_token_id), *_as_list(generation.get("eos_token_id"))}
        return replace(spec, eos_token_ids=tuple(sorted(token for token in eos if 0 <= token < spec.vocab_size)))
    except Exception as error:  # transformers reports a bad field with exceptions of many kinds
        raise InvalidInputError(f"{path}: {' '.join(str(error).split())}") from error


def complete_config(raw: dict[str, Any]) -> Any:
    """The language model's config, after transformers has supplied defaults and settled the spellings of RoPE."""
    from transformers import AutoConfig

    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    if "eagle" in str(name).lower() or raw.get("draft_vocab_size"):
        raise InvalidInputError("this is an EAGLE head; give it as the model of speculative_config, beside its target")
    family = find_family(raw)
    for section in (raw, raw.get("text_config") or {}):
        _check_section(section)
    fields = {key: copy.deepcopy(value) for key, value in raw.items() if key != "model_type"}  # it edits nested ones
    return family.text_config(AutoConfig.for_model(family.model_type, **fields))


def _check_section(raw: dict[str, Any]) -> None:
    """This comes before transformers, which would build a list for a billion layers."""
    if raw.get("quantization_config"):
        raise InvalidInputError("pre-quantized checkpoints are not supported; use the 16-bit one")
    for size in _SIZES:
        if raw.get(size) is not None and not (is_integer(raw[size]) and raw[size] > 0):
            raise refusal(size, "a positive integer", raw[size])
    if (raw.get("num_hidden_layers") or 0) > MAX_LAYERS:
        raise refusal("num_hidden_layers", f"at most {MAX_LAYERS}", raw["num_hidden_layers"])


def _checked_spec(family: Family, config: Any) -> ModelSpec:
    try:
        spec = family.spec(config)
        _check_values(spec, config.num_hidden_layers)
    except (AttributeError, KeyError, TypeError) as error:  # The fault may be the config's, or a new family's own.
        raise InvalidInputError(f"{type(family).__module__} failed to read it: {error!r}") from error
    return spec


def _check_values(spec: ModelSpec, num_layers: int) -> None:
    if spec.num_layers != num_layers:
        raise refusal("sliding_windows", f"one entry for each of the {num_layers} layers", spec.sliding_windows)
    for name in _FACTORS:
        value = getattr(spec, name)
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise refusal(f"the model's {name}", "a positive number", value)
    for window in spec.sliding_windows:
        if window is not None and not (is_integer(window) and window > 0):
            raise refusal("sliding_window", "a positive integer", window)


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else ids
