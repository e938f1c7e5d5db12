"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family
from hwspec.models.families.mixtures import read_experts, stacked_layout, with_experts
from hwspec.models.families.qwen2_moe import dense_layers
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    layout = Layout(alternatives=(stacked_layout(),))

    def spec(self, config: Any) -> ModelSpec:
        spec = replace(
            super().spec(config),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norms=True,
            sliding_windows=(config.sliding_window,) * config.num_hidden_layers,
        )
        experts = read_experts(config, "num_experts", "moe_intermediate_size", config.norm_topk_prob)
        return with_experts(spec, experts, dense_layers(config))
