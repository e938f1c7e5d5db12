"""Following one sequence through its grammar, and along each path of its drafts."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hwspec.sampling.grammars.compiler import Compiled, fault_of

# A mask usually takes 0.2 ms. llguidance limits its work, except that it expands forced text whole, however long.
MASK_SECONDS, MAX_LATE_SECONDS = 0.02, 1


@dataclass
class Pace:
    """How far one request's masks have fallen behind `MASK_SECONDS` each. They hold up the whole batch."""

    late_seconds: float = 0.0

    @property
    def is_too_slow(self) -> bool:
        return self.late_seconds > MAX_LATE_SECONDS

    def add_mask(self, seconds: float) -> None:
        self.late_seconds = max(self.late_seconds + seconds - MASK_SECONDS, 0)


class _State:
    """The grammar after some tokens."""

    __slots__ = ("mask", "matcher", "origin", "successors")

    def __init__(self, matcher: Any, origin: Any) -> None:
        self.matcher, self.origin = matcher, origin  # `origin` is the `Compiled.start` whose lexer the matcher has
        self.mask: bytes | None = None  # bit t % 8 of byte t // 8 allows token t
        self.successors: dict[int, _State] = {}


class Cursor:
    """Where a sequence stands in its grammar. A `path` is draft tokens that follow the known ones.

    A matcher is never rolled back, since llguidance's next mask can then be stale. Each draft token gets a copy, and
    the copy of the last accepted one carries on. So a matcher sees the same calls with and without speculation.
    """

    def __init__(self, compiled: Compiled, pace: Pace, length: int, stop_tokens: Collection[int]) -> None:
        """`length` is the prompt's. `stop_tokens` may end the answer wherever EOS may."""
        self.length = length  # the known tokens that it has passed
        self.fault: str | None = None  # why a mask since the last `advance` allowed nothing
        self._compiled, self._pace, self._stop_tokens = compiled, pace, stop_tokens
        self._output: list[int] = []
        self._has_ended = False  # With overlap, one more step runs after an answer's end, and its tokens are dropped.
        self._endings = {*compiled.table.eos_token_ids, *stop_tokens}
        self._state = _State(compiled.start.deep_copy(), compiled.start)

    def advance(self, tokens: Sequence[int]) -> None:
        """Pass tokens that have become known."""
        for token in tokens:
            # A row that failed has a token that its mask forbade.
            is_forbidden = self._state.mask is not None and not _allows(self._state.mask, token)
            self._has_ended |= is_forbidden or token in self._endings
            if token not in self._state.successors:
                self._state.matcher.consume_token(token)
            self._state = self._state.successors.get(token) or _State(self._state.matcher, self._state.origin)
        self._output += tokens
        self.length += len(tokens)
        if tokens:
            self.fault = None

    def mask(self, path: Sequence[int]) -> bytes | None:
        """The tokens that may follow, or None if the answer cannot go on after `path`."""
        state, count = self._walk(path)
        return self._mask_of(state, path) if count == len(path) else None

    def allowed_part(self, path: Sequence[int]) -> list[int]:
        """The path up to its first token that the grammar forbids, or that ends the answer."""
        return list(path[: self._walk(path)[1]])

    def with_forced(self, path: Sequence[int], max_tokens: int) -> list[int]:
        """An allowed path and then the text that the grammar forces, as the model would usually write it."""
        state, _ = self._walk(path)
        if len(path) >= max_tokens or not self._mask_of(state, path).strip(b"\0"):
            return list(path)
        probe = state.matcher.deep_copy()
        forced = probe.compute_ff_tokens()[:max_tokens]
        probe.consume_tokens(forced)
        # llguidance leaves out a last token that could run on into free text, as ` "` could. It seldom does.
        likely = self._compiled.table(probe.compute_ff_bytes())
        return self.allowed_part([*path, *forced, *likely][:max_tokens])

    def _walk(self, path: Sequence[int]) -> tuple[_State, int]:
        """The state after the allowed part of a path, and that part's length."""
        state, count = self._state, 0
        for token in path:
            if token not in state.successors:
                if token in self._endings or not _allows(self._mask_of(state, path[:count]), token):
                    break
                state.successors[token] = _State(state.matcher.deep_copy(), state.origin)
                state.successors[token].matcher.consume_token(token)
            state, count = state.successors[token], count + 1
        return state, count

    def _mask_of(self, state: _State, path: Sequence[int]) -> bytes:
        if state.mask is None:
            state.mask = self._compute_mask(state, path)
        return state.mask

    def _compute_mask(self, state: _State, path: Sequence[int]) -> bytes:
        compiled = self._compiled
        nothing = bytes(mask_bytes(len(compiled.table.tokens)))
        if self._has_ended:
            return nothing
        if self._pace.is_too_slow:
            self.fault = f"the grammar is too slow: it fell {MAX_LATE_SECONDS} s behind {MASK_SECONDS} s for each token"
            return nothing
        started = time.thread_time()
        mask = state.matcher.compute_bitmask()
        if state.matcher.is_error():
            mask = self._try_again(state, path)
        self._pace.add_mask(time.thread_time() - started)
        if state.matcher.is_error():  # Its own mask would now allow EOS, and the answer would seem to be complete.
            self.fault = f"the grammar failed: {fault_of(state.matcher)}"
            return nothing
        return self._with_stop_tokens(mask[: len(nothing)])

    def _try_again(self, state: _State, path: Sequence[int]) -> bytes:
        """Another sequence or a rejected draft may have broken the shared lexer. Only a failure on a new one counts."""
        if state.origin is not self._compiled.start:
            mask = self._replay(state, path)
            if not state.matcher.is_error():
                return mask
        started = time.perf_counter()
        self._compiled.renew()
        self._pace.add_mask(time.perf_counter() - started)
        return self._replay(state, path)

    def _replay(self, state: _State, path: Sequence[int]) -> bytes:
        state.origin = self._compiled.start
        state.matcher = state.origin.deep_copy()
        state.matcher.consume_tokens([*self._output, *path])
        return state.matcher.compute_bitmask()

    def _with_stop_tokens(self, mask: bytes) -> bytes:
        if self._stop_tokens and _allows(mask, self._compiled.table.eos_token_id):
            bits = int.from_bytes(mask, "little") | sum(1 << token for token in set(self._stop_tokens))
            return bits.to_bytes(len(mask), "little")
        return mask


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)
