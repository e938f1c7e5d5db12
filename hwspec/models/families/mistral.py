"""Mistral: every layer has the sliding window, if there is one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family
from hwspec.models.spec import ModelSpec


class Mistral(Family):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), sliding_windows=(config.sliding_window,) * config.num_hidden_layers)
