"""compressed-tensors, as LLM Compressor writes it."""

from __future__ import annotations

from collections.abc import Collection

from hwspec.errors import InvalidInputError
from hwspec.models.formats.quantized.fields import MAX_NAMES, Fields
from hwspec.models.formats.quantized.matrix import Found, Matrix
from hwspec.models.formats.quantized.method import MAX_SCHEMES, Method, Module
from hwspec.models.formats.quantized.mxfp4 import MXFP4, Mxfp4Matrix
from hwspec.models.formats.quantized.scaled import PackedMatrix, ScaledMatrix, name_of_matrix
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Entry

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_PATTERN = "re:"
_BAKED_IN = ("weight_input", "weight_output")  # A transform at these places is already part of the stored weights.


class CompressedTensors(Method):
    name = "compressed-tensors"
    # Whatever the status says, a matrix that was not compressed is refused for its dtype.
    harmless_fields = (
        *("format", "version", "global_compression_ratio", "quantization_status"),
        *("run_compressed", "dequantize", "use_optimized_inference"),
    )

    def _read_fields(self, fields: Fields) -> None:
        fields.nested("sparsity_config").choice("format", ["dense"], "dense")
        _refuse_transforms_of_activations(fields.nested("transform_config"))
        if fields.get("kv_cache_scheme"):
            self.unapplied.append("kv_cache_scheme")
        self._targets: dict[str, Scheme | None] = {}
        groups = fields.nested("config_groups")
        for name in groups.raw:
            self._read_group(groups.nested(name), fields)
        self.schemes = list(dict.fromkeys(filter(None, self._targets.values())))
        if len(self.schemes) > MAX_SCHEMES or len(self._targets) > MAX_NAMES:
            raise InvalidInputError(f"{groups.where} has more than {MAX_SCHEMES} schemes or {MAX_NAMES} targets")
        self._ignored = set(fields.names("ignore"))
        self._target_patterns, self._ignored_patterns = _patterns_among(self._targets), _patterns_among(self._ignored)

    def _read_group(self, group: Fields, whole: Fields) -> None:
        scheme = None
        if group.get("weights") is not None:
            (whole if group.get("format") is None else group).choice("format", _FORMATS)
            scheme = _scheme(group.nested("weights"))
        self._targets |= dict.fromkeys(group.names("targets"), scheme)
        self.unapplied += [name for name in ("input_activations", "output_activations") if group.get(name)]
        group.refuse_unread(["format"])

    def scheme_of(self, module: Module) -> Scheme | None:
        if self._best_match(module, self._ignored, self._ignored_patterns):
            return None
        target = self._best_match(module, self._targets, self._target_patterns)
        return self._targets[target] if target else None

    def _best_match(self, module: Module, targets: Collection[str], patterns: list[str]) -> str | None:
        """A module's own name comes before a pattern, and a pattern before its class."""
        for name in module.names:
            if name in targets:
                return name
        for pattern in patterns:
            if self._patterns.match(pattern.removeprefix(_PATTERN), module.names):
                return pattern
        torch_class = "Embedding" if module.is_embedding else "Linear"
        return torch_class if torch_class in targets else None

    def matrix_name(self, stored: str, entry: Entry) -> str | None:
        return name_of_matrix(stored, entry)

    def matrix(self, found: Found, scheme: Scheme) -> Matrix:
        if scheme == MXFP4:
            return Mxfp4Matrix(found, scheme)
        is_packed = not scheme.is_float and found.name not in found.checkpoint.entries
        return (PackedMatrix if is_packed else ScaledMatrix)(found, scheme)


def _patterns_among(targets: Collection[str]) -> list[str]:
    return sorted(target for target in targets if target.startswith(_PATTERN))


def _scheme(weights: Fields) -> Scheme:
    is_float = weights.choice("type", ["int", "float"], "int") == "float"
    weights.refuse("dynamic", "weights whose scales are not stored are not supported")
    outputs, inputs = _group(weights)
    order = weights.choice("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    scheme = Scheme(
        bits=weights.choice("num_bits", [4, 8] if is_float else range(2, 9), 8),
        is_float=is_float,
        group_outputs=outputs,
        group_inputs=inputs,
        symmetric=weights.flag("symmetric", True),
        reordered=order in (True, "group", "dynamic"),
        exponent_scales=is_float and inputs == MXFP4.group_inputs,
    )
    if is_float and scheme.bits == 4 and scheme != MXFP4:
        raise InvalidInputError(f"{weights.where} has 4-bit floats that are not MXFP4, in symmetric groups of 32")
    weights.refuse_unread(["observer", "observer_kwargs", "scale_dtype", "zp_dtype"])
    return scheme


def _group(weights: Fields) -> tuple[int | None, int | None]:
    """How many outputs and inputs share a scale."""
    size = weights.group_size("group_size", -1)
    implied = "tensor" if weights.get("group_size") is None else "group" if size else "channel"
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if (strategy == "group") != (size is not None):
        raise weights.refusal("group_size", "positive if, and only if, strategy is 'group'")
    if strategy == "block":
        return weights.block("block_structure")
    return None if strategy == "tensor" else 1, size


def _refuse_transforms_of_activations(transforms: Fields) -> None:
    groups = transforms.nested("config_groups")
    transforms.refuse_unread()
    for group in map(groups.nested, groups.raw):
        uses = group.get("apply")
        if not (
            isinstance(uses, list) and all(isinstance(use, dict) and use.get("location") in _BAKED_IN for use in uses)
        ):
            raise InvalidInputError(
                f"{group.where} transforms activations while the model runs, which is not supported"
            )
