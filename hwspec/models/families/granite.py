"""Granite: Llama with constant factors on its input, scores, branches and logits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.llama import Llama
from hwspec.models.spec import ModelSpec
from hwspec.options import refusal


class Granite(Llama):
    model_type = "granite"
    architecture = "GraniteForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        if config.logits_scaling <= 0:
            raise refusal("logits_scaling", "positive", config.logits_scaling)
        return replace(
            super().spec(config),
            input_scale=config.embedding_multiplier,
            attention_scale=config.attention_multiplier,
            residual_scale=config.residual_multiplier,
            logit_scale=1 / config.logits_scaling,
        )
