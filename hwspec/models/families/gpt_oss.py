"""gpt-oss: experts with biases and a clamped activation, and a sink in each attention head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.models import roles
from hwspec.models.families.base import Family, positive, windows_by_layer_type
from hwspec.models.families.mixtures import read_experts
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec
from hwspec.ops.experts import Clamp

_GATE_UP, _DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


class GptOss(Family):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    layout = Layout(
        renamed={roles.ROUTER: "mlp.router", roles.EXPERT_DOWN: _DOWN},
        fused={_GATE_UP: (roles.EXPERT_GATE, roles.EXPERT_UP)},
        alternating=(_GATE_UP,),
        transposed=(_GATE_UP, _DOWN),
        bare=(_GATE_UP, _DOWN, roles.SINKS),
    )

    def spec(self, config: Any) -> ModelSpec:
        experts = read_experts(config, "num_local_experts", "intermediate_size", renormalize=True)
        clamp = Clamp(positive(config, "swiglu_alpha"), positive(config, "swiglu_limit"))
        return replace(
            super().spec(config),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            sliding_windows=windows_by_layer_type(config),
            activation="silu",  # transformers' model reads no `hidden_act`
            attention_sinks=True,
            experts=replace(experts, bias=True, clamp=clamp),
        )
