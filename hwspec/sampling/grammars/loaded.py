"""The grammars that rank 0 holds for the driver's open requests."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from hwspec.sampling.grammars.compiler import Compiler, Grammar
from hwspec.sampling.grammars.cursor import Compiled, Cursor
from hwspec.sampling.grammars.tokens import TokenTable


@dataclass(frozen=True)
class GrammarChanges:
    """What the driver tells a worker about grammars, applied in the order of these fields."""

    table: TokenTable | None = None  # sent once, with the first grammar
    unused: tuple[bytes, ...] = ()  # keys
    needed: tuple[Grammar, ...] = ()  # No sequence with one of these is admitted before the worker reports it ready.


class LoadedGrammars:
    """A grammar from this process comes compiled. One from another is compiled in the background."""

    def __init__(self, table: TokenTable) -> None:
        self._compiler = Compiler(table)
        self._ready: dict[bytes, Compiled] = {}
        self._coming: dict[bytes, Future[Any]] = {}

    def apply(self, changes: GrammarChanges) -> None:
        for key in changes.unused:
            del self._ready[key]
        for grammar in changes.needed:
            future = self._coming[grammar.key] = Future() if grammar.start else self._compiler.compile(grammar.source)
            if grammar.start:
                future.set_result(grammar.start)

    def take_ready(self) -> tuple[bytes, ...]:
        """The keys of the grammars that have become ready since the last call."""
        keys = tuple(key for key, future in self._coming.items() if future.done())
        for key in keys:
            self._ready[key] = Compiled(self._coming.pop(key).result(), self._compiler.table)
        return keys

    def cursor(self, grammar: Grammar, num_prompt_tokens: int, stop_tokens: Collection[int]) -> Cursor:
        return Cursor(self._ready[grammar.key], num_prompt_tokens, stop_tokens)
