"""Phi-3, Phi-3.5 and Phi-4: fused matrices, and in some of them partial rotation and LongRoPE."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec


class Phi3(Family):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    partial_rotary = True
    layout = Layout(
        fused={"self_attn.qkv_proj": (roles.Q, roles.K, roles.V), "mlp.gate_up_proj": (roles.GATE, roles.UP)}
    )

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), sliding_windows=(config.sliding_window,) * config.num_hidden_layers)
