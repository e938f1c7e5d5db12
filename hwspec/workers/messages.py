"""What the driver sends a worker and gets back. All of it is host data, so it can cross processes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hwspec.sampling.grammars.loaded import GrammarChanges
from hwspec.sampling.params import SamplingParams


@dataclass(frozen=True, slots=True, eq=False)
class PromptEmbeds:
    """Rows that take the place of some prompt tokens' embeddings."""

    positions: np.ndarray  # [N] int64, ascending
    rows: np.ndarray  # [N, hidden_size] float32
    has_token_ids: bool  # False if the prompt's ids are only placeholders

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions from `start` up to `stop`, and their rows."""
        part = slice(*self.positions.searchsorted((start, stop)))
        return self.positions[part], self.rows[part]


@dataclass(frozen=True, slots=True)
class Admit:
    """Puts a sequence into a free slot, with an empty block table."""

    slot: int
    sequence_id: int
    token_ids: tuple[int, ...]  # the prompt, and any output from before a preemption
    num_prompt_tokens: int
    params: SamplingParams
    seed: int  # int64, for the keyed noise
    num_computed: int = 0  # leading tokens whose target KV is already in the sequence's blocks
    num_draft_computed: int = 0  # the same for the draft's KV
    embeds: PromptEmbeds | None = None
    request_id: int = 0  # the same for all choices of a request


@dataclass(frozen=True, slots=True)
class Work:
    """One slot's share of a step. The worker knows where the sequence stands; this says how far to go."""

    slot: int
    num_tokens: int  # known tokens for the target to compute
    max_context: int  # at most this many known tokens have target KV afterwards; exact within a prompt
    samples: bool  # whether those reach the sequence's end, so that new tokens come out
    new_blocks: tuple[int, ...] = ()  # written into the slot's block table
    first_new_block: int = 0  # from this index on
    num_draft_inputs: int = 0  # known tokens for a draft model to compute, at most
    max_draft: int = 0  # the most tokens that the main source may propose; the block table has room for them
    max_free: tuple[int, ...] = ()  # the same for each free source, or empty if none is to be asked
    # A draft model may end its chain once the whole is less likely than this to be accepted.
    min_confidence: float = 0.0
    prompt_logprobs: bool = False
    draft_follows: bool = False  # whether a draft that follows the target writes its KV for the tokens that are kept
    # What the first, the second and each further draft token adds to the step's time, counted in the tokens that the
    # engine would make meanwhile. A chain may take leaves that gain more than that, up to this many nodes in all.
    node_prices: tuple[float, ...] = ()

    @property
    def max_free_draft(self) -> int:
        """The most tokens that any free source may propose."""
        return max(self.max_free, default=0)


@dataclass(frozen=True, slots=True)
class Admitted:
    """A sequence runs for the first time. Unlike `Admit`, this is not sent again after a preemption."""

    sequence_id: int
    prompt_token_ids: tuple[int, ...]
    params: SamplingParams
    cache_salt: str | None = None


@dataclass(frozen=True, slots=True)
class Kept:
    """Tokens joined a sequence's output. Only the driver knows which, since a stop string can cut an accepted draft."""

    sequence_id: int
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Finished:
    sequence_id: int
    reason: str  # a finish reason, or "abort"


SequenceEvent = Admitted | Kept | Finished


@dataclass(frozen=True, slots=True)
class Step:
    """The changes since the last step, applied in the order of these fields."""

    release: tuple[int, ...] = ()  # slots
    swap_out: tuple[tuple[int, int], ...] = ()  # (device block, host block)
    swap_in: tuple[tuple[int, int], ...] = ()  # (host block, device block)
    admit: tuple[Admit, ...] = ()
    work: tuple[Work, ...] = ()
    events: tuple[SequenceEvent, ...] = ()  # for a proposer that listens; it hears them before it proposes
    grammars: GrammarChanges | None = None
    # (source, destination) rows of recurrent state, to copy one after another before the work: saves and restores.
    recurrent_copies: tuple[tuple[int, int], ...] = ()


# (token id, logprob, rank): the token in the text first, then the most likely ones in order.
TokenLogprobs = list[tuple[int, float, int]]


@dataclass(frozen=True, slots=True)
class WorkResult:
    """What came of one `Work`."""

    sequence_id: int
    # The accepted draft, then the target's bonus token. That is -1 if the logits were not numbers, or `NO_TOKEN_LEFT`.
    token_ids: list[int]
    draft_width: int = 0  # the draft tokens that were scored
    num_drafted: int = 0  # those of them that were real, without leaves
    free_source: int | None = None  # which free source gave the draft; None for the main source
    num_draft_computed: int = 0  # leading tokens that now have draft KV
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    prompt_logprobs: list[TokenLogprobs] | None = None  # of the prompt token after each one computed
    grammar_fault: str | None = None  # with `NO_TOKEN_LEFT`, if the grammar itself failed
    num_leaves: int = 0  # the draft tokens that stood beside the chain, as other choices
    accepted_leaves: int = 0  # 1 if the last accepted token was one of those

    @property
    def width_without_leaves(self) -> int:
        return self.draft_width - self.num_leaves

    @property
    def accepted_without_leaves(self) -> int:
        return len(self.token_ids) - 1 - self.accepted_leaves


@dataclass(frozen=True, slots=True)
class StepResult:
    """What came of a `Step`, and what it cost."""

    results: list[WorkResult]  # in the order of `Step.work`
    seconds: float = 0.0  # that the worker was busy with it
    draft_seconds: float = 0.0  # the proposer's part of those
    # The part of those that each source on the host took, in the order that the sources are asked; 0 for the others.
    proposer_seconds: tuple[float, ...] = ()
    ready_grammars: tuple[bytes, ...] = ()  # the keys of those that sequences may now be admitted with
