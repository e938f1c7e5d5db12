"""A quantized checkpoint, with the names and shapes that it would have if it were not quantized."""

from __future__ import annotations

import re
import reprlib

from hwspec.errors import InvalidInputError
from hwspec.models.formats.quantized.matrix import Found, Matrix
from hwspec.models.formats.quantized.method import Method, Module
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Tensors
from hwspec.ops.packed import Weight

# What quantizing activations or the KV cache would take. Neither is done, so these are left out.
_OF_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$",
)


class QuantizedTensors(Tensors):
    """Opening it checks every quantized matrix, by its headers and its small tensors of shapes and groups."""

    def __init__(self, checkpoint: Tensors, method: Method) -> None:
        self.name, self.config = checkpoint.name, checkpoint.config
        self._checkpoint, self._method = checkpoint, method
        names = {method.matrix_name(stored, entry): stored for stored, entry in checkpoint.entries.items()}
        self._matrices = {name: self._matrix(Found(checkpoint, name, stored)) for name, stored in names.items() if name}
        if method.schemes and not self._matrices:
            raise InvalidInputError(
                f"{method.where} says {method.name!r}, but checkpoint {self.name!r} has no tensor in that format; if "
                "its weights are not quantized, remove that field"
            )

        claimed = {stored for matrix in self._matrices.values() for stored in matrix.stored}
        others = {name: entry for name, entry in checkpoint.entries.items() if name not in claimed}
        if twice := sorted(others.keys() & self._matrices.keys()):
            raise InvalidInputError(f"{others[twice[0]].file} has {twice[0]!r}, which is also stored quantized")
        plain = {name: entry for name, entry in others.items() if not _OF_ACTIVATIONS.search(name)}
        self.entries = plain | {name: matrix.entry for name, matrix in self._matrices.items()}
        self.notice = self._notice(has_activation_scales=len(plain) < len(others))

    def read(self, name: str, *part: int | slice) -> Weight:
        return self._matrices[name].read(*part) if name in self._matrices else self._checkpoint.read(name, *part)

    def _matrix(self, found: Found) -> Matrix:
        """Shapes choose among the config's schemes before names do: a config may know a module by an older name."""
        method, name = self._method, found.name
        fitting: dict[Scheme | None, Matrix] = {}
        errors: dict[Scheme | None, InvalidInputError] = {}
        for scheme in method.schemes:
            try:
                fitting[scheme] = method.matrix(found, scheme)
            except InvalidInputError as error:
                errors[scheme] = error
        if len(fitting) == 1:
            return next(iter(fitting.values()))
        named = method.scheme_of(Module([name.removesuffix(".weight")]))
        if fitting:
            return fitting.get(named) or next(iter(fitting.values()))
        if errors:
            raise errors.get(named) or next(iter(errors.values()))
        raise InvalidInputError(f"checkpoint {self.name!r} has {name!r} quantized, but {method.where} has no scheme")

    def _notice(self, has_activation_scales: bool) -> str | None:
        method, sentences = self._method, [self._checkpoint.notice]
        if method.unapplied or has_activation_scales:
            asked_by = ", ".join(dict.fromkeys(method.unapplied)) or "its stored scales"
            sentences.append(
                f"{self.name!r} is made for quantized activations or a quantized KV cache ({asked_by}). Only its "
                "weights are quantized here, so its output can differ slightly from other engines'."
            )
        if method.unknown:
            sentences.append(
                f"{method.where} has fields that are not known, and not used: {reprlib.repr(method.unknown)}."
            )
        return " ".join(filter(None, sentences)) or None
