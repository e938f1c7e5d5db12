"""Holding sequences back until the worker has compiled their grammar, so that no step waits for that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from hwspec.engine.sequence import Sequence
from hwspec.sampling.grammars.compiler import Grammar
from hwspec.sampling.grammars.loaded import GrammarChanges
from hwspec.sampling.grammars.tokens import TokenTable
from hwspec.sampling.params import rules_of


class GrammarGate:
    """The driver's record of which grammars the worker has. The worker keeps each while a sequence uses it."""

    def __init__(self, table: Callable[[], TokenTable]) -> None:
        self._unsent_table: Callable[[], TokenTable] | None = table
        self._users: Counter[bytes] = Counter()  # by the key of each grammar that is ready or on its way
        self._held: dict[bytes, dict[Sequence, None]] = {}  # by the key of each grammar that is not ready, in order
        self._needed: list[Grammar] = []
        self._unused: list[bytes] = []

    @property
    def has_changes(self) -> bool:
        """Whether the worker has a grammar to hear of. That one is unused can wait for a step."""
        return bool(self._needed)

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)

    @property
    def num_held(self) -> int:
        return sum(map(len, list(self._held.values())))  # copied at once, since any thread may ask

    def enter(self, sequence: Sequence) -> bool:
        """Count a new sequence, and say whether it may be scheduled now. Otherwise `release` will return it."""
        if (grammar := rules_of(sequence.params).grammar) is None:
            return True
        if grammar.key not in self._users:
            self._held[grammar.key] = {}
            self._needed.append(grammar)
        self._users[grammar.key] += 1
        if grammar.key in self._held:
            self._held[grammar.key][sequence] = None
        return grammar.key not in self._held

    def leave(self, sequence: Sequence) -> bool:
        """Forget a sequence that ended or was aborted, and say whether the scheduler has it."""
        if (grammar := rules_of(sequence.params).grammar) is None:
            return True
        self._users[grammar.key] -= 1
        if grammar.key in self._held:
            del self._held[grammar.key][sequence]
            return False
        self._drop_if_unused(grammar.key)
        return True

    def take_changes(self) -> GrammarChanges | None:
        if not (self._needed or self._unused):
            return None
        table, self._unsent_table = self._unsent_table() if self._unsent_table else None, None
        changes = GrammarChanges(table, tuple(self._unused), tuple(self._needed))
        self._unused, self._needed = [], []
        return changes

    def release(self, ready: Iterable[bytes]) -> list[Sequence]:
        """The sequences that waited for these grammars."""
        released: list[Sequence] = []
        for key in ready:
            released += self._held.pop(key)
            self._drop_if_unused(key)
        return released

    def _drop_if_unused(self, key: bytes) -> None:
        if not self._users[key]:
            del self._users[key]
            self._unused.append(key)
