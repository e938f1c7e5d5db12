"""What the step asks of speculation. `hwspec.spec_decode` implements it; backends never see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
from torch import Tensor

from hwspec.sampling.sampler import Rows, Sampler
from hwspec.workers.messages import SequenceEvent, Work
from hwspec.workers.step.leaves import Leaves
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree

NONE = -1  # in an array of indices: there is none for this row


@dataclass(frozen=True)
class Batch:
    """A step's `Work` as host arrays, with a row for each of its B sequences. `Work` describes the fields."""

    slot: np.ndarray
    num_tokens: np.ndarray
    max_context: np.ndarray
    samples: np.ndarray
    num_draft_inputs: np.ndarray
    max_draft: np.ndarray
    min_confidence: np.ndarray
    draft_follows: np.ndarray
    max_free: np.ndarray  # [B, free sources], with no columns in a step that asks none of them
    node_prices: np.ndarray  # [B, nodes], infinite past a row's last; with no columns in a step without leaves

    @classmethod
    def of(cls, work: Sequence[Work]) -> Batch:
        names = [field.name for field in fields(cls) if field.name not in ("max_free", "node_prices")]
        return cls(
            **{name: np.array([getattr(item, name) for item in work]) for name in names},
            max_free=_padded([item.max_free for item in work], 0),
            node_prices=_padded([item.node_prices for item in work], np.inf),
        )

    @property
    def starts(self) -> np.ndarray:
        """The position of each row's first token: exact within a prompt, and an upper bound after it."""
        return self.max_context - self.num_tokens

    @property
    def speculates(self) -> bool:
        """False for a plain step, which proposes nothing."""
        return bool((self.num_draft_inputs | self.max_draft).any() or self.max_free.any())


def _padded(rows: Sequence[tuple[float, ...]], padding: float) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + (padding,) * (width - len(row)) for row in rows], dtype=type(padding))


@dataclass(frozen=True)
class DraftProbs:
    """The distributions that draft tokens were drawn from, which rejection sampling needs."""

    values: Tensor  # [any, V] device
    first: np.ndarray  # [B] host; where each batch row's distributions start in `values`, or NONE if it was not drawn


@dataclass(frozen=True)
class Draft:
    """A chain or a tree of proposed tokens for each row. They stand in `Slots.tokens`, after the known ones."""

    widths: np.ndarray  # [B] host; the tokens that the target scores
    counts: Tensor  # [B] device; how many are real: in a chain, the first so many. The next draft may reuse it.
    probs: DraftProbs | None = None  # None if no token was drawn at random, or the acceptance rule has no use for them
    tree: Tree | None = None
    free_source: np.ndarray | None = None  # [B] host; which free source gave each row's draft, or NONE
    leaves: Leaves | None = None  # after some chains. `widths` counts them, and `counts` does not.

    def level_sizes(self) -> np.ndarray:
        """[B] host: the tokens on each level of each row. A free source's draft is a chain, also among trees."""
        topk = self.tree.topk if self.tree else 1
        return (
            np.full_like(self.widths, topk) if self.free_source is None else np.where(self.free_source == NONE, topk, 1)
        )


@dataclass(frozen=True)
class TargetPass:
    """The target's pass over each row's known tokens and its draft."""

    hidden: Tensor  # [T, any width] what `forward` returned
    first_rows: np.ndarray  # [B] host; where each batch row starts in it
    starts: Tensor  # [B] device; the position of the token there
    most_kept: np.ndarray  # [B] host; the known tokens and one for each level of the draft
    # These two are set once a tree has been verified.
    order: Tensor | None = None  # [T] device; the rows of `hidden`, reordered so that accepted nodes follow each other
    moves: tuple[Tensor, Tensor] | None = None  # the arguments of the target's `move_kv`, if it was called


@dataclass(frozen=True)
class Candidates:
    """The draft token, if any, that stands at each of N scored positions. All are on the device."""

    tokens: Tensor  # [N]
    valid: Tensor  # [N] bool
    probs: Tensor | None = None  # [N, V] what each was drawn from; None if all were certain
    drawn: Tensor | None = None  # [N] bool, with `probs`; False where the token was certain, and its row means nothing

    def __getitem__(self, part: slice) -> Candidates:
        return Candidates(self.tokens[part], self.valid[part])


# Chooses the target's token at each position from its scores. A draft token is accepted where the two are equal.
AcceptanceRule = Callable[[Sampler, Tensor, Rows, Candidates], Tensor]


class DraftSource(ABC):
    """Proposes tokens for a whole batch, as tensor work on the slots. Users' proposers come in through an adapter."""

    def hear(self, events: Sequence[SequenceEvent]) -> None:  # noqa: B027 (optional)
        """Called before a step's `propose`, if the proposer's traits say that it listens."""

    @abstractmethod
    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        """Compute each row's `num_draft_inputs`, then propose up to its `max_draft` tokens."""

    def observe(self, batch: Batch, slots: Slots, target_pass: TargetPass) -> None:  # noqa: B027 (optional)
        """Called after the target's pass, once `slots` has advanced over what was accepted."""

    def take_proposer_seconds(self) -> tuple[float, ...]:
        """How long each source in this one has spent guessing on the host, since the last call."""
        return ()
