"""Qwen3: each attention head's query and key are normed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family, windows_by_layer_type
from hwspec.models.spec import ModelSpec


class Qwen3(Family):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        return replace(
            super().spec(config),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norms=True,
            sliding_windows=windows_by_layer_type(config),
        )
