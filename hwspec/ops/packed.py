"""A matrix that its checkpoint stores as small integers with scales, in one form for every file format."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

_EXPANDED_AT_ONCE = 2**22  # weights, which bounds the float32 temporaries of `expand`

Rows = slice | list[int] | Tensor


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a row's integers stand for its weights. A row is cut into blocks of inputs, and a block into groups.

        weight = scale * scale_multiplier * (integer - zero) - offset * offset_multiplier

    A block has the scale, and maybe an offset or its own zero. Its groups have the multipliers, if there are several.
    """

    bits: int
    block_size: int
    group_size: int
    zero: int | None = 0  # None if each block has its own
    has_offsets: bool = False
    scale_dtype: torch.dtype = torch.float16
    reordered: bool = False  # whether the columns are in another order than the inputs

    @classmethod
    def four_bit(cls, block_size: int, reordered: bool = False) -> Packing:
        """Four bits with a scale and a zero for each block, as AWQ, GPTQ and compressed-tensors have."""
        return cls(
            bits=4,
            block_size=block_size,
            group_size=block_size,
            zero=None,
            scale_dtype=torch.float32,
            reordered=reordered,
        )


# GGUF's types. Q8_0's signed bytes have 128 added, so that all integers are unsigned.
Q4_0 = Packing(bits=4, block_size=32, group_size=32, zero=8)
Q5_0 = Packing(bits=5, block_size=32, group_size=32, zero=16)
Q8_0 = Packing(bits=8, block_size=32, group_size=32, zero=128)
Q4_K = Packing(bits=4, block_size=256, group_size=32, has_offsets=True)
Q5_K = Packing(bits=5, block_size=256, group_size=32, has_offsets=True)
Q6_K = Packing(bits=6, block_size=256, group_size=16, zero=32)


@dataclass(frozen=True)
class Packed:
    """A matrix on the host with O outputs and I inputs, in B blocks and G groups for each row."""

    packing: Packing
    integers: Tensor  # [O, I] uint8, one in each byte
    scales: Tensor  # [O, B] of the packing's `scale_dtype`
    zeros: Tensor | None = None  # [O, B] uint8
    scale_multipliers: Tensor | None = None  # [O, G] int8
    offsets: Tensor | None = None  # [O, B] like `scales`
    offset_multipliers: Tensor | None = None  # [O, G] int8
    order: Tensor | None = None  # [I] int32: the input that each column multiplies, if the packing is `reordered`

    @property
    def shape(self) -> tuple[int, int]:
        return self.integers.shape[0], self.integers.shape[1]

    def __getitem__(self, rows: Rows) -> Packed:
        return self._with({name: tensor[rows] for name, tensor in self._row_tensors().items()})

    def part(self, rows: slice = slice(None), columns: slice = slice(None)) -> Weight:
        """Some rows and columns. They are expanded if the columns cut a block, or are some of reordered ones."""
        inputs, block = self.shape[1], self.packing.block_size
        start, stop, step = columns.indices(inputs)
        if (start, stop, step) == (0, inputs, 1):
            return self[rows]
        if self.packing.reordered or start % block or stop % block or step != 1:
            return self[rows].expand()[:, columns].contiguous()
        parts = {}
        for name, tensor in self._row_tensors().items():
            inputs_each = inputs // tensor.shape[1]
            parts[name] = tensor[rows, start // inputs_each : stop // inputs_each]
        return self._with(parts)

    def padded(self, outputs: int) -> Packed:
        """With rows of zeros below, up to this many."""
        added = outputs - self.shape[0]
        tensors = self._row_tensors().items()
        return self._with({name: torch.cat((each, each.new_zeros(added, each.shape[1]))) for name, each in tensors})

    def expand(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[O, I]: the weights, computed in float32."""
        outputs, inputs = self.shape
        weights, step = torch.empty((outputs, inputs), dtype=dtype), max(_EXPANDED_AT_ONCE // max(inputs, 1), 1)
        columns = slice(None) if self.order is None else self.order.long()
        for start in range(0, outputs, step):
            weights[start : start + step, columns] = self[start : start + step]._values().to(dtype)
        return weights

    def _values(self) -> Tensor:
        packing = self.packing

        def of_each_group(per_block: Tensor, multipliers: Tensor | None) -> Tensor:
            values = per_block.float().repeat_interleave(packing.block_size // packing.group_size, dim=1)
            return (values if multipliers is None else values * multipliers)[:, :, None]

        values = self.integers.unflatten(1, (-1, packing.group_size)).float()
        values -= (packing.zero or 0) if self.zeros is None else of_each_group(self.zeros, None)
        values *= of_each_group(self.scales, self.scale_multipliers)
        if self.offsets is not None:
            values -= of_each_group(self.offsets, self.offset_multipliers)
        return values.flatten(1)

    def _row_tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "order"}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _with(self, tensors: dict[str, Tensor]) -> Packed:
        return replace(self, **tensors)  # type: ignore[arg-type]


Weight = Tensor | Packed


def expanded(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """A plain tensor as it is, and a packed one's weights in `dtype`."""
    return weight.expand(dtype) if isinstance(weight, Packed) else weight


def part_of(weight: Weight, *part: slice) -> Weight:
    return weight.part(*part) if isinstance(weight, Packed) else weight[part].contiguous()
