"""What the step asks of speculation. `hwspec.spec_decode` implements it; backends never see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
from torch import Tensor

from hwspec.sampling.sampler import Rows, Sampler
from hwspec.workers.messages import Work
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.tree import Tree


@dataclass(frozen=True)
class Batch:
    """A step's `Work` as host arrays, each [B]."""

    slot: np.ndarray
    num_tokens: np.ndarray
    max_context: np.ndarray
    samples: np.ndarray
    num_draft_inputs: np.ndarray
    max_draft: np.ndarray
    max_lookup: np.ndarray
    stop_below: np.ndarray
    head_follows: np.ndarray

    @classmethod
    def of(cls, work: Sequence[Work]) -> Batch:
        return cls(*(np.array([getattr(item, field.name) for item in work]) for field in fields(cls)))

    @property
    def starts(self) -> np.ndarray:
        """The position of each row's first token: exact within a prompt, and an upper bound after it."""
        return self.max_context - self.num_tokens

    @property
    def speculates(self) -> bool:
        """False for a plain step, which proposes nothing."""
        return bool((self.num_draft_inputs | self.max_draft | self.max_lookup).any())


@dataclass(frozen=True)
class Draft:
    """A chain or a tree of proposed tokens for each row. They stand in `Slots.tokens`, after the known ones."""

    widths: np.ndarray  # [B] host; the tokens that the target scores
    counts: Tensor  # [B] device; how many of those are real: in a chain, the first so many
    probs: Tensor | None = None  # [sum(widths), V] what each was drawn from; None if it was certain or goes unused
    tree: Tree | None = None
    looked_up: np.ndarray | None = None  # [B] host bool; where an n-gram match took a draft model's place


@dataclass(frozen=True)
class Verified:
    """The target's pass, once its draft has been judged. Each row kept its known tokens and then its accepted path."""

    hidden: Tensor  # [T, any width] what `forward` returned
    first_rows: np.ndarray  # [B] host; where each batch row starts in it
    starts: Tensor  # [B] the position of the token there
    most_kept: np.ndarray  # [B] host; the known tokens and one for each level of the draft
    # Only after a tree. [T]: the rows of `hidden`, reordered so that accepted nodes follow each other.
    order: Tensor | None = None
    moves: tuple[Tensor, Tensor] | None = None  # the arguments of the target's `move_kv`, if it was called


@dataclass(frozen=True)
class Candidates:
    """The draft token, if any, that stands at each of N scored positions."""

    tokens: Tensor  # [N]
    valid: Tensor  # [N] bool
    probs: Tensor | None  # [N, V]


# Chooses the target's token at each position from its scores. A draft token is accepted where the two are equal.
AcceptanceRule = Callable[[Sampler, Tensor, Rows, Candidates], Tensor]


class Proposer(ABC):
    """Proposes tokens for a whole batch, before the target's pass."""

    @abstractmethod
    def propose(self, batch: Batch, slots: Slots) -> Draft | None:
        """Compute each row's `num_draft_inputs`, then propose up to its `max_draft` tokens."""

    def observe(self, batch: Batch, slots: Slots, verified: Verified) -> None:  # noqa: B027 (optional)
        """Called after the target's pass, once `slots` has advanced over what was accepted."""
