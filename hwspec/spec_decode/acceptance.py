"""The two acceptance rules. Each chooses the target's token; a draft token is accepted where it equals that one."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from hwspec.ops.noise import uniform
from hwspec.sampling.sampler import Rows, Sampler, Stage
from hwspec.workers.step.drafts import AcceptanceRule, Candidates

_TARGET_STREAM, _DRAFT_STREAM, _TEST_STREAM = 0, 1, 2


def coupled(sampler: Sampler, scores: Tensor, rows: Rows, candidates: Candidates) -> Tensor:
    """The token that plain decoding chooses. The draft plays no part, so it cannot change the output."""
    return sampler.sample(scores, rows, _TARGET_STREAM)


def rejection(sampler: Sampler, scores: Tensor, rows: Rows, candidates: Candidates) -> Tensor:
    """The draft's token with probability min(1, p / q), and otherwise a draw from what is left of p after q."""
    if Stage.NOISE not in rows.stages:
        return coupled(sampler, scores, rows, candidates)
    tested = (candidates.valid & sampler.noisy(rows))[:, None]
    token = candidates.tokens[:, None]
    p = scores.softmax(dim=-1)
    q = torch.zeros_like(p).scatter_(1, token, 1.0)  # for a token that was not drawn, but certain
    if candidates.probs is not None and candidates.drawn is not None:
        q = torch.where(candidates.drawn[:, None], candidates.probs, q)
    left = (p - q).clamp_(min=0)
    nothing_left = left.amax(dim=-1, keepdim=True) == 0  # p equals q but for rounding
    draw = uniform(sampler.seeds(rows, _TEST_STREAM), rows.positions, 1)
    keep = tested & ((draw * q.gather(1, token) < p.gather(1, token)) | nothing_left)
    other = sampler.sample(torch.where(tested, left.log(), scores), rows, _TARGET_STREAM)
    return torch.where(keep[:, 0], candidates.tokens, other)


@dataclass(frozen=True)
class Acceptance:
    """A rule, and what it asks of a draft model."""

    rule: AcceptanceRule
    draft_stream: int  # shared noise makes the draft agree with the target, but would bias the ratio test
    needs_probs: bool


ACCEPTANCES = {
    "coupled": Acceptance(coupled, _TARGET_STREAM, needs_probs=False),
    "rejection": Acceptance(rejection, _DRAFT_STREAM, needs_probs=True),
}
