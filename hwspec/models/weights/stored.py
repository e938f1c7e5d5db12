"""Reading a checkpoint by the roles of its tensors, whatever its family's layout."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hwspec.errors import InvalidInputError
from hwspec.models import roles
from hwspec.models.roles import TensorName
from hwspec.models.spec import ModelSpec
from hwspec.models.weights.checkpoint import FLOATS, Checkpoint

_EMBEDDING, _LM_HEAD = roles.weight(roles.EMBEDDING), roles.weight(roles.LM_HEAD)
_DECODER_PARTS = ("model.layers.", f"{roles.FINAL_NORM}.", f"{roles.LM_HEAD}.")
_ROTATED = (roles.Q, roles.K, roles.Q_NORM, roles.K_NORM)


class _Place(NamedTuple):
    """Where a tensor of the spec is: in the stored tensor `name`, from row `first_row` of its `num_rows`."""

    name: str
    first_row: int
    num_rows: int


class StoredWeights:
    """Gives the tensors of `spec.tensor_shapes()`, with the spec's `Layout` undone."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint, self._spec, self._layers = checkpoint, spec, spec.layers
        self._stored_shapes = checkpoint.shapes
        self._stored_names = {self._without_prefix(name): name for name in self._stored_shapes}
        self._shapes = spec.tensor_shapes()
        self._shapes[_LM_HEAD] = self._shapes[_EMBEDDING]  # It may be stored even if the config ties it.

    def stores_lm_head(self) -> bool:
        return self._place(_LM_HEAD).name in self._stored_shapes

    def has_own_lm_head(self) -> bool:
        """Whether an `lm_head` is stored that differs from the embedding, whatever the config says of tying."""
        names = [self._place(name).name for name in (_LM_HEAD, _EMBEDDING)]
        if not all(name in self._stored_shapes for name in names):
            return False
        return not torch.equal(*map(self._checkpoint.read, names))

    def check(self, spec: ModelSpec) -> None:
        """Raise unless every tensor that `spec` needs is here, with the right shape."""
        checkpoint = self._checkpoint
        if "fc.weight" in self._stored_shapes:
            raise InvalidInputError(
                f"{checkpoint.name!r} is an EAGLE head; give it as the model of speculative_config, with method='eagle'"
            )
        for name, shape in spec.tensor_shapes().items():
            place = self._place(name)
            if place.name not in self._stored_shapes:
                why = " although tie_word_embeddings is false" if name == _LM_HEAD else ""
                raise InvalidInputError(f"checkpoint {checkpoint.name!r} has no tensor {place.name}{why}")
            where, expected = f"{place.name} in {checkpoint.file(place.name)}", (place.num_rows, *shape[1:])
            if (stored := self._stored_shapes[place.name]) != expected:
                raise InvalidInputError(f"{where} has shape {stored}; config.json implies {expected}")
            if (dtype := checkpoint.dtype(place.name)) not in FLOATS:
                raise InvalidInputError(f"{where} is {dtype}; only {', '.join(FLOATS)} load")

    def unread(self) -> list[str]:
        """The stored tensors of the decoder that the spec has no use for. Old checkpoints' RoPE tables do not count."""
        read = {self._place(name).name for name in self._shapes}
        return [
            stored
            for name, stored in self._stored_names.items()
            if stored not in read and name.startswith(_DECODER_PARTS) and ".rotary_emb." not in name
        ]

    def read(self, name: str, *part: slice) -> Tensor:
        """A whole tensor, or a part of it. A part of the queries or keys must hold whole attention heads."""
        place, num_rows = self._place(name), self._shapes[name][0]
        if place.num_rows != num_rows:
            start, stop, _ = (part[0] if part else slice(None)).indices(num_rows)
            part = (slice(place.first_row + start, place.first_row + stop), *part[1:])
        tensor = self._checkpoint.read(place.name, *part)

        role, layer, _ = TensorName.parse(name)
        if role in roles.NORMS and self._spec.layout.norm_offset:
            tensor = tensor.float() + self._spec.layout.norm_offset
        if role in _ROTATED and layer is not None:
            tensor = self._in_rotary_order(tensor, len(self._layers[layer].mixer.rope.frequencies))
        return tensor

    def _place(self, name: str) -> _Place:
        layout, wanted = self._spec.layout, TensorName.parse(name)
        stored_role = layout.renamed.get(wanted.role, wanted.role)
        stacked: tuple[str, ...] = (wanted.role,)
        for fused_role, parts in layout.fused.items():
            if wanted.role in parts:
                stored_role, stacked = fused_role, parts
        rows = [self._shapes[str(wanted._replace(role=role))][0] for role in stacked]
        stored = str(wanted._replace(role=stored_role))
        return _Place(self._stored_names.get(stored, stored), sum(rows[: stacked.index(wanted.role)]), sum(rows))

    def _without_prefix(self, stored: str) -> str:
        for prefix, plain in self._spec.layout.prefixes.items():
            if stored.startswith(prefix):
                return plain + stored.removeprefix(prefix)
        return stored

    def _in_rotary_order(self, tensor: Tensor, num_pairs: int) -> Tensor:
        """Reorder each attention head's rows for the ops, which rotate value i with value i + head_dim / 2.

        Queries and keys get the same order, so no score changes. With head_dim 8 and two pairs that rotate:

            halves        0 1 4 5 | 2 3 6 7
            interleaved   0 2 4 5 | 1 3 6 7
        """
        head_dim = self._spec.head_dim
        rotating, still = range(2 * num_pairs), range(2 * num_pairs, head_dim)
        if self._spec.layout.interleaved_rope:
            firsts, seconds = rotating[::2], rotating[1::2]
        else:
            firsts, seconds = rotating[:num_pairs], rotating[num_pairs:]
        order = [*firsts, *still[: len(still) // 2], *seconds, *still[len(still) // 2 :]]
        if order == sorted(order):
            return tensor
        return tensor.unflatten(0, (-1, head_dim))[:, order].flatten(0, 1)
