"""Taking GGUF's blocks apart into the integers and scales of `Packed`, with no arithmetic on the weights.

Each function gets uint8 [blocks, bytes of a block], and gives the fields of `Packed` with one row for each block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hwspec.ops import packed
from hwspec.ops.packed import Packing

Fields = dict[str, np.ndarray]


class BlockType(NamedTuple):
    packing: Packing
    unpack: Callable[[np.ndarray], Fields]


def _q4_0(blocks: np.ndarray) -> Fields:
    """A scale, and 16 bytes of nibbles."""
    return {"scales": _half(blocks, 0), "integers": _bit_fields(blocks[:, 2:], bits=4, run=16)}


def _q5_0(blocks: np.ndarray) -> Fields:
    """A scale, 4 bytes with the fifth bits in order, and 16 bytes of nibbles."""
    fifth = np.unpackbits(blocks[:, 2:6].ravel(), bitorder="little").reshape(-1, 32)
    return {"scales": _half(blocks, 0), "integers": _bit_fields(blocks[:, 6:], bits=4, run=16) | fifth * 16}


def _q8_0(blocks: np.ndarray) -> Fields:
    """A scale, and 32 signed bytes. Flipping the top bit adds 128."""
    return {"scales": _half(blocks, 0), "integers": blocks[:, 2:] ^ 0x80}


def _q4_k(blocks: np.ndarray) -> Fields:
    """A scale, an offset, 12 bytes of multipliers, and 128 bytes of nibbles."""
    return _two_levels(blocks) | {"integers": _bit_fields(blocks[:, 16:], bits=4, run=32)}


def _q5_k(blocks: np.ndarray) -> Fields:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles."""
    fifth = _bit_fields(blocks[:, 16:48], bits=1, run=32)
    return _two_levels(blocks) | {"integers": _bit_fields(blocks[:, 48:], bits=4, run=32) | fifth * 16}


def _q6_k(blocks: np.ndarray) -> Fields:
    """128 bytes of nibbles, 64 bytes of the two high bits, 16 signed multipliers, and a scale."""
    low, high = _bit_fields(blocks[:, :128], bits=4, run=64), _bit_fields(blocks[:, 128:192], bits=2, run=32)
    multipliers = blocks[:, 192:208].view(np.int8)
    return {"scales": _half(blocks, 208), "scale_multipliers": multipliers, "integers": low | high * 16}


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)


def _bit_fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """One integer in each byte. A run of bytes has its first `run` integers in their lowest bits, and so on upward."""
    # Eight bytes are shifted at a time. The mask removes the bits that cross from one byte into the next.
    words, mask = np.ascontiguousarray(data).view(np.uint64), np.uint64(0x0101010101010101 * (2**bits - 1))
    whole_run = np.dtype((np.void, run))
    fields = [(words >> np.uint64(shift) & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(data), -1)


def _two_levels(blocks: np.ndarray) -> Fields:
    """Eight groups have a six-bit multiplier each for the scale and for the offset.

    Those of the first four groups are the low bits of bytes 4 to 7 and 8 to 11. The others have their two high bits
    above those, and their four low bits in bytes 12 to 15.
    """
    of_scales, of_offsets, low = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]

    def multipliers(first: np.ndarray, low_bits: np.ndarray) -> np.ndarray:
        return np.hstack((first & 0x3F, first >> 6 << 4 | low_bits)).view(np.int8)

    return {
        "scales": _half(blocks, 0),
        "offsets": _half(blocks, 2),
        "scale_multipliers": multipliers(of_scales, low & 0x0F),
        "offset_multipliers": multipliers(of_offsets, low >> 4),
    }


PACKED_TYPES = {
    "Q4_0": BlockType(packed.Q4_0, _q4_0),
    "Q5_0": BlockType(packed.Q5_0, _q5_0),
    "Q8_0": BlockType(packed.Q8_0, _q8_0),
    "Q4_K": BlockType(packed.Q4_K, _q4_k),
    "Q5_K": BlockType(packed.Q5_K, _q5_k),
    "Q6_K": BlockType(packed.Q6_K, _q6_k),
}
