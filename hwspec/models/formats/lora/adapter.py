"""An adapter's tensors, sorted by the parameter that they change. This needs nothing of the base model."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models.formats.lora.names import EMBEDDING, LM_HEAD, common_name
from hwspec.models.formats.lora.options import LoraOptions
from hwspec.models.weights.files import FLOATS, open_file
from hwspec.source import Source
from hwspec.source.adapter import ADAPTER_CONFIG

WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_NAME = 512

# The parts that a tensor can play in a parameter.
A, B = "lora_A", "lora_B"  # the low-rank factors
MAGNITUDE = "lora_magnitude_vector"  # DoRA's length of each output's weights
ADDED_BIAS = "lora_B.bias"
TOKENS = "trainable_tokens_delta"  # Despite the name, these rows replace the matrix's.
ORIGINAL = "base_layer"  # the parameter itself, saved again since it was resized or trained, as biases can be
COPY = "modules_to_save"  # a trained copy of the parameter, which is tied to no other

# {how a tensor's name ends: (its part, the module's parameter that it belongs to)}. The first match counts.
_ENDINGS = {
    "lora_A.weight": (A, "weight"),
    "lora_B.weight": (B, "weight"),
    "lora_embedding_A": (A, "weight"),
    "lora_embedding_B": (B, "weight"),
    "lora_magnitude_vector": (MAGNITUDE, "weight"),
    "lora_magnitude_vector.weight": (MAGNITUDE, "weight"),
    "lora_B.bias": (ADDED_BIAS, "bias"),
    "token_adapter.trainable_tokens_delta": (TOKENS, "weight"),
}
# PEFT's wrappers put these into a name.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.)")
# Beside a resized embedding PEFT saves the rows that training began with, which nothing reads.
_UNUSED_ENDING = ".trainable_tokens_original"
# The parameters of a layer's experts, in the order that PEFT wraps them.
_OF_EXPERTS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")


@dataclass
class Change:
    """What an adapter has for one parameter."""

    module: str  # as the adapter spells it, which is what its options' patterns match
    parameter: str  # within the module, such as "weight"
    tensors: dict[str, str] = field(default_factory=dict)  # {part: the tensor's name in the adapter's file}

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"

    @property
    def is_copy(self) -> bool:
        return COPY in self.tensors

    @property
    def original(self) -> str | None:
        return self.tensors.get(ORIGINAL)

    @property
    def replacement(self) -> str | None:
        """The tensor that takes the place of the base model's."""
        return self.tensors.get(COPY) or self.original


class Adapter:
    """Opening it reads the options and the header of the weights."""

    def __init__(self, options: LoraOptions, path: Path) -> None:
        self.options, self.path = options, path
        self._file = open_file(path)
        self.shapes = {name: header.shape for name, header in self._file.headers.items()}
        self.changes: dict[str, Change] = {}  # by common name
        for name, header in self._file.headers.items():
            if len(name) > _MAX_NAME or not name.isprintable():
                raise self.error(f"has a tensor whose name is too long or not printable: {name[:100]!r}")
            if header.dtype not in FLOATS:
                raise self.error(f"has {name!r} as {header.dtype}; only {', '.join(FLOATS)} load")
            if 0 in header.shape:  # Its other sizes could then be any, and one may become the vocabulary's.
                raise self.error(f"has {name!r}, which is empty; DeepSpeed's ZeRO-3 saves such unless it gathers them")
            if not name.endswith(_UNUSED_ENDING):
                self._add(name)
        self._drop_repeated_tokens()
        if not any(A in change.tensors for change in self.changes.values()):
            raise self.error("has no lora_A tensor, so it is not a LoRA adapter as PEFT saves one")

    def read(self, name: str) -> Tensor:
        """In its stored dtype. It may be the file's own memory, so it must not be changed."""
        return self._file.read(name)

    def error(self, problem: str) -> InvalidInputError:
        return InvalidInputError(f"the adapter's file {self.path} {problem}")

    @property
    def vocab_size(self) -> int | None:
        """The rows of the embedding or of `lm_head`, if the adapter holds one of them whole."""
        names = [self.changes[name].replacement for name in (EMBEDDING, LM_HEAD) if name in self.changes]
        return next((self.shapes[name][0] for name in names if name and len(self.shapes[name]) == 2), None)

    @cached_property
    def unties(self) -> bool:
        """Whether a tied embedding and `lm_head` come to differ. The embedding's trained tokens go to both."""
        embedding, lm_head = self._tensors_of(EMBEDDING), self._tensors_of(LM_HEAD)
        if embedding.keys() - {ORIGINAL, TOKENS} or lm_head.keys() - {ORIGINAL}:
            return True
        # Some trainers untie the two themselves.
        has_both = ORIGINAL in embedding and ORIGINAL in lm_head
        return has_both and not self._are_equal(embedding[ORIGINAL], lm_head[ORIGINAL])

    def _add(self, tensor: str) -> None:
        module, parameter, part = self._parse(tensor.removeprefix("base_model.model."))
        change = self.changes.setdefault(common_name(f"{module}.{parameter}"), Change(module, parameter))
        first = change.tensors.setdefault(part, tensor)
        if first != tensor and not self._are_equal(first, tensor):
            raise self.error(f"has both {first!r} and {tensor!r}, which name one tensor but differ")

    def _parse(self, name: str) -> tuple[str, str, str]:
        """The module, its parameter, and the tensor's part in that."""
        for ending, (part, parameter) in _ENDINGS.items():
            if name.endswith(f".{ending}"):
                module = _WRAPPERS.sub("", name.removesuffix(ending)).removesuffix(".")
                if part in (A, B):
                    parameter = self._wrapped_parameter(module, name)
                return module, parameter, part
        module, _, parameter = _WRAPPERS.sub("", name).rpartition(".")
        is_copy = self._is_saved_whole(module) and ".original_module." not in name
        return module, parameter, COPY if is_copy else ORIGINAL

    def _is_saved_whole(self, module: str) -> bool:
        """With `ensure_weight_tying`, PEFT lists only the embedding, and saves `lm_head` with it."""
        options = self.options
        if options.ensure_weight_tying and common_name(f"{module}.weight") == LM_HEAD:
            saved = {common_name(f"{name}.weight") for name in options.modules_to_save}
            return bool(saved & {EMBEDDING, LM_HEAD})
        return options.saves_whole(module)

    def _drop_repeated_tokens(self) -> None:
        """Beside a resized matrix that is tied, PEFT saves the embedding's trained tokens under `lm_head` too."""
        embedding, lm_head = self._tensors_of(EMBEDDING), self._tensors_of(LM_HEAD)
        if TOKENS in embedding and TOKENS in lm_head:
            is_listed = self.options.token_indices(self.changes[LM_HEAD].module, is_embedding=False)
            if not is_listed and self._are_equal(embedding[TOKENS], lm_head[TOKENS]):
                del lm_head[TOKENS]

    def _tensors_of(self, name: str) -> dict[str, str]:
        return self.changes[name].tensors if name in self.changes else {}

    def _are_equal(self, one: str, other: str) -> bool:
        return self._file.headers[one] == self._file.headers[other] and self.read(one).equal(self.read(other))

    def _wrapped_parameter(self, module: str, name: str) -> str:
        """A tensor's name does not say which of `target_parameters` it is for.

        PEFT wraps the module once for each, so the one that came first has the most "base_layer" in its name.
        """
        parameters = _OF_EXPERTS if module.endswith(".experts") else ("weight",)
        targeted = [each for each in parameters if self.options.targets_parameter(f"{module}.{each}")]
        depth = name.count(".base_layer")
        if depth >= max(len(targeted), 1):
            raise self.error(f"has {name!r}, which is for no parameter that hwspec finds in target_parameters")
        return targeted[-1 - depth] if targeted else "weight"


def read_options(source: Source) -> LoraOptions:
    return LoraOptions(source.fetch(ADAPTER_CONFIG) / ADAPTER_CONFIG)


def find_weights(source: Source) -> Path | None:
    """Download the adapter's weights."""
    paths = (source.fetch(file) / file for file in WEIGHTS_FILES)
    return next((path for path in paths if path.is_file()), None)
