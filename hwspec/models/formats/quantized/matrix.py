"""One quantized matrix, or a stack of them, read from the several tensors that store it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.files import FLOATS
from hwspec.models.weights.tensors import Entry, Tensors
from hwspec.ops.packed import Packed, Packing, Weight, expanded

Stack = tuple[int, ...]  # an expert's place in a stack, or nothing
Shape = tuple[int, ...]

EXPONENTS = ("U8", "F8_E8M0")
_PICKLED_DTYPES = {"torch.int64": "I64", "torch.int32": "I32", "torch.int8": "I8", "torch.uint8": "U8"}


class Found(NamedTuple):
    """A quantized matrix, before its tensors are checked."""

    checkpoint: Tensors
    name: str  # that it would have if it were not quantized
    stored: str  # the tensor that gave it away


class Grid(NamedTuple):
    """What the groups of some outputs share."""

    scales: Tensor  # [rows, groups of inputs] float32
    zeros: Tensor | None = None  # the same shape; None if each is the scheme's middle


class Matrix(ABC):
    """A subclass checks its tensors' headers, and reads their numbers and scales. This class does the arithmetic."""

    def __init__(self, found: Found, scheme: Scheme) -> None:
        self._checkpoint, self.name, self._found_by = found
        self.scheme = scheme
        self.stored: dict[str, Entry] = {}  # the tensors that it stands for
        self._group_index: str | None = None  # the tensor with each input's group, unless they are in order
        self._has_even_groups = True
        *self._stack_shape, self._outputs, self._inputs = self._check()

    @abstractmethod
    def _check(self) -> Shape:
        """Check each stored tensor with `_expect`, and return [outputs, inputs] or [experts, outputs, inputs]."""

    @abstractmethod
    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        """[outputs, inputs]: uint8 for integers. Both slices have a start and a stop, and no step."""

    @abstractmethod
    def _grid(self, stack: Stack, rows: slice) -> Grid:
        """Some rows of the scales and zeros."""

    def _as_floats(self, numbers: Tensor) -> Tensor:
        return numbers.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    @property
    def _is_transposed(self) -> bool:
        """Whether the unquantized checkpoint has it as [inputs, outputs]. It is then shown that way, expanded."""
        return False

    @property
    def entry(self) -> Entry:
        sizes = (self._inputs, self._outputs) if self._is_transposed else (self._outputs, self._inputs)
        file = next(iter(self.stored.values())).file
        return Entry((*self._stack_shape, *sizes), "F32", file, quantized=True, packing=self._packing)

    @property
    def _packing(self) -> Packing | None:
        scheme = replace(self.scheme, reordered=self._group_index is not None)
        return scheme.packing(self._inputs) if self._has_even_groups and not self._is_transposed else None

    def read(self, *part: int | slice) -> Weight:
        """As `Tensors.read`. Only the outputs and inputs of the part are unpacked."""
        *stack, rows, columns = part + (slice(None),) * (len(self._stack_shape) + 2 - len(part))
        assert isinstance(rows, slice)
        assert isinstance(columns, slice)
        if stack and isinstance(stack[0], slice):
            experts = range(self._stack_shape[0])[stack[0]]
            return torch.stack([expanded(self.read(expert, rows, columns)) for expert in experts])
        place = cast(Stack, tuple(stack))
        if self._is_transposed:
            return expanded(self._read_matrix(place, columns, rows)).T  # A view, since the loader transposes it back.
        return self._read_matrix(place, rows, columns)

    def _read_matrix(self, stack: Stack, rows: slice, columns: slice) -> Weight:
        outputs, inputs = range(self._outputs)[rows], range(self._inputs)[columns]
        if not (outputs and inputs):  # as for a rank that holds only padding
            return torch.zeros(len(outputs), len(inputs))
        inputs_span = _span(inputs)
        numbers = self._numbers(stack, _span(outputs), inputs_span)[:: outputs.step]
        grid = self._grid_of(stack, outputs)
        if (packing := self._packing) and self._keeps_blocks(packing, inputs):
            return self._packed(packing, numbers, grid, inputs_span)
        return self._expanded(numbers, grid, inputs_span)[:, :: inputs.step].contiguous()

    def _keeps_blocks(self, packing: Packing, inputs: range) -> bool:
        if packing.reordered:
            return len(inputs) == self._inputs
        return inputs.step == 1 and inputs.start % packing.block_size == len(inputs) % packing.block_size == 0

    def _packed(self, packing: Packing, numbers: Tensor, grid: Grid, inputs: slice) -> Packed:
        groups, order = self._groups()[inputs], None
        if packing.reordered:
            groups, order = groups.sort(stable=True)
            numbers = numbers[:, order]
        of_blocks = groups[:: packing.block_size]
        scales = grid.scales[:, of_blocks]
        zeros = torch.full_like(scales, self.scheme.middle) if grid.zeros is None else grid.zeros[:, of_blocks]
        return Packed(
            packing,
            numbers.contiguous(),
            scales.contiguous(),
            zeros=zeros.to(torch.uint8).contiguous(),
            order=None if order is None else order.int(),
        )

    def _expanded(self, numbers: Tensor, grid: Grid, inputs: slice) -> Tensor:
        # A run of inputs that lie in one group shares its scale, which then need not be copied for each weight.
        run = 1 if self._group_index else math.gcd(self._group[1], inputs.start, inputs.stop)
        of_runs = self._groups()[inputs][::run]
        weights = self._as_floats(numbers).unflatten(1, (-1, run))
        weights -= self.scheme.middle if grid.zeros is None else grid.zeros[:, of_runs, None]
        weights *= grid.scales[:, of_runs, None]
        return weights.flatten(1)

    @property
    def _group(self) -> tuple[int, int]:
        return self.scheme.group(self._outputs, self._inputs)

    def _groups(self) -> Tensor:
        """[inputs]: the group of each."""
        if self._group_index:
            return self._read(self._group_index).long()
        return torch.arange(self._inputs) // self._group[1]

    def _grid_of(self, stack: Stack, outputs: range) -> Grid:
        """With one row for each output."""
        rows = torch.arange(outputs.start, outputs.stop, outputs.step) // self._group[0]
        first, last = int(rows[0]), int(rows[-1])
        scales, zeros = self._grid(stack, slice(first, last + 1))
        return Grid(scales[rows - first], None if zeros is None else zeros[rows - first])

    # The rest is for subclasses.

    def _has(self, name: str) -> bool:
        return name in self._checkpoint.entries

    def _read(self, name: str, *part: int | slice) -> Tensor:
        return expanded(self._checkpoint.read(name, *part))

    def _expect(self, name: str, dtypes: Collection[str], *shapes: Shape, ranks: Collection[int] = ()) -> Shape:
        """Claim a stored tensor, and return its shape. That must be one of `shapes`, or have one of `ranks`."""
        if not self._has(name):
            raise self._error(self._found_by, f"is part of a quantized matrix, but there is no tensor {name!r}")
        entry = self.stored[name] = self._checkpoint.entries[name]
        if dtype_of(entry) not in dtypes:
            raise self._error(name, f"is {dtype_of(entry)}; quantization_config implies {' or '.join(dtypes)}")
        if shapes and entry.shape not in shapes:
            raise self._error(name, f"has shape {entry.shape}; quantization_config implies {shapes[0]}")
        if ranks and (len(entry.shape) not in ranks or 0 in entry.shape):
            raise self._error(name, f"has shape {entry.shape}, which is not that of a quantized matrix")
        return entry.shape

    def _expect_scales(self, name: str, *shapes: Shape) -> None:
        self._expect(name, (*FLOATS, *EXPONENTS) if self.scheme.exponent_scales else FLOATS, *shapes)

    def _expect_group_index(self, name: str, outputs: int, inputs: int) -> None:
        """Claim the tensor that gives each input's group. Its values decide whether the matrix is reordered."""
        size, count = self.scheme.group(outputs, inputs)[1], self.scheme.grid(outputs, inputs)[1]
        if not (self._has(name) or (self.scheme.reordered and count > 1)):
            return
        self._expect(name, ("I32", "I64"), (inputs,))
        groups, in_order = self._read(name).long(), torch.arange(inputs) // size
        lowest, highest = int(groups.min()), int(groups.max())
        is_unset = lowest == highest <= 0 and not self.scheme.reordered  # as some writers leave it, at 0 or -1
        if is_unset or torch.equal(groups, in_order):
            return
        if (lowest, highest) != (0, count - 1):
            raise self._error(name, f"names groups from {lowest} to {highest}, but there are {count}")
        self._group_index, self._has_even_groups = name, torch.equal(groups.sort().values, in_order)

    def _as_scales(self, name: str, stored: Tensor) -> Tensor:
        """float32."""
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        if not scales.isfinite().all():
            raise self._error(name, "has a scale that is infinite or not a number")
        return scales

    def _error(self, name: str, fault: str) -> InvalidInputError:
        return InvalidInputError(f"{name!r} in {self._checkpoint.entries[name].file} {fault}")


def dtype_of(entry: Entry) -> str:
    return _PICKLED_DTYPES.get(entry.dtype, entry.dtype)


def _span(indices: range) -> slice:
    return slice(indices[0], indices[-1] + 1)
