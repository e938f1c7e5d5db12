"""The one decoder: Llama, and the families that differ from it by biases, head norms or a sliding window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hwspec.models.spec import ModelSpec
from hwspec.models.weights.shard import Shard
from hwspec.ops.base import Heads, Norm, Ops
from hwspec.ops.group import Group
from hwspec.ops.window import Window

ReadTensor = Callable[[str], Tensor]


@dataclass(frozen=True)
class Layer:
    """One layer's weights. Matrices are whatever `Ops.matrix` returned."""

    attention_norm: Norm
    qkv: Any
    heads: Heads
    out: Any
    mlp_norm: Norm
    gate_up: Any
    down: Any


@dataclass(frozen=True)
class Loader:
    """Takes tensors into the form that `ops` computes with, one matrix at a time to keep memory low."""

    spec: ModelSpec  # this rank's
    ops: Ops
    read: ReadTensor

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.spec.tensor_shapes()

    def matrix(self, *names: str) -> Any:
        biases = [self.read(f"{name}.bias") for name in names if f"{name}.bias" in self._shapes]
        weights = [self.read(f"{name}.weight") for name in names]
        return self.ops.joined_matrix(weights, torch.cat(biases) if biases else None)

    def norm(self, name: str) -> Norm:
        return Norm(self.ops.vector(self.read(f"{name}.weight")), self.spec.norm_eps)

    def layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        head_norms = [self.norm(f"{attention}.{name}_norm") for name in "qk" if spec.head_norms]
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self.matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            heads=Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.sliding_windows[index], *head_norms),
            out=self.matrix(f"{attention}.o_proj"),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self.matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=self.matrix(f"{mlp}.down_proj"),
        )


class Decoder:
    """A causal language model. All arithmetic goes through `ops`, so a backend can record or compile a pass."""

    def __init__(
        self,
        spec: ModelSpec,
        ops: Ops,
        read: ReadTensor,
        max_positions: int,
        group: Group | None = None,
        state_layers: Sequence[int] = (),
    ) -> None:
        """Load this rank's part of each tensor through `read`."""
        self.spec, self.ops, self.group, self.state_layers = spec, ops, group or Group(), tuple(state_layers)
        shard = Shard(spec, self.group.rank, self.group.size)
        self._token_ids = shard.token_ids
        self.rotary = spec.rotary_table(max_positions).to(ops.device)
        self._load(Loader(shard.spec, ops, read))

    def new_caches(self, num_blocks: int, block_size: int) -> list[Tensor]:
        """An uninitialized KV cache for each layer."""
        return [self.ops.new_cache(num_blocks, block_size, layer.heads) for layer in self.layers]

    def forward(self, window: Window, caches: Sequence[Tensor]) -> Tensor:
        """Write the window's keys and values, and return each token's state after the final norm, followed by the
        input of each of `state_layers`: [T, hidden_size * (1 + len(state_layers))]."""
        ops, inputs = self.ops, {}
        x, residual = self._enter(self._embed(window), window)
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        for index, (layer, cache, next_norm) in enumerate(zip(self.layers, caches, next_norms, strict=True)):
            if index in self.state_layers:
                inputs[index] = ops.concat(residual)  # a copy, since the next sum may overwrite it
            q = ops.rotate_and_cache(ops.linear(x, layer.qkv), self.rotary, layer.heads, cache, window)
            if window.kv_only and index == len(self.layers) - 1:
                return q
            x = ops.linear(ops.attention(q, layer.heads, cache, window), layer.out)
            x, residual = ops.add_norm(self._sum_ranks(x), residual, layer.mlp_norm)
            x = ops.linear(ops.activation(ops.linear(x, layer.gate_up)), layer.down)
            x, residual = ops.add_norm(self._sum_ranks(x), residual, next_norm)
        x = self._leave(x, residual)
        return ops.concat(x, *(inputs[index] for index in self.state_layers)) if inputs else x

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden_size] to [N, vocab_size]."""
        return self._project(hidden, self.spec.vocab_size)

    def _load(self, load: Loader) -> None:
        vocabulary = replace(load, ops=self.ops.for_vocabulary())
        self.embedding = vocabulary.matrix("model.embed_tokens")
        self.head = self.embedding if self.spec.tied_embeddings else vocabulary.matrix("lm_head")
        self.layers = [load.layer(index) for index in range(self.spec.num_layers)]
        self.final_norm = load.norm("model.norm")

    def _embed(self, window: Window) -> Tensor:
        if self.group.size == 1:
            x = self.ops.embed(self.embedding, window)
        else:
            x = self._sum_ranks(self.ops.embed_part(self.embedding, window, self._token_ids))
        return x if window.embeds is None else self.ops.given_embeds(x, window)

    def _enter(self, embedded: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        """What the first layer's attention reads, and its residual."""
        return self.ops.norm(embedded, self.layers[0].attention_norm), embedded

    def _leave(self, normed: Tensor, residual: Tensor) -> Tensor:
        """The state to return, given the last layer's output after the final norm and before it."""
        return normed

    def _project(self, hidden: Tensor, width: int) -> Tensor:
        logits = self.ops.linear(hidden, self.head)
        return logits if self.group.size == 1 else self.ops.all_gather(logits, self.group)[:, :width]

    def _sum_ranks(self, x: Tensor) -> Tensor:
        return x if self.group.size == 1 else self.ops.all_reduce(x, self.group)
