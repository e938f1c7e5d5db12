"""Matrices that are stored as [outputs, inputs] beside a tensor of scales, as FP8 and compressed-tensors have them."""

from __future__ import annotations

import torch
from torch import Tensor

from hwspec.models.formats.quantized.bits import covering, unpack, word_count
from hwspec.models.formats.quantized.matrix import Grid, Matrix, Shape, Stack, dtype_of
from hwspec.models.weights.files import FLOATS
from hwspec.models.weights.tensors import Entry

FP8 = ("F8_E4M3", "F8_E5M2")
_RANKS = (2, 3)  # a matrix, or a stack of experts


def name_of_matrix(stored: str, entry: Entry) -> str | None:
    """`Method.matrix_name`. A matrix of bytes counts even without scales, so that their loss is an error."""
    if stored.endswith((".weight_packed", ".weight_scale")):
        return stored.rpartition("_")[0]
    if stored.endswith(".weight_scale_inv"):
        return stored.removesuffix("_scale_inv")
    is_bytes = dtype_of(entry) in (*FP8, "I8") and len(entry.shape) in _RANKS
    return stored if is_bytes and not stored.endswith(("_scale", "_scale_inv", "_zero_point")) else None


class ScaledMatrix(Matrix):
    """One FP8 number or signed integer in each byte. The other tensors' names add an ending to the matrix's."""

    def _check(self) -> Shape:
        shape = self._check_numbers()
        # Despite its name, the inverse multiplies too.
        self._scales = self.name + ("_scale_inv" if self._has(f"{self.name}_scale_inv") else "_scale")
        self._zeros = f"{self.name}_zero_point"
        self._grid_shape = (*shape[:-2], *self.scheme.grid(*shape[-2:]))
        self._expect_scales(self._scales, *_spellings(self._grid_shape))
        if self._has(self._zeros) or not self.scheme.symmetric:
            self._check_zeros()
        self._expect_group_index(f"{self.name}_g_idx", *shape[-2:])
        return shape

    def _check_numbers(self) -> Shape:
        return self._expect(self.name, FP8 if self.scheme.is_float else ["I8"], ranks=_RANKS)

    def _check_zeros(self) -> None:
        self._expect(self._zeros, FLOATS if self.scheme.is_float else ["I8"], *_spellings(self._grid_shape))

    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        return self._unsigned(self.name, self._read(self.name, *stack, outputs, inputs))

    def _grid(self, stack: Stack, rows: slice) -> Grid:
        scales = self._as_scales(self._scales, self._grid_rows(self._scales, stack, rows))
        return Grid(scales, self._zero_rows(stack, rows) if self._zeros in self.stored else None)

    def _zero_rows(self, stack: Stack, rows: slice) -> Tensor:
        return self._unsigned(self._zeros, self._grid_rows(self._zeros, stack, rows))

    def _grid_rows(self, name: str, stack: Stack, rows: slice) -> Tensor:
        if self.stored[name].shape == self._grid_shape:
            return self._read(name, *stack, rows)
        return self._read(name).reshape(self._grid_shape)[stack][rows]

    def _unsigned(self, name: str, numbers: Tensor) -> Tensor:
        if self.scheme.is_float:
            return numbers
        unsigned = numbers.view(torch.uint8) + self.scheme.middle
        if int(unsigned.max()) >= 2**self.scheme.bits:
            raise self._error(name, f"has an integer that does not fit in {self.scheme.bits} bits")
        return unsigned


class PackedMatrix(ScaledMatrix):
    """compressed-tensors' `pack-quantized`: unsigned integers packed along the inputs, and zeros along the outputs."""

    def _check_numbers(self) -> Shape:
        self._weights, stated = f"{self.name}_packed", f"{self.name}_shape"
        *leading, words = self._expect(self._weights, ["I32"], ranks=_RANKS)
        self._expect(stated, ("I32", "I64"), (len(leading) + 1,))
        shape = tuple(self._read(stated).tolist())
        if list(shape[:-1]) != leading or word_count(shape[-1], self.scheme.bits) != words:
            raise self._error(
                self._weights,
                f"has shape {(*leading, words)}, which does not hold the {shape} integers of {self.scheme.bits} bits "
                "that its weight_shape and quantization_config imply",
            )
        return shape

    def _check_zeros(self) -> None:
        *stack, rows, groups = self._grid_shape
        entry = self._checkpoint.entries.get(self._zeros)
        self._has_packed_zeros = entry is None or dtype_of(entry) != "I8"
        if self._has_packed_zeros:
            self._expect(self._zeros, ["I32"], (*stack, word_count(rows, self.scheme.bits), groups))
        else:
            super()._check_zeros()

    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        words, wanted = covering(inputs, self.scheme.bits)
        return unpack(self._read(self._weights, *stack, outputs, words), self.scheme.bits)[:, wanted]

    def _zero_rows(self, stack: Stack, rows: slice) -> Tensor:
        if not self._has_packed_zeros:
            return super()._zero_rows(stack, rows)
        words, wanted = covering(rows, self.scheme.bits)
        return unpack(self._read(self._zeros, *stack, words).T, self.scheme.bits)[:, wanted].T


def _spellings(grid: Shape) -> list[Shape]:
    """Writers leave out a last dimension of one, or both. [outputs] and [outputs, 1] are the same scales."""
    shapes = [grid]
    while len(shapes) < 3 and shapes[-1][-1] == 1:
        shapes.append(shapes[-1][:-1])
    return shapes
