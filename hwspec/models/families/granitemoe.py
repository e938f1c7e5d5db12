"""GraniteMoe: Granite with experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family
from hwspec.models.families.granite import with_factors
from hwspec.models.families.mixtures import read_experts, stacked_layout, with_experts
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec


class GraniteMoe(Family):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    layout = Layout(
        renamed={roles.ROUTER: "block_sparse_moe.router.layer", roles.EXPERT_DOWN: "block_sparse_moe.output_linear"},
        fused={"block_sparse_moe.input_linear": (roles.EXPERT_GATE, roles.EXPERT_UP)},
        alternatives=(stacked_layout("block_sparse_moe", "router"),),
    )

    def spec(self, config: Any) -> ModelSpec:
        spec = replace(super().spec(config), qkv_bias=config.attention_bias, out_bias=config.attention_bias)
        experts = read_experts(config, "num_local_experts", "intermediate_size", renormalize=True)
        return with_experts(with_factors(spec, config), experts)
