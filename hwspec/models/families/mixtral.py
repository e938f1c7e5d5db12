"""Mixtral: Mistral with experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family
from hwspec.models.families.mixtures import read_experts, stacked_layout, with_experts
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec

_EXPERT = f"block_sparse_moe.experts.{roles.EXPERT}"


class Mixtral(Family):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    layout = Layout(
        renamed={
            roles.ROUTER: "block_sparse_moe.gate",
            roles.EXPERT_GATE: f"{_EXPERT}.w1",
            roles.EXPERT_UP: f"{_EXPERT}.w3",
            roles.EXPERT_DOWN: f"{_EXPERT}.w2",
        },
        alternatives=(stacked_layout(), Layout()),
    )

    def spec(self, config: Any) -> ModelSpec:
        spec = replace(super().spec(config), sliding_windows=(config.sliding_window,) * config.num_hidden_layers)
        return with_experts(spec, read_experts(config, "num_local_experts", "intermediate_size", renormalize=True))
