"""Granite: Llama with constant factors on its input, scores, branches and logits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import positive
from hwspec.models.families.llama import Llama
from hwspec.models.spec import ModelSpec


class Granite(Llama):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        return with_factors(super().spec(config), config)


def with_factors(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        spec,
        input_scale=positive(config, "embedding_multiplier"),
        attention_scale=positive(config, "attention_multiplier"),
        residual_scale=positive(config, "residual_multiplier"),
        logit_scale=1 / positive(config, "logits_scaling"),
    )
