"""What the families with experts have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from hwspec.errors import InvalidInputError
from hwspec.models import roles
from hwspec.models.layers import ExpertsSpec
from hwspec.models.layout import Layout
from hwspec.models.spec import ModelSpec
from hwspec.options import is_integer, refusal

# Each is far above any published model.
MAX_EXPERTS = 2**12  # in a layer
MAX_ALL_EXPERTS = 2**17
MAX_WIDTH = 2**20


def stacked_layout(module: str = "mlp", router: str = "gate") -> Layout:
    """As transformers holds experts in memory, and as some tools save them: two tensors for all of a layer's."""
    gate_up, down = f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj"
    return Layout(
        renamed={roles.ROUTER: f"{module}.{router}", roles.EXPERT_DOWN: down},
        fused={gate_up: (roles.EXPERT_GATE, roles.EXPERT_UP)},
        bare=(gate_up, down),
    )


def read_experts(config: Any, count_field: str, width_field: str, renormalize: bool) -> ExpertsSpec:
    count = size(config, count_field, min(MAX_EXPERTS, MAX_ALL_EXPERTS // config.num_hidden_layers))
    per_token, width = size(config, "num_experts_per_tok", count), size(config, width_field, MAX_WIDTH)
    return ExpertsSpec(count=count, per_token=per_token, width=width, renormalize=renormalize)


def with_experts(spec: ModelSpec, experts: ExpertsSpec, dense_layers: tuple[int, ...] = ()) -> ModelSpec:
    if len(dense_layers) == spec.num_layers:
        return spec
    if spec.activation != "silu":
        raise InvalidInputError("hidden_act must be 'silu' in a model with experts")
    return replace(spec, experts=experts, dense_layers=dense_layers)


def size(config: Any, field: str, limit: int) -> int:
    if not (is_integer(value := getattr(config, field)) and 0 < value <= limit):
        raise refusal(field, f"a positive integer of at most {limit}", value)
    return int(value)
