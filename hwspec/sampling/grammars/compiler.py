"""From a grammar's text to an llguidance matcher that stands at its start."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from hwspec.sampling.grammars.tokens import TokenTable

MAX_GRAMMAR_CHARS = 2**19  # of all that a request enforces: its schema or grammar, and its tools' schemas
CACHED_GRAMMARS, CACHED_CHARS = 128, 2**21
MAX_LEXER_STATES = 50_000  # of 1 to 2 KB each; a lexer that has more is replaced
# llguidance recurses along chains of references, and a thread's usual stack ends at a few thousand links, which would
# kill the process. This holds the longest chain that fits in a grammar. Only the part that is used takes memory.
STACK_BYTES = 2**30

# By a part of llguidance's message, where that would not help a user.
_PLAIN_FAULTS = {
    "NoExtension": "no token of this model can continue it",
    "coerce_one_of": "the alternatives of a oneOf may overlap; use anyOf",
    "Current row has": "it has too many ways to go on, as an object with hundreds of optional properties does",
}

_stack_size_lock = threading.Lock()  # Python has one setting for all new threads


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's JSON form. Another process gets only the text, and compiles it again."""

    source: str
    compiled: Compiled | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self.source,)

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(self.source.encode()).digest()


@dataclass
class Compiled:
    """What all sequences with one grammar share.

    A matcher's copies share its lexer, which grows with use. When one of them takes it past a limit, it fails for all.
    """

    start: Any  # an `LLMatcher` that is only ever copied; for a bad grammar it is in its error state
    table: TokenTable
    compile_again: Callable[[], Future[Compiled]]

    def renew(self) -> None:
        """Start again with a new lexer."""
        self.start = self.compile_again().result().start


class Compiler:
    """Compiles grammars for one model, each on a thread of its own, and caches them. Any thread may call it."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self._tokenizer: Any = None
        self._cache: OrderedDict[str, Future[Compiled]] = OrderedDict()  # the one that was used last is last
        self._cache_lock, self._tokenizer_lock = threading.Lock(), threading.Lock()

    def compile(self, source: str) -> Future[Compiled]:
        with self._cache_lock:
            self._cache[source] = future = self._cache.pop(source, None) or self._start_thread(source)
            while len(self._cache) > CACHED_GRAMMARS or sum(map(len, self._cache)) > CACHED_CHARS:
                self._cache.popitem(last=False)
        return future

    def _start_thread(self, source: str) -> Future[Compiled]:
        future: Future[Compiled] = Future()
        future.set_running_or_notify_cancel()  # Several callers may wait for it, so none of them may cancel it.

        def run() -> None:
            try:
                future.set_result(Compiled(self._matcher(source), self.table, partial(self._start_thread, source)))
            except BaseException as error:  # A panic in Rust is no `Exception`.
                future.set_exception(RuntimeError(f"llguidance failed: {error}"))

        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                threading.Thread(target=run, name="hwspec-grammar", daemon=True).start()
            finally:
                threading.stack_size(usual)
        return future

    def _matcher(self, source: str) -> Any:
        import llguidance

        with self._tokenizer_lock:
            self._tokenizer = self._tokenizer or self.table.for_llguidance()
        limits = llguidance.LLParserLimits(max_lexer_states=MAX_LEXER_STATES, verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first mask is the slowest, and shows a grammar that nothing matches.
        return matcher


def fault_of(matcher: Any) -> str:
    """Why a matcher is in its error state, on one line."""
    message = matcher.get_error().replace("<non-verbose/>", "")
    if plain := next((words for sign, words in _PLAIN_FAULTS.items() if sign in message.partition("\n")[0]), None):
        return plain
    # The message quotes the grammar in numbered lines, and points into them with carets.
    lines = [line.strip() for line in message.splitlines()]
    return " ".join(line for line in lines if line.strip("^") and not line.partition(" |")[0].isdecimal())[:500]
