"""Fitting an adapter to its base model: each tensor gets its place, and its shape is checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from hwspec.models.families.registry import all_families
from hwspec.models.formats.conv1d import CONV1D_MODELS
from hwspec.models.formats.lora.adapter import ADDED_BIAS, MAGNITUDE, TOKENS, A, Adapter, B, Change
from hwspec.models.formats.lora.edits import Edit, LowRank, Tokens
from hwspec.models.formats.lora.names import EMBEDDING, LM_HEAD, Parameter

_BY_TOKEN = (EMBEDDING, LM_HEAD, "lm_head.bias")


class Fitter:
    """Turns each `Change` into an `Edit` of the base model's parameter."""

    def __init__(self, adapter: Adapter, parameters: Mapping[str, Parameter], model_type: object) -> None:
        self._adapter, self._options = adapter, adapter.options
        self._parameters, self._model_type = parameters, model_type

    def edits(self, is_tied: bool) -> dict[str, Edit]:
        """By common name."""
        for name, change in self._adapter.changes.items():
            self._check_place(name, change)
        edits = {name: self._edit(name, change) for name, change in self._adapter.changes.items()}
        if is_tied:
            edits |= self._tied_edits(edits)
        for name in _BY_TOKEN:
            is_replaced = name in edits and edits[name].replacement
            if name in self._parameters and not is_replaced and self._shape(name) != self._parameters[name].shape:
                raise self._adapter.error(f"changes the vocabulary to {self._shape(name)[0]} tokens, but lacks {name}")
        return edits

    def _check_place(self, name: str, change: Change) -> None:
        if name in self._parameters:
            return
        if tensor := change.tensors.get(ADDED_BIAS):
            raise self._adapter.error(f"has {tensor!r}, but lora_bias cannot be merged into a layer without a bias")
        tensor = next(iter(change.tensors.values()))
        raise self._adapter.error(f"has the tensor {tensor!r}, but the base model has no {change.name!r}")

    def _edit(self, name: str, change: Change) -> Edit:
        shape, tensors = self._shape(name), change.tensors
        if change.replacement:
            self._expect(change.replacement, shape)
        has_factors = tensors.keys() & {A, B, MAGNITUDE}
        return Edit(
            shape,
            change.replacement,
            self._tokens(name, change) if TOKENS in tensors else None,
            self._low_rank(name, change) if has_factors else None,
            self._added_bias(change, shape) if ADDED_BIAS in tensors else None,
        )

    def _tied_edits(self, edits: Mapping[str, Edit]) -> dict[str, Edit]:
        """Both names stand for one matrix, which the adapter may have saved again under either."""
        changes = [self._adapter.changes[name] for name in (EMBEDDING, LM_HEAD) if name in edits]
        originals = [change.original for change in changes if change.original]
        embedding, lm_head = (edits.get(name, Edit(self._shape(name))) for name in (EMBEDDING, LM_HEAD))
        if not lm_head.tokens and not (LM_HEAD in edits and changes[-1].is_copy):
            lm_head = replace(lm_head, tokens=embedding.tokens)
        tied = {
            name: replace(edit, replacement=edit.replacement or next(iter(originals), None))
            for name, edit in ((EMBEDDING, embedding), (LM_HEAD, lm_head))
        }
        return {name: edit for name, edit in tied.items() if edit != Edit(edit.shape)}

    def _shape(self, name: str) -> tuple[int, ...]:
        shape, vocab_size = self._parameters[name].shape, self._adapter.vocab_size
        return (vocab_size, *shape[1:]) if vocab_size and name in _BY_TOKEN else shape

    def _tokens(self, name: str, change: Change) -> Tokens:
        indices, shape = self._options.token_indices(change.module, name == EMBEDDING), self._shape(name)
        self._expect(change.tensors[TOKENS], (len(indices), *shape[1:]), "trainable_token_indices")
        if len(set(indices)) < len(indices) or max(indices, default=0) >= shape[0]:
            raise self._adapter.error(f"needs trainable_token_indices that all differ, and are below {shape[0]}")
        return Tokens(tuple(indices), change.tensors[TOKENS])

    def _added_bias(self, change: Change, shape: tuple[int, ...]) -> tuple[str, float]:
        tensor = change.tensors[ADDED_BIAS]
        if not self._options.lora_bias:
            raise self._adapter.error(f"has {tensor!r}, although lora_bias is false")
        self._expect(tensor, shape)
        return tensor, self._options.scale(change.module)

    def _low_rank(self, name: str, change: Change) -> LowRank:
        options, tensors, shape = self._options, change.tensors, self._shape(name)
        is_parameter = options.targets_parameter(change.name)
        self._check_factors(change, len(shape), is_parameter)
        if len(shape) == 3:
            transposed = self._stacks_are_transposed
        else:
            # `fan_in_fan_out` does not tell, since PEFT overwrites it with the kind of the last layer that it wrapped.
            transposed = name == EMBEDDING or (self._model_type in CONV1D_MODELS and name != LM_HEAD)
            transposed &= not is_parameter
        matched = change.name if is_parameter else change.module
        num_experts = shape[0] if len(shape) == 3 else 1
        rows, columns = shape[-2:]
        outputs, inputs = (columns, rows) if transposed else (rows, columns)
        width = options.rank(matched) * num_experts
        self._expect(tensors[A], (width, inputs), "r, rank_pattern")
        self._expect(tensors[B], (outputs, width), "r, rank_pattern")
        if options.use_dora:
            self._expect(tensors[MAGNITUDE], (outputs,))
        return LowRank(tensors[A], tensors[B], options.scale(matched), transposed, num_experts, tensors.get(MAGNITUDE))

    def _check_factors(self, change: Change, num_dimensions: int, is_parameter: bool) -> None:
        for part in (A, B, MAGNITUDE) if self._options.use_dora else (A, B):
            if part not in change.tensors:
                raise self._adapter.error(f"has no {part} for {change.name!r}")
        if MAGNITUDE in change.tensors and not self._options.use_dora:
            raise self._adapter.error(f"has {change.tensors[MAGNITUDE]!r}, although use_dora is false")
        is_stack = num_dimensions == 3 and is_parameter and not self._options.use_dora
        if num_dimensions != 2 and not is_stack:
            raise self._adapter.error(f"has factors for {change.name!r}, which is not a matrix, and cannot be merged")

    @cached_property
    def _stacks_are_transposed(self) -> bool:
        """Whether A goes with the rows of each expert's stored matrix. All stacks agree, and any oblong one tells."""
        for name, change in self._adapter.changes.items():
            shape = self._parameters[name].shape
            if len(shape) == 3 and shape[1] != shape[2] and A in change.tensors:
                return self._adapter.shapes[change.tensors[A]][-1:] == shape[1:2]
        # PEFT once took every stack for [experts, inputs, outputs]. Since 0.19.1 it asks the model.
        version, family = self._options.peft_version, all_families().get(str(self._model_type))
        if version and version < (0, 19):
            return True
        if family and version >= (0, 19, 1):
            return bool(family.layout.transposed)
        if family and family.layout.transposed and not version:
            return True
        raise self._adapter.error(
            "changes only square matrices of the experts, and its peft_version does not settle which side is the "
            "input; merge it with the version of PEFT that trained it"
        )

    def _expect(self, tensor: str, shape: tuple[int, ...], fields: str = "") -> None:
        if (found := self._adapter.shapes[tensor]) != shape:
            cause = f"{fields} and the base model imply" if fields else "the base model implies"
            raise self._adapter.error(f"has {tensor!r} in shape {found}; {cause} {shape}")
