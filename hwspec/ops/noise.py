"""Keyed noise: a pure function of (seed, position, token id), so no draw depends on any other.

This file is the definition that every backend's `Ops.sample` follows, in wrapping unsigned arithmetic:

    key  = splitmix64(seed + position * 0x9E3779B97F4A7C15)
    bits = fmix32(fmix32(token ^ low32(key)) ^ high32(key))
    v    = min((float32(bits >> 1) + 0.5) / 2**31, 1 - 2**-24)
    g    = -log(-log1p(-v))

`splitmix64` and `fmix32` are the finalizers of SplitMix64 and MurmurHash3. The winning draws come from small v, where
float32 is finest, so rare tokens keep their right probability.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

_LOW32 = 0xFFFFFFFF


def choice_seed(seed: int, index: int) -> int:
    """The int64 noise seed of choice `index` of a request."""
    digest = hashlib.blake2b(f"{seed:x}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def uniform(seeds: Tensor, positions: Tensor, tokens: int | Tensor) -> Tensor:
    """[N, C] float32 draws in (0, 1), from int64 `seeds` and `positions` [N]. `tokens` is ids [N, C], or C for all."""
    key = _splitmix64(seeds + positions * _signed(0x9E3779B97F4A7C15))[:, None]
    tokens = tokens if isinstance(tokens, Tensor) else torch.arange(tokens, device=seeds.device)
    bits = _fmix32(_fmix32(tokens ^ (key & _LOW32)) ^ _shift(key, 32))
    return (((bits >> 1).float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)


def gumbel(seeds: Tensor, positions: Tensor, tokens: int | Tensor) -> Tensor:
    """[N, C] standard Gumbel noise, keyed like `uniform`."""
    return uniform(seeds, positions, tokens).neg_().log1p_().neg_().log_().neg_()


def _signed(constant: int) -> int:
    return constant - 2**64


def _shift(x: Tensor, bits: int) -> Tensor:
    """Unsigned right shift of int64."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _splitmix64(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def _fmix32(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW32
    return x ^ (x >> 16)
