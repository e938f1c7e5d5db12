"""A base model's tensors with an adapter merged into them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hwspec.models.formats.lora.adapter import Adapter
from hwspec.models.formats.lora.coverage import check_coverage
from hwspec.models.formats.lora.edits import Edit
from hwspec.models.formats.lora.fitting import Fitter
from hwspec.models.formats.lora.names import EMBEDDING, LM_HEAD, Parameter, Piece, find_parameters
from hwspec.models.spec import MAX_LAYERS
from hwspec.models.weights.extras import layer_of
from hwspec.models.weights.tensors import Entry, Tensors
from hwspec.ops.packed import Weight, expanded

_ALL = slice(None)
_STORED_NAMES = {EMBEDDING: f"model.{EMBEDDING}", LM_HEAD: LM_HEAD}  # for the tied one that a checkpoint leaves out


class Merged(Tensors):
    """A tensor is merged when it is read, in float32. One that the adapter leaves alone comes as the base stores it."""

    def __init__(self, base: Tensors, adapter: Adapter, name: str) -> None:
        self._base, self._adapter, self.name = base, adapter, name
        self.config = adapted_config(base.config, adapter)
        self.entries: dict[str, Entry] = dict(base.entries)
        self._aliases: dict[str, str] = {}  # {a tied name that the base does not store: the one that it does}
        self._edits: dict[str, tuple[Edit, Piece]] = {}  # by stored name

        parameters = find_parameters(base)
        is_tied = self._tie(parameters)
        edits = Fitter(adapter, parameters, base.config.get("model_type")).edits(is_tied)
        check_coverage(adapter, _in_use(parameters, base.config))
        for common_name, edit in edits.items():
            for piece in parameters[common_name].pieces:
                self._add(edit, piece, parameters[common_name])
        if not adapter.unties:
            self.entries = {name: entry for name, entry in self.entries.items() if name not in self._aliases}
        self.notice = " ".join(filter(None, (base.notice, self._expansion_notice()))) or None

    def read(self, name: str, *part: int | slice) -> Weight:
        if name not in self._edits:
            return self._base.read(self._aliases.get(name, name), *part)
        shape, picks_one = self.entries[name].shape, bool(part) and isinstance(part[0], int)
        if len(shape) == 3 and not picks_one:
            return torch.stack([self._merge(name, expert) for expert in range(shape[0])])[part].contiguous()
        if len(shape) == 3 or (len(shape) == 2 and not picks_one and self._edits[name][0].works_on_parts):
            return self._merge(name, *part)
        return self._merge(name)[part].contiguous()

    def _merge(self, name: str, *part: Any) -> Tensor:
        """A vector, or some rows and columns of one matrix. Of a stack, `part` begins with the expert."""
        (edit, piece), adapter, shape = self._edits[name], self._adapter, self.entries[name].shape
        weight = self._unedited(name, *part).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if edit.tokens:
            edit.tokens.write_to(weight, adapter)
        if edit.low_rank:
            place: list[Any] = [*part, _ALL, _ALL] if len(shape) == 3 else [piece.expert or 0, *part, _ALL, _ALL]
            expert, rows, columns = place[:3]
            own = range(piece.first_row, piece.first_row + shape[-2])[rows]
            edit.low_rank.add_to(weight, adapter, expert, slice(own.start, own.stop, own.step), columns)
        if edit.added_bias:
            weight.add_(adapter.read(edit.added_bias[0]).float(), alpha=edit.added_bias[1])
        if not weight.sum().isfinite():
            raise adapter.error(f"gives {name!r} values that are not finite; its training may have diverged")
        return weight

    def _unedited(self, name: str, *part: int | slice) -> Tensor:
        edit, piece = self._edits[name]
        if edit.replacement is None:
            return expanded(self._base.read(self._aliases.get(name, name), *part))
        whole = self._adapter.read(edit.replacement)
        if piece.expert is not None:
            whole = whole[piece.expert, piece.first_row : piece.first_row + self.entries[name].shape[0]]
        return whole[part]

    def _tie(self, parameters: dict[str, Parameter]) -> bool:
        """Whether the adapter changes a tied matrix. If that is stored under one name, this adds the other."""
        stored = [name for name in (EMBEDDING, LM_HEAD) if name in parameters]
        if not stored or not self._adapter.changes.keys() & {EMBEDDING, LM_HEAD}:
            return False
        if set(_stated(self._base.config, "tie_word_embeddings")) == {False}:
            return False
        first, *second = (parameters[name].pieces[0].stored for name in stored)
        if second:
            return self._base.are_equal(first, *second)
        missing = LM_HEAD if stored == [EMBEDDING] else EMBEDDING
        alias = self._adapter.changes[missing].name if missing in self._adapter.changes else _STORED_NAMES[missing]
        self._aliases[alias], self.entries[alias] = first, self.entries[first]
        parameters[missing] = Parameter(self.entries[first].shape, [Piece(alias)])
        return True

    def _add(self, edit: Edit, piece: Piece, parameter: Parameter) -> None:
        name, entry = piece.stored, self.entries[piece.stored]
        if name in self._edits:
            raise self._adapter.error(f"changes {name!r} twice: alone, and in the stack of all experts")
        first = parameter.pieces[0].stored
        if piece.expert is None and name != first and not self._base.are_equal(first, name):
            raise self._adapter.error(f"does not say whether it changes the base model's {first!r} or {name!r}")
        self._edits[name] = edit, piece
        if edit.replacement:
            self.entries[name] = Entry(edit.shape if piece.expert is None else entry.shape, "F32", self._adapter.path)
        else:  # The dtype stays, so that a base model's wrong one is still refused.
            self.entries[name] = Entry(entry.shape, entry.dtype, entry.file)

    def _expansion_notice(self) -> str | None:
        count = sum(entry.quantized for name, entry in self._base.entries.items() if name in self._edits)
        if not count:
            return None
        return (
            f"The adapter {self.name!r} changes {count} quantized tensors of {self._base.name!r}. They are expanded to "
            "be merged, and then take as much memory as unquantized ones, unless quantization is set."
        )


def _stated(config: dict[str, Any], field: str) -> list[int]:
    """The values of a flag or count in the language model's own config, if it has one, and in the whole model's."""
    sections = [section for section in (config.get("text_config"), config) if isinstance(section, dict)]
    return [section[field] for section in sections if isinstance(section.get(field), int)]


def _in_use(parameters: dict[str, Parameter], config: dict[str, Any]) -> dict[str, Parameter]:
    """Without the further layers in which some checkpoints keep a multi-token head, since PEFT never saw those."""
    num_layers = next(iter(_stated(config, "num_hidden_layers")), MAX_LAYERS)
    return {name: parameter for name, parameter in parameters.items() if (layer_of(name) or 0) < num_layers}


def adapted_config(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """The base model's config.json, as it would be saved with the merged weights."""
    changes: dict[str, Any] = {"tie_word_embeddings": False} if adapter.unties else {}
    sizes = {"vocab_size": adapter.vocab_size} if adapter.vocab_size else {}
    if not isinstance(text := config.get("text_config"), dict):
        return config | changes | sizes
    outer_sizes = sizes if "vocab_size" in config else {}
    return config | changes | outer_sizes | {"text_config": text | changes | sizes}
