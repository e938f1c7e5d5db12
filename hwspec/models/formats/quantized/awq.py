"""AWQ, in the GEMM layout of AutoAWQ."""

from __future__ import annotations

from torch import Tensor

from hwspec.models.formats.quantized.bits import covering, unpack
from hwspec.models.formats.quantized.fields import Fields
from hwspec.models.formats.quantized.gptq import RECORDED_FIELDS, QweightMatrix, name_of_weight, read_autoround_fields
from hwspec.models.formats.quantized.matrix import Found, Grid, Matrix, Shape, Stack
from hwspec.models.formats.quantized.method import Method, Module
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Entry

_BITS = 4
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is


class Awq(Method):
    name = "awq"
    # The zeros are stored whatever `zero_point` and `sym` say.
    harmless_fields = (*RECORDED_FIELDS, "zero_point", "sym", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")

    def _read_fields(self, fields: Fields) -> None:
        for name in ("version", "format", "checkpoint_format"):
            fields.choice(name, ["gemm"], "gemm")
        if fields.get("backend") == "llm-awq":
            raise fields.refusal("backend", "one with the GEMM layout")
        fields.choice(fields.spelling("bits", "w_bit"), [_BITS], _BITS)
        fields.choice("pack_dtype", ["int32"], "int32")
        for name in ("desc_act", "dynamic", "rotation", "adapter"):
            fields.refuse(name, "it is not supported with AWQ")
        self.unapplied += read_autoround_fields(fields)
        group_size = fields.group_size(fields.spelling("group_size", "q_group_size"), 128)
        self.schemes = [Scheme(bits=_BITS, group_inputs=group_size, symmetric=False)]
        self._has_lm_head = fields.flag("lm_head")
        self._skipped = self._module_list(fields, "modules_to_not_convert")

    def scheme_of(self, module: Module) -> Scheme | None:
        is_wanted = module.is_in_a_layer or (module.is_lm_head and self._has_lm_head)
        return self.schemes[0] if is_wanted and not self._skipped.covers(module.names) else None

    def matrix_name(self, stored: str, entry: Entry) -> str | None:
        return name_of_weight(stored)

    def matrix(self, found: Found, scheme: Scheme) -> Matrix:
        return _AwqMatrix(found, scheme)


class _AwqMatrix(QweightMatrix):
    """`qweight` is [inputs, outputs] and `qzeros` is [groups, outputs], both packed along the outputs."""

    def _check(self) -> Shape:
        inputs, words = self._expect(self._weights, ["I32"], ranks=[2])
        outputs = words * len(_PLACES)
        groups = self.scheme.grid(outputs, inputs)[1]
        self._expect(self._zeros, ["I32"], (groups, words))
        self._expect_scales(self._scales, (groups, outputs))
        return outputs, inputs

    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        return self._by_output(self._weights, outputs, inputs)

    def _grid(self, stack: Stack, rows: slice) -> Grid:
        scales = self._as_scales(self._scales, self._read(self._scales, slice(None), rows))
        return Grid(scales.T, self._by_output(self._zeros, rows, slice(None)))

    def _by_output(self, name: str, outputs: slice, stored_rows: slice) -> Tensor:
        """[outputs, stored rows]."""
        words, wanted = covering(outputs, _BITS)
        by_place = unpack(self._read(name, stored_rows, words), _BITS).T.unflatten(0, (-1, len(_PLACES)))
        return by_place[:, _PLACES].flatten(0, 1)[wanted]
