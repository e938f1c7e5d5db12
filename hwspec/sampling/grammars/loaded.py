"""The grammars that rank 0 holds for the driver's open requests."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakValueDictionary

from hwspec.sampling.grammars.compiler import Compiled, Compiler, Grammar
from hwspec.sampling.grammars.cursor import Cursor, Pace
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
        self._coming: dict[bytes, Future[Compiled]] = {}
        self._paces: WeakValueDictionary[int, Pace] = WeakValueDictionary()  # by request, while it has a cursor

    def apply(self, changes: GrammarChanges) -> None:
        for key in changes.unused:
            del self._ready[key]
        for grammar in changes.needed:
            if grammar.compiled:
                self._coming[grammar.key] = Future()
                self._coming[grammar.key].set_result(grammar.compiled)
            else:
                self._coming[grammar.key] = self._compiler.compile(grammar.source)

    def take_ready(self) -> tuple[bytes, ...]:
        """The keys of the grammars that have become ready since the last call."""
        keys = tuple(key for key, future in self._coming.items() if future.done())
        for key in keys:
            self._ready[key] = self._coming.pop(key).result()
        return keys

    def cursor(self, grammar: Grammar, request_id: int, num_prompt_tokens: int, stop_tokens: Collection[int]) -> Cursor:
        pace = self._paces.setdefault(request_id, Pace())
        return Cursor(self._ready[grammar.key], pace, num_prompt_tokens, stop_tokens)
