"""The EAGLE-3 head in differentiable torch, unrolled over whole texts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hwspec.models.spec import ModelSpec

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Pack:
    """N entries of the EAGLE head's KV cache, from one text or from several laid end to end.

    Entry i pairs a token with the target's hidden states at the token before it.

    An entry attends to the earlier texts too. That imitates long prompts without the cost of prefilling them on the
    target.
    """

    token_ids: Tensor  # [N]
    embeddings: Tensor  # [N, H] of those tokens
    states: Tensor  # [N, 3 * H]
    finals: Tensor  # [N, H] the target's final hidden state at the token itself, which gives the logits to match
    written: Tensor  # [N] bool: the token is part of an answer, so drafts start from it
    shared_kv: tuple[Tensor, Tensor] | None  # [N, KV heads, head_dim] each: the target's, rotated, for the prompts


class Unrolled:
    """Drafts from many entries of a pack at once, with teacher forcing: the text's tokens replace the drafted ones.

    >>> drafts = Unrolled(weights, spec, pack)
    >>> first = drafts.step()            # a row for each of `drafts.entries`
    >>> second = drafts.step(keep=mask)  # the rows of `mask` go on from the head's own state
    """

    def __init__(self, weights: Weights, spec: ModelSpec, pack: Pack) -> None:
        self._weights, self._spec, self._pack = weights, spec, pack
        count, device = len(pack.token_ids), pack.token_ids.device
        self._rotary = spec.rotary_table(count).to(device)
        everything = torch.arange(count, device=device)
        x = functional.linear(pack.states * weights["state_scale"], weights["fc"])
        inputs = self._inputs(x, everything)
        self._keys, self._values = self._keys_and_values(inputs, everything)
        if pack.shared_kv:
            own = pack.written[:, None, None]
            self._keys = self._keys.where(own, pack.shared_kv[0])
            self._values = self._values.where(own, pack.shared_kv[1])
        self.entries = everything[pack.written]  # [rows] the entry whose token each row has just read
        self._x, self._first_inputs = x[self.entries], inputs[self.entries]
        self._visible = everything <= self.entries[:, None]

    def step(self, keep: Tensor | None = None) -> Tensor:
        """[rows, H]: the state that `lm_head` reads. Each call after the first needs `keep`, a bool for each row."""
        weights, spec = self._weights, self._spec
        if keep is None:
            inputs = self._first_inputs
        else:
            self.entries, self._x = self.entries[keep] + 1, self._x[keep]
            inputs = self._inputs(self._x, self.entries)
            keys, values = self._keys_and_values(inputs, self.entries)
            self._keys, self._values = torch.cat((self._keys, keys)), torch.cat((self._values, values))
            itself = torch.eye(len(keys), dtype=torch.bool, device=keys.device)
            self._visible = torch.cat((self._visible[keep], itself), dim=1)
        queries = rotate(self._heads(inputs, "q"), self._rotary[self.entries])
        q, k, v = (part.transpose(0, 1)[None] for part in (queries, self._keys, self._values))
        attended = functional.scaled_dot_product_attention(q, k, v, self._visible, enable_gqa=True)
        x = self._x + functional.linear(attended[0].transpose(0, 1).flatten(1), weights["o"])
        gate, up = functional.linear(self._norm(x, "mlp_norm"), weights["gate_up"]).split(spec.intermediate_size, 1)
        self._x = x + functional.linear(functional.silu(gate) * up, weights["down"])
        return self._norm(self._x, "norm") * weights["final_scale"]

    def _inputs(self, x: Tensor, entries: Tensor) -> Tensor:
        return torch.cat((self._norm(self._pack.embeddings[entries], "token_norm"), self._norm(x, "state_norm")), 1)

    def _keys_and_values(self, inputs: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._heads(inputs, "kv").chunk(2, dim=1)
        return rotate(keys, self._rotary[entries]), values

    def _heads(self, inputs: Tensor, name: str) -> Tensor:
        return functional.linear(inputs, self._weights[name]).unflatten(1, (-1, self._spec.head_dim))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[name], self._spec.norm_eps)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on [N, attention heads, head_dim], given each row's entry of the rotary table."""
    (low, high), (cos, sin) = x.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
