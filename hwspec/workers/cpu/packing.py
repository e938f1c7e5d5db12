"""Handing the kernels a checkpoint's own integers and scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwspec.ops import packed
from hwspec.ops.packed import Packed, Packing, Weight
from hwspec.workers.cpu.kernels import native
from hwspec.workers.cpu.launch import as_dense, as_floats

_GGUF_FORMATS = {
    packed.Q4_0: "q4_0",
    packed.Q5_0: "q5_0",
    packed.Q8_0: "q8_0",
    packed.Q4_K: "q4_k",
    packed.Q5_K: "q5_k",
    packed.Q6_K: "q6_k",
}
_FOUR_BIT_BLOCKS = (128, 32)  # A checkpoint's block is cut into blocks of 128, or else of 32.
_ROW_FIELDS = ("integers", "scales", "zeros", "scale_multipliers", "offsets", "offset_multipliers")


def kernel_format(packing: Packing) -> str | None:
    """The format that holds such weights exactly, if the kernels have one."""
    block_size = _four_bit_block(packing)
    return f"zero_{block_size}" if block_size else _GGUF_FORMATS.get(replace(packing, reordered=False))


def first_run(parts: Sequence[Weight]) -> list[Any]:
    """As many parts from the start as can be in one format: all plain, or all packed alike."""
    return list(takewhile(partial(_are_alike, parts[0]), parts))


def repacked(device: native.Device, run: Sequence[Packed], bias: Tensor | None) -> native.Matrix:
    packing, order = run[0].packing, run[0].order
    arrays = {name: _joined([getattr(part, name) for part in run]) for name in _ROW_FIELDS}
    if block_size := _four_bit_block(packing):
        for name in ("scales", "zeros"):
            arrays[name] = np.repeat(arrays[name], packing.block_size // block_size, axis=1)  # type: ignore[arg-type]
    stored = (*arrays.values(), None if order is None else as_dense(order))
    return native.Matrix.from_stored(
        device, str(kernel_format(packing)), stored, None if bias is None else as_floats(bias)
    )


def _four_bit_block(packing: Packing) -> int | None:
    if packing != Packing.four_bit(packing.block_size, packing.reordered):
        return None
    return next((size for size in _FOUR_BIT_BLOCKS if packing.block_size % size == 0), None)


def _are_alike(one: Weight, other: Weight) -> bool:
    if not (isinstance(one, Packed) and isinstance(other, Packed)):
        return isinstance(one, Tensor) and isinstance(other, Tensor)
    if one.order is None or other.order is None:
        return one.packing == other.packing
    return one.packing == other.packing and torch.equal(one.order, other.order)


def _joined(parts: Sequence[Tensor | None]) -> NDArray[Any] | None:
    arrays = [as_dense(part) for part in parts if part is not None]
    if len(arrays) > 1:
        return np.concatenate(arrays)
    return arrays[0] if arrays else None
