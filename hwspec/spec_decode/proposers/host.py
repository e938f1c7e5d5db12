"""Proposing with a user's Python code."""

from __future__ import annotations

import logging
import operator
from collections.abc import Sequence
from itertools import islice
from typing import Protocol, runtime_checkable

import numpy as np

from hwspec.workers.step.drafts import Batch, Draft, Proposer
from hwspec.workers.step.slots import Slots, spread

logger = logging.getLogger(__name__)


@runtime_checkable
class HostProposer(Protocol):
    """Your own source of drafts: any object with this one method. A wrong guess costs time, never correctness.

    >>> class Repeat(HostProposer):
    ...     def propose(self, token_ids, k):
    ...         return token_ids[-1:] * k
    >>> llm = LLM(model, speculative_config={"model": Repeat()})
    """

    def propose(self, token_ids: list[int], k: int) -> Sequence[int]:
        """Guess up to `k` tokens that follow `token_ids`, one request's prompt and output so far.

        It is called on the engine's thread, so it must not call the `LLM`. A longer result is cut. An exception or an
        id outside the vocabulary drops that draft, with a warning the first time.
        """
        ...


class HostProposerAdapter(Proposer):
    """Calls a `HostProposer` for each row of a batch, and keeps its faults from reaching any request."""

    def __init__(self, proposer: HostProposer) -> None:
        self._proposer = proposer
        self._warned = False

    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        lengths = slots.lengths.cpu().numpy()[batch.slot]
        drafts = [
            self._ask(slots.tokens[slot, :length].tolist(), cap, slots.sampler.vocab_size) if cap else []
            for slot, length, cap in zip(batch.slot.tolist(), lengths.tolist(), batch.max_draft.tolist(), strict=True)
        ]
        widths = np.array([len(draft) for draft in drafts])
        owner, offset = spread(widths)
        flat = [token for draft in drafts for token in draft]
        counts, slot_ids, positions, tokens = slots.upload(widths, batch.slot[owner], lengths[owner] + offset, flat)
        slots.tokens[slot_ids, positions] = tokens
        return Draft(widths, counts)

    def _ask(self, token_ids: list[int], k: int, vocab_size: int) -> list[int]:
        try:
            draft = [operator.index(token) for token in islice(self._proposer.propose(token_ids, k), k)]
            if bad := [token for token in draft if not 0 <= token < vocab_size]:
                raise ValueError(f"token id {bad[0]} is outside the vocabulary of {vocab_size}")
        except Exception as error:
            if not self._warned:
                self._warned = True
                name = type(self._proposer).__name__
                logger.warning(
                    "%s.propose failed with %r. Such drafts are dropped, with no more warnings.", name, error
                )
            return []
        return draft
