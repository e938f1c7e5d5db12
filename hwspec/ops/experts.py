"""One layer's experts as the ops get them, and the parts of their arithmetic that any backend can use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Clamp:
    """The activation (up + 1) * gate * sigmoid(alpha * gate), with gate at most `limit` and up within +-`limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Gated MLPs, of which a router chooses `per_token` for each token. Their outputs are weighted and summed."""

    gate_up: Any  # from `Ops.stack_experts`; each expert's is [2 * width, hidden_size], with the gate first
    down: Any  # the same; each is [hidden_size, width]
    count: int
    per_token: int
    renormalize: bool  # whether the weights are a softmax over the chosen experts alone, and not over all
    clamp: Clamp | None = None  # in place of SiLU(gate) * up

    def route(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's float32 weights, and the experts that they belong to. Both are [T, per_token]."""
        logits = router_logits.float()
        best, chosen = logits.topk(self.per_token, dim=1)
        return best.softmax(dim=1) if self.renormalize else logits.softmax(dim=1).gather(1, chosen), chosen

    def activate(self, gate_up: Tensor) -> Tensor:
        """[..., 2 * width] to [..., width]."""
        gate, up = gate_up.chunk(2, dim=-1)
        if self.clamp is None:
            return functional.silu(gate) * up
        gate, up = gate.clamp(max=self.clamp.limit), up.clamp(-self.clamp.limit, self.clamp.limit)
        return (up + 1) * gate * torch.sigmoid(gate * self.clamp.alpha)
