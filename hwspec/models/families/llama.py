"""Llama 2 and 3, and the many models that share their code, such as SmolLM2."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family
from hwspec.models.spec import ModelSpec


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        biased = config.attention_bias
        return replace(super().spec(config), qkv_bias=biased, out_bias=biased, mlp_bias=config.mlp_bias)
