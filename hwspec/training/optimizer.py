"""Adam in the eigenbasis of each matrix's inputs: a one-sided, block-diagonal form of SOAP (Vyas et al., 2024).

A few directions dominate embeddings and hidden states. Plain Adam spends most of a short run on those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

MAX_BLOCK = 1024
_MEAN_DECAY, _SQUARE_DECAY, _COVARIANCE_DECAY = 0.9, 0.98, 0.9
_COVARIANCE_STEPS, _BASIS_STEPS = 4, 24


class RotatedAdam:
    """Updates `weights` in place from their gradients. `state` holds all that it remembers, as named tensors."""

    def __init__(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None) -> None:
        self._weights = weights
        width = math.gcd(*(weight.shape[1] for weight in weights.values() if weight.dim() == 2))
        self._block = next(size for size in range(min(width, MAX_BLOCK), 0, -1) if width % size == 0)
        self.state = dict(state or {})
        for name, weight in weights.items() if state is None else ():
            blocks = self._blocks(weight.detach())
            self.state |= {f"{name}.{moment}": blocks.new_zeros(blocks.shape) for moment in ("mean", "square")}
            if weight.dim() == 2:
                identity = torch.eye(self._block, device=weight.device).repeat(len(blocks), 1, 1)
                self.state |= {f"{name}.basis": identity, f"{name}.covariance": torch.zeros_like(identity)}

    @torch.no_grad()
    def step(self, number: int, rate: float, weight_decay: float) -> None:
        """Take step `number`, counted from 1, and clear the gradients."""
        for name, weight in self._weights.items():
            assert weight.grad is not None
            gradient, weight.grad = self._blocks(weight.grad), None
            if weight.dim() == 2:
                self._update_basis(name, gradient, number)
                gradient = gradient @ self.state[f"{name}.basis"]
            mean = self.state[f"{name}.mean"].lerp_(gradient, 1 - _MEAN_DECAY)
            square = self.state[f"{name}.square"].lerp_(gradient.square_(), 1 - _SQUARE_DECAY)
            update = mean / square.sqrt().add_(1e-12)
            if weight.dim() == 2:
                update = update @ self.state[f"{name}.basis"].mT
                weight.mul_(1 - rate * weight_decay)
            unbiased = (1 - _SQUARE_DECAY**number) ** 0.5 / (1 - _MEAN_DECAY**number)
            self._blocks(weight).sub_(update, alpha=rate * unbiased)

    def _update_basis(self, name: str, gradient: Tensor, number: int) -> None:
        """Track the inputs' covariance, and now and then move the moments to its new eigenbasis."""
        state, early = self.state, number in (1, 2, 4, 8)
        if early or number % _COVARIANCE_STEPS == 0:
            state[f"{name}.covariance"].baddbmm_(gradient.mT, gradient, beta=_COVARIANCE_DECAY)
        if early or number % _BASIS_STEPS == 0:
            basis = torch.linalg.eigh(state[f"{name}.covariance"]).eigenvectors.contiguous()
            turn = state[f"{name}.basis"].mT @ basis
            state[f"{name}.mean"] = state[f"{name}.mean"] @ turn
            state[f"{name}.square"] = state[f"{name}.square"] @ turn.square()
            state[f"{name}.basis"] = basis

    def _blocks(self, tensor: Tensor) -> Tensor:
        """A view of a matrix as [blocks, outputs, inputs of a block]."""
        return tensor.unflatten(1, (-1, self._block)).transpose(0, 1) if tensor.dim() == 2 else tensor
