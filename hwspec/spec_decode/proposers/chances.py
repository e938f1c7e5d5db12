"""How likely the target is to choose a token, as the draft sees it."""

from __future__ import annotations

import torch
from torch import Tensor

from hwspec.ops.noise import gumbel
from hwspec.sampling.sampler import Rows, Sampler, Stage

# The target accepts a token more often than an unsure draft predicts. On the benchmark's models, acceptance against the
# draft's probability is a line with this intercept.
LEAST_AGREEMENT = 0.15


def confidence(sampler: Sampler, scores: Tensor, rows: Rows, tokens: Tensor) -> Tensor:
    """[N]: the chance that the target chooses `tokens` too. Noise that favoured a token favours it there as well."""
    tokens = tokens.clamp(min=0)[:, None]
    log_odds = scores.softmax(dim=1).gather(1, tokens).logit() + _noise(sampler, rows, tokens)
    return LEAST_AGREEMENT + (1 - LEAST_AGREEMENT) * log_odds.sigmoid().nan_to_num()[:, 0]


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
