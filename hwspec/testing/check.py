"""What a check is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hwspec.testing.rig import Rig


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Rig], None]
    fix: str  # what the author should do when it fails


def check(*, fix: str) -> Callable[[Callable[[Rig], None]], Check]:
    """Make a function in a module of `hwspec.testing.checks` part of the suite, under the function's name."""
    return lambda run: Check(run.__name__, run, fix)
