"""Each sequence's life, as told to a proposer that listens."""

from __future__ import annotations

from collections.abc import Iterable

from hwspec.engine.sequence import Sequence
from hwspec.sampling.params import shallow_clone
from hwspec.workers.messages import Admitted, Finished, Kept, SequenceEvent


class EventQueue:
    """The events that wait for the next step. A request with `speculative=False` has none."""

    def __init__(self, listens: bool) -> None:
        self._listens = listens
        self._events: list[SequenceEvent] = []
        self._open: set[int] = set()  # the sequences that were admitted and have not finished

    def __bool__(self) -> bool:
        return bool(self._events)

    def take(self) -> tuple[SequenceEvent, ...]:
        events, self._events = self._events, []
        return tuple(events)

    def admitted(self, sequence: Sequence) -> None:
        if self._listens and sequence.params.speculative and sequence.id not in self._open:
            self._open.add(sequence.id)
            prompt, params = tuple(sequence.token_ids), shallow_clone(sequence.params)
            self._events.append(Admitted(sequence.id, prompt, params, sequence.cache_salt))

    def kept(self, sequence: Sequence, token_ids: Iterable[int]) -> None:
        if sequence.id in self._open and (kept := tuple(token_ids)):
            self._events.append(Kept(sequence.id, kept))

    def finished(self, sequence: Sequence, reason: str) -> None:
        if sequence.id in self._open:
            self._open.remove(sequence.id)
            self._events.append(Finished(sequence.id, reason))
