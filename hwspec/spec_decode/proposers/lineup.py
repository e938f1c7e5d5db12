"""Which sources a speculative worker has, in what order, and on which ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hwspec.config import MAX_AUTO_TOKENS, MAX_MODEL_DEPTH, SpeculationConfig
from hwspec.models.drafters.block.spec import BlockSpec
from hwspec.spec_decode.acceptance import ACCEPTANCES
from hwspec.spec_decode.alignment import Alignment
from hwspec.spec_decode.proposers.block import BlockSource
from hwspec.spec_decode.proposers.building import UserProposer
from hwspec.spec_decode.proposers.draft_model import DraftModelSource
from hwspec.spec_decode.proposers.eagle import EagleSource
from hwspec.spec_decode.proposers.forced import FittedSource, ForcedSource
from hwspec.spec_decode.proposers.host import HostSource
from hwspec.spec_decode.proposers.ngram import STRONG_MATCH, NgramSource
from hwspec.spec_decode.proposers.prediction import PredictionSource
from hwspec.spec_decode.proposers.public import Proposer
from hwspec.spec_decode.proposers.rank_zero import RankZeroSource
from hwspec.spec_decode.proposers.shapes import ChainBuilder, DraftBuilder, TreeBuilder
from hwspec.spec_decode.proposers.stack import StackedSource
from hwspec.spec_decode.proposers.suffix import SuffixMemory, SuffixSource
from hwspec.workers.claims import declares_own_capabilities
from hwspec.workers.info import ProposerTraits
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.role import role_of
from hwspec.workers.step.drafts import DraftSource
from hwspec.workers.step.sections import replayer_of
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Lineup:
    """The order is: a request's prediction, the user's proposers, a strong suffix match, forced tokens, n-gram lookup.

    Then comes the main source: a model, the `method`, or else the user's last proposer. Forced tokens stand behind
    the sources that can guess further, since those drafts get the forced tokens too.
    """

    config: SpeculationConfig
    target: ModelWorker
    draft: ModelWorker | None  # None on a rank that does not hold it, too
    alignment: Alignment | None  # if the draft reads the target's hidden states
    num_proposers: int  # the user's
    proposers: Sequence[UserProposer]  # on rank 0 and once started; empty otherwise

    @property
    def looks_up(self) -> bool:
        """Whether n-gram lookup goes before the model, although the user did not ask for it."""
        is_wanted = self.config.allow_lookup and not self.config.learns_suffixes
        return self.draft is not None and is_wanted and self._may_shorten_chains

    @property
    def adds_leaves(self) -> bool:
        """Only the target sees leaves, so the draft's backend needs no trees. An explicit `topk` rules them out."""
        if self.draft is None or self.config.topk is not None or not self._may_shorten_chains:
            return False
        if not declares_own_capabilities(self.target):  # Nobody asked for trees, so an inherited claim is too little.
            return False
        # A recurrent draft could not step back to the level of an accepted leaf.
        return self.target.capabilities.trees and not (self.target.spec.recurrence or self.draft.spec.recurrence)

    def traits(self) -> ProposerTraits:
        length, has_model = self.config.length, self.draft is not None
        auto_depth = self.alignment.auto_depth if self.alignment else MAX_MODEL_DEPTH if has_model else MAX_AUTO_TOKENS
        has_suffix = self.config.learns_suffixes
        num_on_host = 2 + self._num_free_proposers + has_suffix
        return ProposerTraits(
            max_depth=0 if self.config.method == "free" else length if isinstance(length, int) else auto_depth,
            num_free_sources=num_on_host + self.looks_up,
            num_requested_sources=num_on_host,
            prediction_source=0,
            grammar_source=num_on_host - 1,
            catches_up=has_model and self.alignment is None,
            follows_target=self.alignment is not None,
            max_context=self.draft.max_model_len if self.draft and self.alignment is None else None,
            lookahead=int(self.alignment is not None and self.alignment.shifted),
            # Ending a chain early reads values and changes its length, as a lookup before the model does.
            stops_early=has_model and self._may_shorten_chains,
            adds_leaves=self.adds_leaves,
            is_recurrent=self.draft is not None and self.draft.spec.recurrence is not None,
            block_rows=self.alignment.block_rows if self.alignment else 0,
            listens=has_suffix or any(isinstance(proposer, Proposer) for proposer in self.proposers),
        )

    def source(self, proposing_ranks: int) -> DraftSource:
        """The one source that this rank's step calls, when the first `proposing_ranks` ranks hold the model."""
        group, topk = self.target.group, self.config.level_size
        on_host, main = self._sources()
        lookups: list[DraftSource] = [NgramSource(STRONG_MATCH)] if self.looks_up else []
        if proposing_ranks == 1:  # Otherwise each rank looks up for itself, and only rank 0 knows the grammars.
            lookups = [FittedSource(lookup) for lookup in lookups]
        if group.size == 1:
            return StackedSource([*on_host, *lookups], main)
        if proposing_ranks == 1 and topk == 1:
            stack = StackedSource([*on_host, *lookups], main) if group.rank == 0 else None
            return RankZeroSource(stack, group, reads_back=self.num_proposers > 0)
        # Every rank runs the model or builds the tree, so each must learn which rows a free source has taken.
        inners = on_host if group.rank == 0 else [None] * self.traits().num_requested_sources
        if proposing_ranks == 1:
            main = RankZeroSource(main if group.rank == 0 else None, group, topk)
        return StackedSource([*(RankZeroSource(inner, group, reads_back=True) for inner in inners), *lookups], main)

    @property
    def _may_shorten_chains(self) -> bool:
        """That means reading values, which is free only on the host. And a fixed length must be kept."""
        on_host = Slots.would_be_on_host(self.target.state_device, replayer_of(self.target))
        return self.config.length == "auto" and self.config.level_size == 1 and on_host

    @property
    def _num_free_proposers(self) -> int:
        main_is_users = self.num_proposers > 0 and self.draft is None and self.config.method is None
        return self.num_proposers - main_is_users

    def _sources(self) -> tuple[Sequence[DraftSource], DraftSource | None]:
        """The free sources that run on the host, and the main source."""
        config = self.config
        own: list[DraftSource] = [HostSource(proposer) for proposer in self.proposers]
        free = [PredictionSource(), *own[: self._num_free_proposers]]
        main = own[-1] if own[self._num_free_proposers :] else None
        if config.learns_suffixes:
            memory = SuffixMemory(config.corpus_tokens, role_of(self.target).max_draft)
            free.append(SuffixSource(memory, strong=True))
            main = SuffixSource(memory, strong=False)
        elif config.method == "ngram":
            main = NgramSource(config.prompt_lookup)
        return [*map(FittedSource, free), ForcedSource()], self._model() or (main and FittedSource(main))

    def _model(self) -> DraftSource | None:
        if self.draft is None:
            return None
        builder = self._builder(self.draft)
        if self.alignment and isinstance(spec := self.alignment.spec, BlockSpec):
            return BlockSource(self.draft, builder, spec)
        if self.alignment:
            return EagleSource(self.draft, builder, self.target, self.alignment)
        # Rows mean something only to the model that they were made for, which may draft for itself when quantized.
        is_same_model = self.draft.config.model == self.target.config.model
        return DraftModelSource(self.draft, builder, is_same_model and self.draft.capabilities.prompt_embeds)

    def _builder(self, draft: ModelWorker) -> DraftBuilder:
        rows, device = self.target.max_num_seqs, self.target.state_device
        if self.config.level_size == 1:
            return ChainBuilder(rows, device, draft.group, ACCEPTANCES[self.config.acceptance])
        return TreeBuilder(rows, device, draft.group, self.config.level_size, self.traits().max_depth)
