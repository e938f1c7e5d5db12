"""What each `quant_method` implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from hwspec.models.formats.patterns import Patterns
from hwspec.models.formats.quantized.fields import Fields
from hwspec.models.formats.quantized.matrix import Found, Matrix
from hwspec.models.formats.quantized.module_list import ModuleList
from hwspec.models.formats.quantized.scheme import Scheme
from hwspec.models.weights.tensors import Entry

MAX_SCHEMES = 64  # different ones in a config


class Module(NamedTuple):
    """A matrix's module, by every name that a config may know it under."""

    names: Sequence[str]

    @property
    def is_lm_head(self) -> bool:
        return self.names[0].endswith("lm_head")

    @property
    def is_embedding(self) -> bool:
        return self.names[0].endswith("embed_tokens")

    @property
    def is_in_a_layer(self) -> bool:
        return not (self.is_lm_head or self.is_embedding)


class Method(ABC):
    """A checked `quantization_config`.

    The files decide which matrices are quantized. `scheme_of` foretells that before they are downloaded, and settles
    which scheme a matrix has if its tensors fit several.
    """

    name: ClassVar[str]  # for `ModelSpec.formats`
    harmless_fields: ClassVar[tuple[str, ...]] = ()  # these only record how it was made, or choose another's kernels

    def __init__(self, fields: Fields) -> None:
        self.where = fields.where
        self.schemes: list[Scheme] = []  # all that a matrix may have
        self.unapplied: list[str] = []  # the fields that ask to quantize activations or the KV cache
        self._patterns = Patterns(fields.where)
        self._read_fields(fields)
        self.unknown = fields.unread(self.harmless_fields)

    @abstractmethod
    def _read_fields(self, fields: Fields) -> None:
        """Honour or refuse each field."""

    @abstractmethod
    def scheme_of(self, module: Module) -> Scheme | None:
        """None if the config leaves the module unquantized."""

    @abstractmethod
    def matrix_name(self, stored: str, entry: Entry) -> str | None:
        """If a stored tensor shows that a matrix is quantized, the name that the matrix would have otherwise."""

    @abstractmethod
    def matrix(self, found: Found, scheme: Scheme) -> Matrix:
        """Raises if the stored tensors do not fit the scheme."""

    def _module_list(self, fields: Fields, *names: str) -> ModuleList:
        return ModuleList([entry for name in names for entry in fields.names(name)], self._patterns)
