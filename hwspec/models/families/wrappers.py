"""What the families share that put an image encoder before another family's language model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models.families.registry import all_families
from hwspec.models.spec import ModelSpec


def inner_config(config: Any) -> Any:
    """The language model's config, with the fields that the whole model decides."""
    text = config.text_config
    text.tie_word_embeddings = bool(config.tie_word_embeddings)
    text.dtype = config.dtype or text.dtype
    text.eos_token_id = getattr(config, "eos_token_id", None) or getattr(text, "eos_token_id", None)
    return text


def inner_spec(config: Any, model_type: str, prefixes: Mapping[str, str]) -> ModelSpec:
    """The spec of a language model that is stored under `prefixes`, as in `Layout`, in a model of `model_type`."""
    family = all_families().get(config.model_type)
    if family is None or hasattr(config, "text_config"):
        raise InvalidInputError(f"the model_type of its text_config, {config.model_type!r}, is not supported")
    spec = family.spec(config)
    # The whole model has an `lm_head` of its own, and leaves the logits as that gives them.
    layout = replace(spec.layout, prefixes=prefixes)
    return replace(spec, model_type=model_type, layout=layout, logit_scale=1.0, logit_softcap=None)
