"""OLMo 3: OLMo 2 with sliding windows in most layers, and a RoPE for each type of layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import windows_by_layer_type
from hwspec.models.families.olmo2 import Olmo2
from hwspec.models.spec import ModelSpec


class Olmo3(Olmo2):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), sliding_windows=windows_by_layer_type(config))
