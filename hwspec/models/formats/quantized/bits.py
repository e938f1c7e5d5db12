"""Small integers that are packed end to end into wider ones, starting from the low bits."""

from __future__ import annotations

import torch
from torch import Tensor

_WORD = 32  # bits; this many integers of any width also fill whole words


def word_count(count: int, bits: int) -> int:
    """How many int32 hold this many integers."""
    return -(-count * bits // _WORD)


def covering(wanted: slice, bits: int) -> tuple[slice, slice]:
    """The int32 words that hold some integers, and where those integers are once the words are unpacked."""
    first = wanted.start // _WORD * _WORD
    return slice(word_count(first, bits), word_count(wanted.stop, bits)), slice(
        wanted.start - first, wanted.stop - first
    )


def unpack(words: Tensor, bits: int) -> Tensor:
    """uint8, one for each integer along the last dimension. With 3, 5, 6 or 7 bits, an integer may span two words."""
    octets, mask = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1), 2**bits - 1
    if 8 % bits == 0:
        return torch.stack([(octets >> shift) & mask for shift in range(0, 8, bits)], dim=-1).flatten(-2)
    starts = torch.arange(octets.shape[-1] * 8 // bits) * bits
    low, high = starts // 8, (starts + bits - 1) // 8
    pairs = octets[..., low].short() | (octets[..., high].short() << 8)
    return ((pairs >> (starts % 8).short()) & mask).to(torch.uint8)
