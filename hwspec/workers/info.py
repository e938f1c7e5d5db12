"""What a worker says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from hwspec.config import GIB, MAX_AUTO_TOKENS, WorkerConfig
from hwspec.errors import InvalidInputError
from hwspec.sampling.params import TokenRules

MIN_LOGIT_ROWS = 64
# The fields of `WorkerInfo` in which ranks must agree, since one step has to suit them all.
SHARED_SETTINGS = ("dtype", "max_model_len", "block_size", "max_num_seqs", "max_num_batched_tokens")


def logit_rows(max_num_seqs: int) -> int:
    """How many rows of logits exist at once. This bounds their memory however wide the drafts or prompts are."""
    return max(max_num_seqs, MIN_LOGIT_ROWS)


def deepest_draft(length: int | str, main_depth: int) -> int:
    """The most levels of a draft from any source. The scheduler keeps to it, and recurrent tails are sized by it."""
    return length if isinstance(length, int) else max(MAX_AUTO_TOKENS, main_depth)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The optional things that a backend can do. The engine uses none that is not claimed."""

    prefix_sharing: bool = False  # several sequences may have one block in their tables
    swap: bool = False  # blocks can be copied to host memory and back
    trees: bool = False  # attention obeys `Window.tree_mask`, and `move_kv` works
    batch_invariant: bool = False  # a token's logits are bit-identical in any window
    hidden_states: bool = False  # `forward` returns the inputs of `state_layers` too, and can run an EAGLE head
    prompt_embeds: bool = False  # `forward` obeys `Window.embeds`

    def __and__(self, other: Capabilities) -> Capabilities:
        return Capabilities(**{f.name: getattr(self, f.name) and getattr(other, f.name) for f in fields(self)})


@dataclass(frozen=True, kw_only=True)
class ProposerTraits:
    """All that the engine knows of a proposer. A new kind of proposer sets these, and needs no code in the engine.

    A proposer is a stack of sources. Its free sources are asked in order, and the first to offer a draft for a
    sequence gives that step's draft. The main source, which may run a model, drafts for the other sequences.
    """

    max_depth: int  # the most levels that the main source drafts
    num_free_sources: int = 0
    # The user asked for the first so many free sources, so a fixed length uses them too.
    num_requested_sources: int = 0
    prediction_source: int | None = None  # the free source that serves only requests with a prediction
    grammar_source: int | None = None  # the same for requests with a grammar
    # The main source has a KV cache that may lag behind the target's. It is fed the known tokens that it lacks.
    catches_up: bool = False
    # The main source reads the target's hidden states, which last only for a step. So it writes its KV in every step.
    follows_target: bool = False
    max_context: int | None = None  # the most tokens that the main source can read, if it has a limit of its own
    lookahead: int = 0  # how many tokens after a block the main source's KV in that block depends on
    stops_early: bool = False  # the main source obeys `Work.min_confidence`
    adds_leaves: bool = False  # the main source obeys `Work.node_prices`
    is_recurrent: bool = False  # the main source has a state, so that it resumes only from a snapshot
    # If not 0, the main source drafts to any depth in one pass of this many rows for each sequence. They need cache
    # entries, from that of the last known token on.
    block_rows: int = 0
    listens: bool = False  # some source wants `Step.events`

    @property
    def has_pass_per_level(self) -> bool:
        """Whether each level of a draft costs a pass. Otherwise one call gives the whole draft."""
        return (self.catches_up or self.follows_target) and not self.block_rows

    def serves(self, source: int, rules: TokenRules) -> bool:
        """Whether a free source can draft for a request. Asking one in vain may wait for the step before."""
        if source == self.prediction_source:
            return bool(rules.prediction)
        return source != self.grammar_source or rules.grammar is not None

    def has_free_source(self, rules: TokenRules) -> bool:
        return any(self.serves(source, rules) for source in range(self.num_free_sources))


NO_PROPOSER = ProposerTraits(max_depth=0)


@dataclass(frozen=True, kw_only=True)
class SpeculationInfo:
    """How a `SpecDecodeWorker` speculates."""

    method: str  # a `method` of `speculative_config`, or "host" for the user's own proposer
    num_speculative_tokens: int | str  # the depth, or "auto"
    topk: int = 1
    acceptance: str
    disable_by_batch_size: int | None = None
    draft: WorkerInfo | None = None  # None for a proposer without a model
    looks_up: bool = False  # whether a strong n-gram match can take the draft model's place
    prefill_token_shift: bool | None = None  # None unless the draft is an EAGLE head
    kv_sharing_mapping: Mapping[int, int] | None = None
    proposers: tuple[str, ...] = ()  # the names of the user's own proposers, in the order that they are asked
    traits: ProposerTraits = NO_PROPOSER
    learns_suffixes: bool = False  # whether suffix matches give drafts, alone or before a model

    @property
    def has_head(self) -> bool:
        """Whether the draft reads the target's hidden states, and so has the target's tokenizer."""
        return self.prefill_token_shift is not None or self.traits.follows_target

    @property
    def max_depth(self) -> int:
        return deepest_draft(self.num_speculative_tokens, self.traits.max_depth)


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """A worker's settings with every default resolved."""

    config: WorkerConfig  # as given, but with the commit that a Hub model's revision came to
    device: str  # in words, for people
    dtype: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    tensor_parallel_size: int = 1
    weight_bytes: int  # on this rank
    streamed_bytes: int  # the weights that one token's pass reads: not an untied embedding, nor other experts
    block_bytes: int  # one block on this rank, a draft's share included
    capabilities: Capabilities
    speculation: SpeculationInfo | None = None
    hidden_size: int = 0  # the width of a row of `prompt_embeds`
    expert_bytes: int = 0  # of all experts that a router chooses from, on this rank
    expert_share: float = 1.0  # the share of those that one token's pass reads
    is_recurrent: bool = False  # whether the target has a state, so that it resumes only from a snapshot
    num_snapshots: int = 0  # rows of recurrent state from `max_num_seqs` on; each earlier row is its slot's
    max_unsettled: int = 1  # the most entries of a sequence that wait in a recurrent layer's tail
    recurrent_bytes: int = 0  # all rows on this rank, a draft's included

    def pass_bytes(self, num_tokens: float) -> float:
        """The weights that a pass over this many tokens reads on average, if each chooses its experts at random.

        Neighbouring tokens tend to choose alike, so real passes read somewhat less.
        """
        touched = 1 - (1 - self.expert_share) ** num_tokens
        return self.streamed_bytes + self.expert_bytes * (touched - self.expert_share)

    @property
    def proposer_traits(self) -> ProposerTraits:
        return self.speculation.traits if self.speculation else NO_PROPOSER

    def fitting_model_len(self, num_blocks: int) -> int:
        """The longest request in a cache of `num_blocks`. Raises if that breaks a `max_model_len` that was set."""
        fitting = min(self.max_model_len, num_blocks * self.block_size)
        wanted = self.config.max_model_len or 2
        if fitting < wanted:
            needed = -(-wanted // self.block_size)
            states = (
                f"recurrent states take {self.recurrent_bytes / GIB:.1f} GiB beside the KV cache; lower max_num_seqs "
                "or max_num_snapshots if that is too much. As it is, "
            )
            raise InvalidInputError(
                f"{states if self.recurrent_bytes else ''}"
                f"a request of {wanted} tokens (max_model_len) needs {needed} KV blocks ({needed * self.block_bytes:,} "
                f"bytes), but only {max(num_blocks, 0)} are available; lower max_model_len, "
                "max_num_batched_tokens or max_num_seqs, or raise whichever sizes "
                "the cache: cpu_kvcache_space, gpu_memory_utilization or num_gpu_blocks_override"
            )
        return fitting
