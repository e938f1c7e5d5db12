"""What a worker is for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from hwspec.models.drafters.eagle.spec import HeadSpec

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Role:
    """A worker gets this once, before it takes its device. The default is a target that nothing drafts for."""

    is_draft: bool = False  # if so, the slots and the sampler are another worker's
    state_layers: tuple[int, ...] = ()  # the layers whose inputs `forward` returns too; needs `hidden_states`
    tree_columns: int = 0  # the most columns of a `Window.tree_mask`: a hint, for a backend that prepares shapes
    head: HeadSpec | None = None  # the EAGLE head that the worker holds, as fitted to its target


class RoleField(Generic[T]):
    """An attribute of a worker that stands for the field of the same name in its `role`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, worker: Any, owner: Any = None) -> T:
        return getattr((owner if worker is None else worker).role, self._name)

    def __set__(self, worker: Any, value: T) -> None:
        worker.role = replace(worker.role, **{self._name: value})
