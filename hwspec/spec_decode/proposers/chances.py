"""How likely the target is to choose a token, as the draft sees it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from hwspec.ops.noise import gumbel
from hwspec.sampling.sampler import Rows, Sampler, Stage

# The target accepts a token more often than an unsure draft predicts. On the benchmark's models, acceptance against the
# draft's probability is a line with this intercept.
LEAST_AGREEMENT = 0.15
_TINY = 1e-30


class RankedChoices:
    """Goes down the tokens of N rows of scores on the host, from the one that the draft chose to less likely ones.

    >>> choices = RankedChoices(sampler, scores, rows, chosen)
    >>> first_chance = choices.confidence()
    >>> second, share = choices.next()
    """

    def __init__(self, sampler: Sampler, scores: Tensor, rows: Rows, chosen: Tensor) -> None:
        self._sampler, self._scores, self._rows, self._chosen = sampler, scores, rows, chosen
        self._probs = scores.softmax(dim=1).numpy()
        self._each_row = np.arange(len(chosen))
        self._mass_left = np.ones(len(chosen))  # of the latest token and all below it
        self._left: Tensor | None = None  # the scores without the tokens above the latest

    def confidence(self) -> np.ndarray:
        """[N]: the chance that the target chooses the draft's own token too. Call it before `next`."""
        return LEAST_AGREEMENT + (1 - LEAST_AGREEMENT) * self._share()

    def next(self) -> tuple[np.ndarray, np.ndarray]:
        """[N] each: the next token, and the chance that the target chooses it if it chooses none above it."""
        self._left = self._scores.clone() if self._left is None else self._left
        latest = self._each_row, self._chosen.numpy()
        self._left.numpy()[latest] = -np.inf
        self._mass_left -= self._probs[latest]
        self._chosen = self._sampler.sample(self._left, self._rows)
        return self._chosen.numpy(), self._share()

    def _share(self) -> np.ndarray:
        """The latest token's part of the mass that is left. Noise that favours it here favours it in the target too."""
        tokens = self._chosen.numpy()
        own = self._probs[self._each_row, tokens] * (tokens >= 0)
        others = np.maximum(self._mass_left - own, 0)
        if Stage.NOISE in self._rows.stages:
            own = own * np.exp(np.asarray(_noise(self._sampler, self._rows, self._chosen.clamp(min=0)[:, None]))[:, 0])
        return np.where(own > 0, own / (own + others + _TINY), 0)  # NaN gives 0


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
