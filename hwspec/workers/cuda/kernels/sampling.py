"""Argmax with the keyed noise that `hwspec.ops.noise` defines, in two launches so that one row fills the GPU."""

import triton
import triton.language as tl


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    key = seed.to(tl.uint64) + position.to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key = key ^ (key >> 31)
    bits = _fmix32(_fmix32(token.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    v = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-v), which the interpreter lacks. Scaling by v / kept undoes the rounding of 1 - v.
    rest = 1 - v
    kept = 1 - rest
    return -tl.log(tl.where(kept == 0, v, -tl.log(rest) * (v / tl.where(kept == 0, 1.0, kept))))


@triton.jit(do_not_specialize=["scores", "noisy", "seeds", "positions"])
def best_of_parts(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    scores: tl.tensor,
    noisy: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (rows, parts of the vocabulary). NaN counts as +inf, so that it wins and `best_of_row` sees it."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * LANES + tl.arange(0, LANES)
    score = tl.load(scores + row * VOCAB + token, token < VOCAB, other=float("-inf"))
    if noisy is not None:  # noqa: SIM102 (this test is made at compile time, the next on the device)
        if tl.load(noisy + row) != 0:
            score += gumbel(tl.load(seeds + row), tl.load(positions + row), token)
    score = tl.where(score == score, score, float("inf"))
    best = tl.max(score, 0)
    part = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + part, best)
    tl.store(best_tokens + part, tl.min(tl.where(score == best, token, VOCAB), 0))


@triton.jit
def best_of_row(
    tokens: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, LANES)
    score = tl.load(best_scores + row * PARTS + part, part < PARTS, other=float("-inf"))
    token = tl.load(best_tokens + row * PARTS + part, part < PARTS, other=VOCAB)
    best = tl.max(score, 0)
    chosen = tl.min(tl.where(score == best, token, VOCAB), 0)
    tl.store(tokens + row, tl.where(tl.abs(best) < float("inf"), chosen, -1))
