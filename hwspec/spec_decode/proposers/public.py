"""The two ways to write a proposer of your own. `docs/proposers.md` is the guide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from hwspec.sampling.params import SamplingParams
from hwspec.workers.info import WorkerInfo


@runtime_checkable
class HostProposer(Protocol):
    """The simplest proposer: any object with this one method. A wrong guess costs time, never correctness.

    >>> class Repeat(HostProposer):
    ...     def propose(self, token_ids, k):
    ...         return token_ids[-1:] * k
    >>> llm = LLM(model, speculative_config={"proposer": Repeat()})
    """

    def propose(self, token_ids: list[int], k: int) -> Sequence[int]:
        """Guess up to `k` tokens that follow `token_ids`, one request's prompt and output so far.

        It is called on the engine's thread, so it must not call the `LLM`. A longer result is cut. An exception or an
        id outside the vocabulary drops that draft, with a warning the first time.
        """
        ...


@dataclass(frozen=True)
class DraftRequest:
    """One sequence that a `Proposer` is asked to draft for."""

    sequence_id: int
    token_ids: list[int]  # the prompt and the output so far; the proposer's own copy
    max_tokens: int  # at least 1; a longer draft is cut


class Proposer(ABC):
    """A source of drafts that sees whole batches and hears each sequence's life, so it can learn across requests.

    >>> class Repeat(Proposer):
    ...     def propose(self, requests):
    ...         return [request.token_ids[-1:] * request.max_tokens for request in requests]
    >>> llm = LLM(model, speculative_config={"proposer": "my_module:Repeat"})

    A sequence is one of a request's `n` choices. For each, the calls are `admitted`, then any number of `propose` and
    `kept`, then `finished`. They come one at a time on rank 0, and hold up the step, so they should be quick and must
    not call the `LLM`. An exception is logged and harms no request, and no draft can change the output.
    """

    def start(self, info: WorkerInfo) -> None:  # noqa: B027 (optional)
        """Called once, before the target's weights load. Here an exception does stop the `LLM` from being built."""

    def admitted(self, sequence_id: int, prompt_token_ids: list[int], params: SamplingParams) -> None:  # noqa: B027
        """A sequence starts to run. This is not repeated after a preemption, and no id is used twice."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> Sequence[Sequence[int]]:
        """A draft for each request, in order: the tokens that you expect next, or an empty list for no guess."""

    def kept(self, sequence_id: int, token_ids: list[int]) -> None:  # noqa: B027 (optional)
        """These tokens joined the sequence's output, whoever proposed them. Joined, they are exactly the output.

        When steps overlap this comes one step late, so `DraftRequest.token_ids` can be ahead of it.
        """

    def finished(self, sequence_id: int, reason: str) -> None:  # noqa: B027 (optional)
        """The last call for a sequence. `reason` is "stop", "length", "error" or "abort"."""
