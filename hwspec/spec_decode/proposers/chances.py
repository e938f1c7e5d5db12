"""How likely the target is to choose a token, as the draft sees it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.noise import gumbel
from hwspec.sampling.sampler import Rows, Sampler, Stage

# The target accepts a token more often than an unsure draft predicts. On the benchmark's models, acceptance against the
# draft's probability is a line with this intercept.
LEAST_AGREEMENT = 0.15
# Tokens this far below the chosen one have next to no probability, even together.
NEGLIGIBLE_NATS = 10


class Choices:
    """The tokens that the target may choose at one place, as the draft sees them. Only for slots on the host.

    This runs between two passes, when the CPU's caches have lost all code and data. So it looks at the few tokens
    that matter, with few calls.
    """

    def __init__(self, sampler: Sampler, scores: Tensor, rows: Rows, index: int, chosen: int) -> None:
        """For row `index` of the scores, in which the draft chose the token `chosen`."""
        row = scores.numpy()[index]
        self._tokens = (row >= row[chosen] - NEGLIGIBLE_NATS).nonzero()[0]
        near = row[self._tokens]
        self._weights = self._favoured = np.exp(near - near.max(), dtype=np.float64)
        if Stage.NOISE in rows.stages:  # Noise that favours a token here favours it in the target too.
            noise = _noise(sampler, rows[index : index + 1], torch.from_numpy(self._tokens)[None])
            self._favoured = self._weights * np.exp(np.asarray(noise)[0])
        self._weight_left = float(self._weights.sum())
        self.confidence = LEAST_AGREEMENT + (1 - LEAST_AGREEMENT) * self._take(int(self._tokens.searchsorted(chosen)))

    def runners_up(self) -> Iterator[tuple[int, float]]:
        """The other tokens from the likeliest on, each with the chance that it is chosen if none before it is."""
        for _ in range(len(self._tokens) - 1):
            place = int(self._favoured.argmax())
            yield int(self._tokens[place]), self._take(place)

    def _take(self, place: int) -> float:
        """Remove a token, and return its share of those that were left."""
        own = float(self._favoured[place])
        self._weight_left = max(self._weight_left - float(self._weights[place]), 0)
        self._favoured[place] = -1
        return own / (own + self._weight_left) if own > 0 else 0.0


def likely_children(sampler: Sampler, scores: Tensor, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
    """[N, count] each: the tokens that the target most likely picks, and the log of that chance as the draft sees it.

    The target's noise is known, so these are the best tokens with noise added. The first is what a chain would
    propose. Where the filters leave too few tokens, the chance is -inf.
    """
    left, picks, values = scores.clone(), [], []
    for _ in range(count):
        token = sampler.sample(left, rows)[:, None]
        picks.append(token.clamp(min=0))
        values.append(left.gather(1, picks[-1]).masked_fill(token < 0, -torch.inf))
        left.scatter_(1, picks[-1], -torch.inf)
    tokens = torch.cat(picks, dim=1)
    value = torch.cat(values, dim=1) + _noise(sampler, rows, tokens)
    total = torch.cat((value, left), dim=1).log_softmax(dim=1)[:, :count]
    return tokens, total.nan_to_num(nan=-torch.inf, neginf=-torch.inf)


def _noise(sampler: Sampler, rows: Rows, tokens: Tensor) -> Tensor | float:
    if Stage.NOISE not in rows.stages:
        return 0.0
    return gumbel(sampler.seeds(rows, 0), rows.positions, tokens) * sampler.noisy(rows)[:, None]
