"""OLMo 2: each branch norms its output and not its input, and queries and keys are normed over all heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec


class Olmo2(Family):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    layout = Layout(
        renamed={
            roles.ATTENTION_OUTPUT_NORM: "post_attention_layernorm",
            roles.MLP_OUTPUT_NORM: "post_feedforward_layernorm",
        }
    )

    def spec(self, config: Any) -> ModelSpec:
        return replace(
            super().spec(config),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            input_norms=False,
            output_norms=True,
            full_width_norms=True,
        )
