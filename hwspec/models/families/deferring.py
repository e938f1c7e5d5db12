"""Importing transformers' configs without its modeling code, which takes a sixth of a small model's start.

The configs' validators import `ACT2FN`, the table of activation functions, though few of them ever look at it. Its
module brings in transformers' weight loading, `torch.distributed.tensor` and sympy. The validators keep the table that
they get here, so only a command may do this: the library leaves its caller's process as it is.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

_MODULE = "transformers.activations"


def defer_activations() -> None:
    """Import the validators with a table that imports the real one at its first use."""
    sys.modules.setdefault(_MODULE, _StandIn(_MODULE))
    try:
        from transformers import LlamaConfig  # noqa: F401  (the validators' own module is not public)
    finally:
        _remove_stand_in()


class _DeferredTable(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _real_module().ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_real_module().ACT2FN)

    def __len__(self) -> int:
        return len(_real_module().ACT2FN)


class _StandIn(ModuleType):
    """Another version of transformers may want more of the module than the table. It then gets the real thing."""

    ACT2FN = _DeferredTable()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python's import asks every module for `__path__`
            raise AttributeError(name)
        return getattr(_real_module(), name)


def _real_module() -> ModuleType:
    _remove_stand_in()
    return import_module(_MODULE)


def _remove_stand_in() -> None:
    if isinstance(sys.modules.get(_MODULE), _StandIn):
        del sys.modules[_MODULE]
