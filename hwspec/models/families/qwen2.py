"""Qwen2 and Qwen2.5: queries, keys and values always have a bias."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family, windows_by_layer_type
from hwspec.models.spec import ModelSpec


class Qwen2(Family):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), qkv_bias=True, sliding_windows=windows_by_layer_type(config))
