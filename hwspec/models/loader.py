"""Taking a model's tensors into the form that a backend's ops compute with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hwspec.models import roles
from hwspec.models.layers import LayerSpec
from hwspec.models.spec import ModelSpec
from hwspec.ops.base import Heads, Norm, Ops

ReadTensor = Callable[[str], Tensor]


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
    gate_up: Any
    activation: str
    down: Any
    mlp_output_norm: Norm | None
    scale: float  # of each branch's output


@dataclass(frozen=True)
class TensorLoader:
    """Reads one matrix at a time, to keep memory low."""

    spec: ModelSpec  # this rank's
    ops: Ops
    read: ReadTensor

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.spec.tensor_shapes()

    def matrix(self, *parts: str, layer: int | None = None) -> Any:
        """The weights of these roles, one below the other, with their biases if they have any."""
        bias_names = [roles.bias(role, layer) for role in parts]
        biases = [self.read(name) for name in bias_names if name in self._shapes]
        weights = [self.read(roles.weight(role, layer)) for role in parts]
        return self.ops.joined_matrix(weights, torch.cat(biases) if biases else None)

    def norm(self, role: str, layer: int | None = None) -> Norm:
        return Norm(self.ops.vector(self.read(roles.weight(role, layer))), self.spec.norm_eps)

    def layers(self, max_positions: int) -> list[Layer]:
        layers = self.spec.layers
        ropes = dict.fromkeys(layer.mixer.rope for layer in layers)
        tables = {rope: rope.table(max_positions, self.spec.head_dim).to(self.ops.device) for rope in ropes}
        return [self._layer(index, layer, tables[layer.mixer.rope]) for index, layer in enumerate(layers)]

    def _layer(self, index: int, layer: LayerSpec, rotary: Tensor) -> Layer:
        spec, mixer = self.spec, layer.mixer

        def norm_if(is_present: bool, role: str) -> Norm | None:
            return self.norm(role, index) if is_present else None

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
            ),
            out=self.matrix(roles.OUT, layer=index),
            attention_output_norm=norm_if(layer.output_norms, roles.ATTENTION_OUTPUT_NORM),
            mlp_norm=norm_if(layer.input_norms, roles.MLP_NORM),
            gate_up=self.matrix(roles.GATE, roles.UP, layer=index),
            activation=layer.feed_forward.activation,
            down=self.matrix(roles.DOWN, layer=index),
            mlp_output_norm=norm_if(layer.output_norms, roles.MLP_OUTPUT_NORM),
            scale=layer.scale,
        )
