"""Matching the names of modules against the regular expressions in a config, in bounded time and memory."""

from __future__ import annotations

import math
import re
import reprlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from hwspec.errors import InvalidInputError

MAX_PATTERN_LENGTH = 2**12
MAX_REPEATS = 2**12  # the product of a pattern's counts, as in "x{3}", which compiling writes out
MAX_MATCHING_SECONDS = 5.0  # of CPU time, for all of one config's patterns

_COUNT = re.compile(r"\{(\d+)")


class Patterns:
    """A config's regular expressions. They share a time limit, since a careless one can backtrack for years."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._compiled: dict[str, Any] = {}
        self._seconds_left = MAX_MATCHING_SECONDS

    def match(self, pattern: str, names: Iterable[str]) -> bool:
        """Whether the pattern matches the start of one of the names."""
        return bool(self._timed(pattern, lambda each, limit: any(each.match(name, timeout=limit) for name in names)))

    def fullmatch(self, pattern: str, name: str) -> Any:
        """The match of the whole name, or None."""
        return self._timed(pattern, lambda compiled, limit: compiled.fullmatch(name, timeout=limit))

    def _timed(self, pattern: str, matching: Callable[[Any, float], Any]) -> Any:
        """`matching` gets the compiled pattern, and the seconds that are left."""
        start = time.thread_time()
        try:
            compiled = self._compiled.get(pattern) or self._compile(pattern)
            if self._seconds_left <= 0:
                raise TimeoutError
            return matching(compiled, self._seconds_left)
        except TimeoutError:
            raise self._error(pattern, f"takes more than {MAX_MATCHING_SECONDS:g} seconds to match") from None
        finally:
            self._seconds_left -= time.thread_time() - start

    def _compile(self, pattern: str) -> Any:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it can stop a match.

        if len(pattern) > MAX_PATTERN_LENGTH:
            raise self._error(pattern, f"has more than {MAX_PATTERN_LENGTH} characters")
        if math.prod(max(int(count), 1) for count in _COUNT.findall(pattern)) > MAX_REPEATS:
            raise self._error(pattern, f"repeats more than {MAX_REPEATS} times")
        try:
            re.compile(pattern)  # The writers use `re`, so its syntax is all that a pattern needs.
            return self._compiled.setdefault(pattern, regex.compile(pattern))
        except (re.error, regex.error, RecursionError, OverflowError) as error:
            raise self._error(pattern, f"is not a regular expression ({error!r})") from None

    def _error(self, pattern: str, fault: str) -> InvalidInputError:
        return InvalidInputError(f"{self._where} has the pattern {reprlib.repr(pattern)}, which {fault}")
