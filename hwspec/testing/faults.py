"""The two ways that a check ends other than by passing."""

from __future__ import annotations


class Fault(Exception):
    """The backend broke the contract. The message says what was seen."""


class NotSupported(Exception):
    """The check is about something that the backend does not claim, or openly refuses."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Fault(fault)
