"""What a worker is for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from hwspec.models.drafters.spec import HeadSpec

T = TypeVar("T")
_STORED_AS = "_hwspec_role"


@dataclass(frozen=True, kw_only=True)
class Role:
    """A worker gets this before it takes its device. The default is a target that nothing drafts for.

    Only `tree_columns` can change later, and before loading: leaves need slots on the host, which the device decides.
    """

    is_draft: bool = False  # if so, the slots and the sampler are another worker's
    state_layers: tuple[int, ...] = ()  # the layers whose inputs `forward` returns too; needs `hidden_states`
    tree_columns: int = 0  # the most columns of a `Window.tree_mask`: a hint, for a backend that prepares shapes
    head: HeadSpec | None = None  # what the worker holds, if that reads its target's hidden states
    max_draft: int = 0  # the most tokens in a chain that may be rejected

    @property
    def max_unsettled(self) -> int:
        """In a recurrent layer: a draft, and the last known token, which a later pass may compute again."""
        return self.max_draft + 1


_UNASSIGNED = Role()


def role_of(worker: object) -> Role:
    return getattr(worker, _STORED_AS, _UNASSIGNED)


def assign_role(worker: Any, role: Role) -> None:
    """Tell a `ModelWorker` what it is for. This is no method, so that it takes no name from a backend's class."""
    for name in ("is_draft", "state_layers", "tree_columns"):
        setattr(worker, name, getattr(role, name))  # for a backend that declares the attribute again itself
    setattr(worker, _STORED_AS, role)
    if role.head:
        worker.spec = role.head


class RoleField(Generic[T]):
    """An attribute of a worker that stands for the field of the same name in its role."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, worker: Any, owner: Any = None) -> T:
        return getattr(role_of(worker), self._name)

    def __set__(self, worker: Any, value: T) -> None:
        changed: dict[str, Any] = {self._name: value}
        setattr(worker, _STORED_AS, replace(role_of(worker), **changed))
