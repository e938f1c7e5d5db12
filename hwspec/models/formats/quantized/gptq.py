"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.formats.conv1d import CONV1D_MODELS
from hwspec.models.formats.quantized.bits import covering, unpack, word_count
from hwspec.models.formats.quantized.fields import MAX_NAMES, Fields
from hwspec.models.formats.quantized.matrix import Found, Grid, Matrix, Shape, Stack
from hwspec.models.formats.quantized.method import MAX_SCHEMES, Method, Module
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Entry

# The settings of the search for good integers, and the choices of kernels. AWQ's writers record the same ones.
RECORDED_FIELDS = (
    *("damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "hyb_act", "mse", "meta"),
    *("dataset", "tokenizer", "model_seqlen", "batch_size", "pad_token_id", "cache_block_outputs"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "model_name_or_path", "model_file_base_name"),
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "pack_impl"),
    *("provider", "autoround_version", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "scale_dtype"),
    *("enable_minmax_tuning", "enable_quanted_input", "enable_norm_bias_tuning", "gradient_accumulate_steps"),
    *("low_gpu_mem_usage", "to_quant_block_names"),
)

_BITS = (2, 3, 4, 8)
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a word with a 1 in each place


class Gptq(Method):
    name = "gptq"
    harmless_fields = RECORDED_FIELDS

    def _read_fields(self, fields: Fields) -> None:
        fields.refuse("is_marlin_format", "Marlin's layout is not supported; use the plain GPTQ checkpoint")
        fields.refuse("rotation", "rotated weights are not supported")
        fields.refuse("adapter", "an adapter that corrects the quantization is not supported")
        fields.choice("pack_dtype", ["int32"], "int32")
        self.unapplied += read_autoround_fields(fields)
        version = fields.choice(fields.spelling("checkpoint_format", "format"), ["gptq", "gptq_v2"], "gptq")
        self.zeros_are_one_less = version == "gptq"
        self.is_from_gptqmodel = "gptqmodel" in str(fields.nested("meta").get("quantizer"))

        self._usual = _scheme(fields, Scheme(bits=0, group_inputs=128))
        self._overrides = self._read_overrides(fields.nested("dynamic"))
        self.schemes = list(dict.fromkeys([self._usual, *filter(None, self._overrides.values())]))
        if len(self.schemes) > MAX_SCHEMES:
            raise fields.refusal("dynamic", f"an object with at most {MAX_SCHEMES} different settings")
        self._has_lm_head = fields.flag("lm_head")
        self._skipped = self._module_list(fields, "modules_to_not_convert")
        listed = "modules_in_block_to_quantize"
        self._only = self._module_list(fields, listed) if fields.get(listed) else None

    def _read_overrides(self, dynamic: Fields) -> dict[str, Scheme | None]:
        """{pattern: its modules' scheme}. A pattern that begins with "-:" leaves its modules unquantized."""
        if len(dynamic.raw) > MAX_NAMES:
            raise InvalidInputError(f"{dynamic.where} has more than {MAX_NAMES} patterns")
        overrides: dict[str, Scheme | None] = {}
        for pattern in dynamic.raw:
            if pattern.startswith("-:"):
                overrides.setdefault(pattern.removeprefix("-:"), None)
                continue
            fields = dynamic.nested(pattern)
            overrides.setdefault(pattern.removeprefix("+:"), _scheme(fields, self._usual))
            fields.choice("pack_dtype", ["int32"], "int32")
            fields.refuse_unread(RECORDED_FIELDS)
        return overrides

    def scheme_of(self, module: Module) -> Scheme | None:
        if module.is_embedding or (module.is_lm_head and not self._has_lm_head) or self._skipped.covers(module.names):
            return None
        if module.is_in_a_layer and self._only and not self._only.covers(module.names):
            return None
        matches = (scheme for each, scheme in self._overrides.items() if self._patterns.match(each, module.names))
        return next(matches, self._usual)

    def matrix_name(self, stored: str, entry: Entry) -> str | None:
        return name_of_weight(stored)

    def matrix(self, found: Found, scheme: Scheme) -> Matrix:
        return _GptqMatrix(found, scheme, self)


def name_of_weight(stored: str) -> str | None:
    module, _, kind = stored.rpartition(".")
    return f"{module}.weight" if kind in ("qweight", "qzeros") else None


def read_autoround_fields(fields: Fields) -> list[str]:
    """AutoRound may add these to GPTQ's or AWQ's. The result is `Method.unapplied`."""
    fields.choice("data_type", ["int"], "int")
    return [] if fields.get("act_bits", 16) in (16, 32) else ["act_bits"]


def _scheme(fields: Fields, default: Scheme) -> Scheme:
    # With static groups, the inputs were quantized out of order but stayed in their own groups.
    reordered = fields.flag("desc_act", default.reordered) & (not fields.flag("static_groups"))
    return replace(
        default,
        bits=fields.choice("bits", _BITS, default.bits),
        group_inputs=fields.group_size("group_size", default.group_inputs or -1),
        symmetric=fields.flag("sym", default.symmetric),
        reordered=reordered,
    )


class QweightMatrix(Matrix):
    """GPTQ and AWQ give their tensors the same names."""

    def __init__(self, found: Found, scheme: Scheme) -> None:
        module = found.name.removesuffix(".weight")
        self._weights, self._zeros, self._scales = f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"
        self._index = f"{module}.g_idx"
        super().__init__(found, scheme)

    @property
    def _is_transposed(self) -> bool:
        return self._checkpoint.config.get("model_type") in CONV1D_MODELS and not self.name.endswith("lm_head.weight")


class _GptqMatrix(QweightMatrix):
    """`qweight` is [inputs, outputs], packed along the inputs. `qzeros` is [groups, outputs], packed along those."""

    def __init__(self, found: Found, scheme: Scheme, method: Gptq) -> None:
        self._method = method
        super().__init__(found, scheme)

    def _check(self) -> Shape:
        bits = self.scheme.bits
        words, outputs = self._expect(self._weights, ["I32"], ranks=[2])
        inputs = words * 32 // bits
        groups = self.scheme.grid(outputs, inputs)[1]
        self._expect(self._zeros, ["I32"], (groups, word_count(outputs, bits)))
        self._expect_scales(self._scales, (groups, outputs))
        self._expect_group_index(self._index, outputs, inputs)
        if (
            bits == 3
            and self._method.is_from_gptqmodel
            and self._method.zeros_are_one_less
            and not self.scheme.symmetric
        ):
            raise self._error(
                self._zeros,
                "has asymmetric 3-bit zeros from GPTQModel, whose offset cannot be checked; save it as 'gptq_v2'",
            )
        return outputs, inputs

    def _numbers(self, stack: Stack, outputs: slice, inputs: slice) -> Tensor:
        words, wanted = covering(inputs, self.scheme.bits)
        return unpack(self._read(self._weights, words, outputs).T, self.scheme.bits)[:, wanted]

    def _grid(self, stack: Stack, rows: slice) -> Grid:
        words, wanted = covering(rows, self.scheme.bits)
        zeros = self._unpack_zeros(self._read(self._zeros, slice(None), words))
        # A wrong checkpoint_format shifts every weight by one step, which nothing else would show.
        if self.scheme.symmetric and (zeros == zeros[0, 0]).all() and zeros[0, 0] != self.scheme.middle:
            raise self._error(
                self._zeros,
                f"has the zero {zeros[0, 0]} where sym implies {self.scheme.middle}; check checkpoint_format",
            )
        return Grid(self._as_scales(self._scales, self._read(self._scales, slice(None), rows)).T, zeros[:, wanted].T)

    def _unpack_zeros(self, words: Tensor) -> Tensor:
        bits = self.scheme.bits
        if not self._method.zeros_are_one_less:
            return unpack(words, bits)
        # GPTQModel subtracts its ones from the whole word, so a zero of 0 borrows from its neighbour.
        if self._method.is_from_gptqmodel and bits in _ONES:
            return unpack(words + _ONES[bits], bits)
        return (unpack(words, bits) + 1) & (2**bits - 1)
