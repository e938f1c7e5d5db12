"""The lists of modules in a `quantization_config`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hwspec.models.formats.patterns import Patterns

_PATTERN_SIGNS = frozenset("*\\[(|^$+?")


class ModuleList:
    """A list such as `modules_to_not_convert`. An entry is some whole parts of a module's name, or a pattern.

    So "mlp.gate" covers "model.layers.0.mlp.gate" but not "model.layers.0.mlp.gate_proj".
    """

    def __init__(self, entries: Sequence[str], patterns: Patterns) -> None:
        self._patterns = patterns
        self._plain = {entry.strip(".") for entry in entries if _PATTERN_SIGNS.isdisjoint(entry)}
        # A leading star is a shell's wildcard, which some writers use.
        self._others = [re.sub(r"^\*", ".*", entry) for entry in entries if not _PATTERN_SIGNS.isdisjoint(entry)]

    def covers(self, names: Sequence[str]) -> bool:
        if any(not self._plain.isdisjoint(_runs_of_parts(name)) for name in names):
            return True
        return any(self._patterns.match(rf"(?:{pattern})(?:(?<=\.)|\.|$)", names) for pattern in self._others)


def _runs_of_parts(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop)]
