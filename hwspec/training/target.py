"""What training needs to know of the target, apart from running it."""

from __future__ import annotations

import hashlib
from functools import cached_property

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.drafters.eagle.spec import default_state_layers
from hwspec.models.spec import complete_config
from hwspec.ops.base import Heads, Norm, Ops
from hwspec.options import refusal
from hwspec.source import read_json
from hwspec.workers.model_worker import ModelWorker


class Target:
    """The target's shape and the few weights that a head borrows. They outlive the worker's own copy."""

    def __init__(self, worker: ModelWorker, shared_layer: int | None) -> None:
        if not worker.capabilities.hidden_states:
            raise InvalidInputError(f"{type(worker).__name__} cannot return hidden states; train on another device")
        worker.init_device()
        self._read = worker.open_weights()
        self.name, self.spec, self.shared_layer = worker.config.model, worker.spec, shared_layer
        self.device = worker.state_device  # the host, for a device with static shapes
        self.config = complete_config(read_json(worker.source.fetch("config.json") / "config.json"))
        if shared_layer is not None and shared_layer >= self.spec.num_layers:
            raise refusal("kv_sharing_layer", f"a layer from 0 to {self.spec.num_layers - 1}", shared_layer)
        self.state_layers = default_state_layers(self.spec.num_layers)
        self.recorded_layers = self.state_layers + (() if shared_layer is None else (shared_layer,))

    @cached_property
    def fingerprint(self) -> str:
        """Tells this model from others and from its own fine-tunes, wherever its files are. Stored runs hold it."""
        digest, last = hashlib.sha256(), self.spec.num_layers - 1
        for name in ("model.norm", "model.layers.0.self_attn.v_proj", f"model.layers.{last}.mlp.down_proj"):
            digest.update(self._read(f"{name}.weight").float().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def embedding(self) -> Tensor:
        """[V, H] in the checkpoint's dtype."""
        return self._read("model.embed_tokens.weight").to(self.device)

    @cached_property
    def lm_head(self) -> Tensor:
        """[V, H] in the checkpoint's dtype."""
        return self.embedding if self.spec.tied_embeddings else self._read("lm_head.weight").to(self.device)

    def shared_kv(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The rotated keys and the values that the shared layer makes of its [N, H] inputs at positions 0 to N - 1."""
        ops, norm, projections, heads = self._shared_attention
        x = ops.norm(inputs, norm)
        qkv = torch.cat([ops.linear(x, matrix) for matrix in projections], dim=1)
        return ops.split_and_rotate(qkv, self.spec.rotary_table(len(inputs)).to(self.device), heads)[1:]

    @cached_property
    def _shared_attention(self) -> tuple[Ops, Norm, list[object], Heads]:
        spec, ops, prefix = self.spec, Ops(self.device, torch.float32), f"model.layers.{self.shared_layer}"

        def norm(name: str) -> Norm:
            return Norm(ops.vector(self._read(f"{prefix}.{name}.weight")), spec.norm_eps)

        names = [f"{prefix}.self_attn.{letter}_proj" for letter in "kv"]
        projections = [
            ops.matrix(self._read(f"{name}.weight"), self._read(f"{name}.bias") if spec.qkv_bias else None)
            for name in names
        ]
        heads = Heads(0, spec.num_kv_heads, spec.head_dim, k_norm=norm("self_attn.k_norm") if spec.head_norms else None)
        return ops, norm("input_layernorm"), projections, heads
