"""MXFP4: floats of four bits, with a power of two for each 32 inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from hwspec.models.formats.quantized.bits import unpack
from hwspec.models.formats.quantized.fields import Fields
from hwspec.models.formats.quantized.matrix import EXPONENTS, Found, Grid, Matrix, Shape, Stack
from hwspec.models.formats.quantized.method import Method, Module
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Entry

_GROUP = 32
MXFP4 = Scheme(bits=4, is_float=True, group_inputs=_GROUP, exponent_scales=True)
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4(Method):
    """As gpt-oss has it, for the experts alone."""

    name = "mxfp4"
    harmless_fields = ("dequantize",)

    def _read_fields(self, fields: Fields) -> None:
        self.schemes = [MXFP4]
        self._skipped = self._module_list(fields, "modules_to_not_convert")

    def scheme_of(self, module: Module) -> Scheme | None:
        return MXFP4 if ".experts." in module.names[0] and not self._skipped.covers(module.names) else None

    def matrix_name(self, stored: str, entry: Entry) -> str | None:
        return stored.rpartition("_")[0] if stored.endswith(("_proj_blocks", "_proj_scales")) else None

    def matrix(self, found: Found, scheme: Scheme) -> Matrix:
        return _StackedExperts(found, scheme)


class Mxfp4Matrix(Matrix):
    """As compressed-tensors has it: [outputs, inputs / 2] bytes, each with two neighbours."""

    def _check(self) -> Shape:
        self._weights, self._scales = f"{self.name}_packed", f"{self.name}_scale"
        *leading, pairs = self._expect(self._weights, ["U8"], ranks=(2, 3))
        if 2 * pairs % _GROUP:
            raise self._error(self._weights, f"has {2 * pairs} inputs, which are not whole groups of {_GROUP}")
        self._expect(self._scales, EXPONENTS, (*leading, 2 * pairs // _GROUP))
        return *leading, 2 * pairs

    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        groups = slice(inputs.start // _GROUP, -(-inputs.stop // _GROUP))
        first = groups.start * _GROUP
        return unpack(self._bytes(stack, outputs, groups), 4)[:, inputs.start - first : inputs.stop - first]

    def _bytes(self, stack: Stack, outputs: slice, groups: slice) -> Tensor:
        return self._read(self._weights, *stack, outputs, slice(groups.start * _GROUP // 2, groups.stop * _GROUP // 2))

    def _grid(self, stack: Stack, rows: slice) -> Grid:
        return Grid(self._as_scales(self._scales, self._read(self._scales, *stack, rows)))

    def _as_floats(self, numbers: Tensor) -> Tensor:
        values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.float32)
        return values.index_select(0, numbers.flatten().int()).view(numbers.shape)


class _StackedExperts(Mxfp4Matrix):
    """Stored as [experts, outputs, groups, 16] bytes. It shows the unquantized shape, [experts, inputs, outputs]."""

    def _check(self) -> Shape:
        self._weights, self._scales = f"{self.name}_blocks", f"{self.name}_scales"
        experts, outputs, groups, _ = self._expect(self._weights, ["U8"], ranks=[4])
        self._expect(self._weights, ["U8"], (experts, outputs, groups, _GROUP // 2))
        self._expect(self._scales, EXPONENTS, (experts, outputs, groups))
        return experts, outputs, groups * _GROUP

    def _bytes(self, stack: Stack, outputs: slice, groups: slice) -> Tensor:
        return self._read(self._weights, *stack, outputs, groups).flatten(1)

    @property
    def _is_transposed(self) -> bool:
        return True
