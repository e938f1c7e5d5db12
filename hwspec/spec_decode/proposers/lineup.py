"""Which sources a speculative worker has, in what order, and on which ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hwspec.config import MAX_AUTO_TOKENS, MAX_MODEL_DEPTH, SpeculationConfig
from hwspec.spec_decode.acceptance import ACCEPTANCES
from hwspec.spec_decode.eagle_alignment import Alignment
from hwspec.spec_decode.proposers.building import UserProposer
from hwspec.spec_decode.proposers.draft_model import DraftModelSource
from hwspec.spec_decode.proposers.eagle import EagleSource
from hwspec.spec_decode.proposers.host import HostSource
from hwspec.spec_decode.proposers.ngram import STRONG_MATCH, NgramSource
from hwspec.spec_decode.proposers.public import Proposer
from hwspec.spec_decode.proposers.rank_zero import RankZeroSource
from hwspec.spec_decode.proposers.stack import StackedSource
from hwspec.workers.info import ProposerTraits
from hwspec.workers.model_worker import ModelWorker
from hwspec.workers.step.drafts import DraftSource
from hwspec.workers.step.slots import Slots


@dataclass(frozen=True)
class Lineup:
    """The order is: the user's proposers, n-gram lookup, a model. The last one present is the main source."""

    config: SpeculationConfig
    target: ModelWorker
    draft: ModelWorker | None  # None on a rank that does not hold it, too
    alignment: Alignment | None  # if the draft is an EAGLE head
    num_proposers: int  # the user's
    proposers: Sequence[UserProposer]  # on rank 0 and once started; empty otherwise

    @property
    def looks_up(self) -> bool:
        """Whether n-gram lookup goes before the model, although the user did not ask for it.

        That means reading values, which is free only on the host. And a fixed length must be kept.
        """
        is_auto_chain = self.config.length == "auto" and self.config.topk == 1
        return self.draft is not None and is_auto_chain and Slots.is_host(self.target.state_device)

    def traits(self) -> ProposerTraits:
        length, has_model = self.config.length, self.draft is not None
        auto_depth = MAX_MODEL_DEPTH if has_model else MAX_AUTO_TOKENS
        main_is_users = self.num_proposers > 0 and not has_model and self.config.method != "ngram"
        users_free_sources = self.num_proposers - main_is_users
        return ProposerTraits(
            max_depth=length if isinstance(length, int) else auto_depth,
            num_free_sources=users_free_sources + self.looks_up,
            num_requested_sources=users_free_sources,
            catches_up=has_model and self.alignment is None,
            follows_target=self.alignment is not None,
            max_context=self.draft.max_model_len if self.draft and self.alignment is None else None,
            lookahead=int(self.alignment is not None and self.alignment.shifted),
            stops_early=self.looks_up,  # Ending a chain early also reads values and changes its length.
            listens=any(isinstance(proposer, Proposer) for proposer in self.proposers),
        )

    def source(self, proposing_ranks: int) -> DraftSource:
        """The one source that this rank's step calls, when the first `proposing_ranks` ranks hold the model."""
        group = self.target.group
        own: list[DraftSource] = [HostSource(proposer) for proposer in self.proposers]
        if group.size == 1:
            return self._stack(own)
        if proposing_ranks == 1:
            inner = self._stack(own) if group.rank == 0 else None
            return RankZeroSource(inner, group, self.config.topk, reads_back=self.num_proposers > 0)
        # Every rank runs the model, so each must learn which rows the user's proposers have taken.
        inners = own if group.rank == 0 else [None] * self.num_proposers
        return self._stack([RankZeroSource(inner, group, reads_back=True) for inner in inners])

    def _stack(self, own: list[DraftSource]) -> DraftSource:
        *free, main = *own, *self._built_in()
        return StackedSource(free, main) if free else main

    def _built_in(self) -> list[DraftSource]:
        if self.draft is None:
            return [NgramSource(self.config.prompt_lookup)] if self.config.method == "ngram" else []
        acceptance, topk = ACCEPTANCES[self.config.acceptance], self.config.topk
        model: DraftSource
        if self.alignment:
            model = EagleSource(self.draft, acceptance, topk, self.target, self.alignment)
        else:
            model = DraftModelSource(self.draft, acceptance, topk, is_stacked=self.num_proposers > 0)
        return [NgramSource(STRONG_MATCH), model] if self.looks_up else [model]
