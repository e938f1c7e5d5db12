"""Qwen1.5-MoE and Qwen2-MoE: experts in some or all layers, beside a shared one that every token passes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models.families.base import Family, windows_by_layer_type
from hwspec.models.families.mixtures import MAX_WIDTH, read_experts, size, stacked_layout, with_experts
from hwspec.models.layout import Layout
from hwspec.models.spec import MAX_LAYERS, ModelSpec


class Qwen2Moe(Family):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    layout = Layout(alternatives=(stacked_layout(),))

    def spec(self, config: Any) -> ModelSpec:
        spec = replace(super().spec(config), qkv_bias=config.qkv_bias, sliding_windows=windows_by_layer_type(config))
        experts = read_experts(config, "num_experts", "moe_intermediate_size", config.norm_topk_prob)
        shared_width = size(config, "shared_expert_intermediate_size", MAX_WIDTH)
        return with_experts(spec, replace(experts, shared_width=shared_width), dense_layers(config))


def dense_layers(config: Any) -> tuple[int, ...]:
    step, layers = size(config, "decoder_sparse_step", MAX_LAYERS), range(config.num_hidden_layers)
    return tuple(layer for layer in layers if layer in config.mlp_only_layers or (layer + 1) % step)
