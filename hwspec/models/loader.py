"""Taking a model's tensors into the form that a backend's ops compute with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hwspec.models import roles
from hwspec.models.layers import ExpertsSpec, LayerSpec
from hwspec.models.spec import ModelSpec
from hwspec.ops.base import Heads, Norm, Ops
from hwspec.ops.experts import Experts
from hwspec.ops.packed import Weight, expanded

ReadTensor = Callable[[str], Weight]


@dataclass(frozen=True)
class Mixture:
    """One layer's experts, and what weighs them."""

    router: Any
    experts: Experts
    shared_router: Any  # None without a shared expert


@dataclass(frozen=True)
class Layer:
    """One layer's weights, in the order that they are used. Matrices are whatever `Ops.matrix` returned."""

    attention_norm: Norm | None
    qkv: Any
    full_width_norms: tuple[Norm, Norm] | None  # of the queries and of the keys
    rotary: Tensor  # [positions, head_dim] float32; layers with the same RoPE share one
    heads: Heads
    out: Any
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    gate_up: Any  # with `down`, the MLP or the shared expert; None in a layer that has only routed experts
    activation: str
    down: Any
    mlp_output_norm: Norm | None
    scale: float  # of each branch's output
    mixture: Mixture | None = None


@dataclass(frozen=True)
class TensorLoader:
    """Reads one matrix at a time, to keep memory low."""

    spec: ModelSpec  # this rank's
    ops: Ops
    read: ReadTensor

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.spec.tensor_shapes()

    @cached_property
    def _routers(self) -> TensorLoader:
        return replace(self, ops=self.ops.for_routers())

    def matrix(self, *parts: str, layer: int | None = None, expert: int | None = None) -> Any:
        """The weights of these roles, one below the other, with their biases if they have any."""
        bias_names = [roles.bias(role, layer, expert) for role in parts]
        biases = [expanded(self.read(name)) for name in bias_names if name in self._shapes]
        bias = torch.cat(biases) if biases else None
        weights = [self.read(roles.weight(role, layer, expert)) for role in parts]
        plain = [weight for weight in weights if isinstance(weight, Tensor)]
        if len(plain) < len(weights):
            return self.ops.packed_matrix(weights, bias)
        return self.ops.joined_matrix(plain, bias)

    def vector(self, role: str, layer: int | None = None) -> Tensor:
        return self.ops.vector(expanded(self.read(roles.weight(role, layer))))

    def norm(self, role: str, layer: int | None = None) -> Norm:
        return Norm(self.vector(role, layer), self.spec.norm_eps)

    def layers(self, max_positions: int) -> list[Layer]:
        layers = self.spec.layers
        ropes = dict.fromkeys(layer.mixer.rope for layer in layers)
        tables = {rope: rope.table(max_positions, self.spec.head_dim).to(self.ops.device) for rope in ropes}
        return [self._layer(index, layer, tables[layer.mixer.rope]) for index, layer in enumerate(layers)]

    def _layer(self, index: int, layer: LayerSpec, rotary: Tensor) -> Layer:
        spec, mixer = self.spec, layer.mixer

        def norm_if(is_present: bool, role: str) -> Norm | None:
            return self.norm(role, index) if is_present else None

        experts = layer.feed_forward if isinstance(layer.feed_forward, ExpertsSpec) else None
        gate_up, down = self._mlp(index, experts)
        full_width_norms = None
        if mixer.qk_norm == "full_width":
            full_width_norms = self.norm(roles.Q_NORM, index), self.norm(roles.K_NORM, index)
        return Layer(
            attention_norm=norm_if(layer.input_norms, roles.ATTENTION_NORM),
            qkv=self.matrix(roles.Q, roles.K, roles.V, layer=index),
            full_width_norms=full_width_norms,
            rotary=rotary,
            heads=Heads(
                spec.num_heads,
                spec.num_kv_heads,
                spec.head_dim,
                mixer.sliding_window,
                q_norm=norm_if(mixer.qk_norm == "head", roles.Q_NORM),
                k_norm=norm_if(mixer.qk_norm == "head", roles.K_NORM),
                scale=mixer.scale,
                softcap=mixer.softcap,
                sinks=self.vector(roles.SINKS, index) if mixer.sinks else None,
            ),
            out=self.matrix(roles.OUT, layer=index),
            attention_output_norm=norm_if(layer.output_norms, roles.ATTENTION_OUTPUT_NORM),
            mlp_norm=norm_if(layer.input_norms, roles.MLP_NORM),
            gate_up=gate_up,
            activation=spec.activation,
            down=down,
            mlp_output_norm=norm_if(layer.output_norms, roles.MLP_OUTPUT_NORM),
            scale=layer.scale,
            mixture=self._mixture(index, experts) if experts else None,
        )

    def _mlp(self, layer: int, experts: ExpertsSpec | None) -> tuple[Any, Any]:
        """The matrices that every token passes."""
        if experts is None:
            gate, up, down = roles.GATE, roles.UP, roles.DOWN
        elif experts.shared_width:
            gate, up, down = roles.SHARED_GATE, roles.SHARED_UP, roles.SHARED_DOWN
        else:
            return None, None
        return self.matrix(gate, up, layer=layer), self.matrix(down, layer=layer)

    def _mixture(self, layer: int, spec: ExpertsSpec) -> Mixture:
        def stacked(*parts: str) -> Any:
            return self.ops.stack_experts([self.matrix(*parts, layer=layer, expert=e) for e in range(spec.count)])

        return Mixture(
            router=self._routers.matrix(roles.ROUTER, layer=layer),
            experts=Experts(
                gate_up=stacked(roles.EXPERT_GATE, roles.EXPERT_UP),
                down=stacked(roles.EXPERT_DOWN),
                count=spec.count,
                per_token=spec.per_token,
                renormalize=spec.renormalize,
                clamp=spec.clamp,
            ),
            shared_router=self._routers.matrix(roles.SHARED_ROUTER, layer=layer) if spec.shared_width else None,
        )
