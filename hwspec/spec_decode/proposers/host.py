"""Running a user's proposer within the step, and keeping its faults from reaching any request."""

from __future__ import annotations

import logging
import operator
import reprlib
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from hwspec.spec_decode.proposers.listed import Known, ListedSource
from hwspec.spec_decode.proposers.public import DraftRequest, HostProposer, Proposer
from hwspec.workers.messages import Admitted, Finished, Kept, SequenceEvent
from hwspec.workers.step.slots import Slots

logger = logging.getLogger(__name__)


class HostSource(ListedSource):
    """Hands the tokens to a `Proposer` or a `HostProposer`."""

    def __init__(self, proposer: Proposer | HostProposer) -> None:
        self._proposer = proposer
        self._warned_of: set[tuple[str, type]] = set()  # (method, kind of exception)

    def hear(self, events: Sequence[SequenceEvent]) -> None:
        if not isinstance(proposer := self._proposer, Proposer):
            return
        for event in events:
            match event:
                case Admitted():
                    with self._guard("admitted"):
                        proposer.admitted(event.sequence_id, list(event.prompt_token_ids), event.params)
                case Kept():
                    with self._guard("kept"):
                        proposer.kept(event.sequence_id, list(event.token_ids))
                case Finished():
                    with self._guard("finished"):
                        proposer.finished(event.sequence_id, event.reason)

    def guess(self, sequences: Sequence[Known], slots: Slots) -> list[list[int]]:
        requests = [DraftRequest(each.admit.sequence_id, each.tokens.tolist(), each.max_tokens) for each in sequences]
        return self._ask(requests, slots.sampler.vocab_size)

    def _ask(self, requests: list[DraftRequest], vocab_size: int) -> list[list[int]]:
        """A checked draft for each request. One that is at fault comes back empty."""
        proposer, drafts = self._proposer, [list[int]() for _ in requests]
        if isinstance(proposer, Proposer):
            with self._guard("propose"):
                for index, answer in enumerate(_one_each(proposer.propose(tuple(requests)), len(requests))):
                    with self._guard("propose"):
                        drafts[index] = _checked(answer, requests[index].max_tokens, vocab_size)
        else:
            for index, request in enumerate(requests):
                with self._guard("propose"):
                    answer = proposer.propose(request.token_ids, request.max_tokens)
                    drafts[index] = _checked(answer, request.max_tokens, vocab_size)
        return drafts

    @contextmanager
    def _guard(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (method, type(error)) not in self._warned_of:
                self._warned_of.add((method, type(error)))
                outcome = "Such drafts are dropped" if method == "propose" else "Generation goes on"
                failure = f"{type(self._proposer).__name__}.{method} failed with {error!r}{_place(error)}"
                logger.warning("%s. %s, with no more warnings of this kind.", failure, outcome)


def _place(error: Exception) -> str:
    """The line of the user's method that raised, or nothing if it was its result that was refused."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    return f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""


def _one_each(answers: Iterable[Iterable[int]], count: int) -> list[Iterable[int]]:
    listed = list(islice(answers, count + 1)) if isinstance(answers, Iterable) else []
    if len(listed) != count:
        raise ValueError(f"it must return a list of {count} lists, one for each request, not {reprlib.repr(answers)}")
    return listed


def _checked(answer: Iterable[int], max_tokens: int, vocab_size: int) -> list[int]:
    if not isinstance(answer, Iterable) or getattr(answer, "ndim", 1) != 1:
        raise TypeError(f"a draft must be a flat list of token ids, empty for no guess, not {reprlib.repr(answer)}")
    draft = [operator.index(token) for token in islice(answer, max_tokens)]
    if bad := [token for token in draft if not 0 <= token < vocab_size]:
        raise ValueError(f"token id {bad[0]} is outside the vocabulary of {vocab_size}")
    return draft
