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
MOST_CONSIDERED = 64  # of the likeliest tokens, as runners-up. Noise for a whole vocabulary would take milliseconds.


class Choices:
    """The tokens that the target may choose at each of N places, as the draft sees them. Only for slots on the host.

    This runs between two passes, when the CPU's caches have lost all code and data. So it looks at the few tokens
    that matter, with few calls. Noise that favours a token here favours it in the target too.
    """

    def __init__(self, sampler: Sampler, scores: Tensor, rows: Rows, chosen: Tensor) -> None:
        """`chosen` is the draft's own token at each place, or -1 where its scores are not numbers."""
        self._sampler, self._scores, self._rows, self._chosen = sampler, scores.numpy(), rows, chosen.tolist()
        self._favours = self._noise_factors(rows, chosen.numpy().clip(0)[:, None])[:, 0]
        self._others: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def confidence(self, place: int) -> float:
        """The chance that the target chooses the draft's own token too."""
        if self._chosen[place] < 0:
            return 0.0
        own, others = self._favours[place], self._other_tokens(place)[1].sum()
        return float(LEAST_AGREEMENT + (1 - LEAST_AGREEMENT) * own / (own + others))

    def runners_up(self, place: int) -> Iterator[tuple[int, float]]:
        """The other tokens from the likeliest on, each with the chance that it is chosen if none before it is."""
        if self._chosen[place] < 0:
            return
        tokens, weights = self._other_tokens(place)
        weight_left = float(weights.sum())
        if len(tokens) > MOST_CONSIDERED:
            best = weights.argpartition(-MOST_CONSIDERED)[-MOST_CONSIDERED:]
            tokens, weights = tokens[best], weights[best]
        favoured = weights
        if Stage.NOISE in self._rows.stages:
            favoured = weights * self._noise_factors(self._rows[place : place + 1], tokens[None])[0]
        for index in favoured.argsort()[::-1]:
            weight_left = max(weight_left - weights[index], 0)
            yield int(tokens[index]), float(favoured[index] / (favoured[index] + weight_left))

    def _other_tokens(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Those that matter beside the chosen one, and their probabilities as multiples of its own."""
        if place not in self._others:
            scores, chosen = self._scores[place], self._chosen[place]
            matters = scores >= scores[chosen] - NEGLIGIBLE_NATS
            matters[chosen] = False
            tokens = matters.nonzero()[0]
            self._others[place] = tokens, np.exp(scores[tokens] - scores[chosen])
        return self._others[place]

    def _noise_factors(self, rows: Rows, tokens: np.ndarray) -> np.ndarray:
        """For tokens [rows, any]: how many times as likely the noise makes each."""
        if Stage.NOISE not in rows.stages:
            return np.ones(tokens.shape)
        return np.exp(np.asarray(_noise(self._sampler, rows, torch.from_numpy(tokens))))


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
