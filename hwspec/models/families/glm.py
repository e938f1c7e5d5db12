"""GLM-4: half of each attention head rotates, in interleaved pairs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec


class Glm(Family):
    model_type = "glm"
    architecture = "GlmForCausalLM"
    partial_rotary = True
    layout = Layout(fused={"mlp.gate_up_proj": (roles.GATE, roles.UP)}, interleaved_rope=True)

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), qkv_bias=config.attention_bias)


class Glm4(Glm):
    """GLM-4-0414 and GLM-Z1 also norm each branch's output."""

    model_type = "glm4"
    architecture = "Glm4ForCausalLM"
    layout = replace(
        Glm.layout,
        renamed={roles.ATTENTION_OUTPUT_NORM: "post_self_attn_layernorm", roles.MLP_OUTPUT_NORM: "post_mlp_layernorm"},
    )

    def spec(self, config: Any) -> ModelSpec:
        return replace(super().spec(config), output_norms=True)
