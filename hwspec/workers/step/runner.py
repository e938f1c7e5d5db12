"""The one step: propose, score, accept. Plain decoding is the same step with no draft."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hwspec.errors import InvalidInputError
from hwspec.sampling.grammars.loaded import GrammarChanges, LoadedGrammars
from hwspec.sampling.params import rules_of
from hwspec.workers.info import logit_rows
from hwspec.workers.messages import Admit, Step, StepResult, Work
from hwspec.workers.step.drafts import NONE, AcceptanceRule, Batch, Draft, DraftSource, TargetPass
from hwspec.workers.step.indices import run_starts
from hwspec.workers.step.model import StepModel
from hwspec.workers.step.results import PendingResult, ResultTensors
from hwspec.workers.step.scoring import Scored, Scorer
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.stopwatch import Stopwatch
from hwspec.workers.step.tree_paths import keep_accepted_paths


class StepRunner:
    """Runs steps on a target. Every shape here comes from the host, so nothing is read back before `collect`.

    A step with a grammar is the exception, since its masks are made on the host from the latest tokens.
    """

    def __init__(
        self,
        target: StepModel,
        proposer: DraftSource | None = None,
        accept: AcceptanceRule | None = None,
        draft: StepModel | None = None,
    ) -> None:
        """`draft` is the worker, if any, whose cache shares the target's block ids."""
        info = target.describe()
        self._target, self._proposer = target, proposer
        self._cache_holders = [target] if draft is None else [target, draft]
        self._slots = Slots(info, target.sampling_ops, target.upload)
        self._scorer = Scorer(target, self._slots, accept, logit_rows(info.max_num_seqs))
        self._pending: deque[PendingResult | None] = deque()
        self._grammars: LoadedGrammars | None = None  # on rank 0, from the first grammar on

    @torch.no_grad()
    def submit(self, step: Step) -> None:
        stopwatch = Stopwatch(self._slots.tokens.device)
        self._apply_changes(step)
        self._pending.append(self._compute(step.work, stopwatch) if step.work else None)

    def collect(self) -> StepResult:
        if not self._pending:
            raise RuntimeError("collect() needs a submitted step")
        pending = self._pending.popleft()
        result = pending.wait() if pending else StepResult([])
        ready = self._grammars.take_ready() if self._grammars else ()
        return replace(result, ready_grammars=ready) if ready else result

    def _apply_changes(self, step: Step) -> None:
        for slot in step.release:
            self._slots.release(slot)
        for worker in self._cache_holders:
            if step.swap_out:
                worker.swap_out(step.swap_out)
            if step.swap_in:
                worker.swap_in(step.swap_in)
        for admit in step.admit:
            self._admit(admit)
        self._slots.extend_tables(step.work)
        if step.events and self._proposer:
            self._proposer.hear(step.events)
        if step.grammars and self._target.group.rank == 0:
            self._load(step.grammars)

    def _admit(self, admit: Admit) -> None:
        rules = rules_of(admit.params)
        if admit.params.structured_outputs and not rules.grammar:
            raise InvalidInputError("structured_outputs needs an LLM, which compiles it; a worker has no tokenizer")
        self._slots.admit(admit)
        if rules.grammar and self._grammars:
            cursor = self._grammars.cursor(
                rules.grammar, admit.request_id, admit.num_prompt_tokens, rules.special_stop_tokens
            )
            self._slots.sampler.constrain(admit.slot, cursor)

    def _load(self, changes: GrammarChanges) -> None:
        if changes.table:
            self._grammars = LoadedGrammars(changes.table)
        assert self._grammars is not None
        self._grammars.apply(changes)

    def _compute(self, work: Sequence[Work], stopwatch: Stopwatch) -> PendingResult:
        slots, batch = self._slots, Batch.of(work)
        slot_ids = slots.upload(slot=batch.slot).slot
        slots.advance_cursors(batch.slot)
        stopwatch.mark()
        draft = self._propose(batch)
        slots.after_free_source[batch.slot] = batch.max_free.any(axis=1)
        stopwatch.mark()

        target_pass = self._run_target(batch, slots.computed[slot_ids], draft)
        scored = self._scorer.score(batch, target_pass, draft)
        if draft and draft.tree:
            scored, target_pass = keep_accepted_paths(self._target, slots, batch, draft.tree, scored, target_pass)
        self._advance(batch, scored)
        if self._proposer and (batch.speculates or batch.draft_follows.any()):
            self._proposer.observe(batch, slots, target_pass)

        num_prompt_rows, prompt_logprobs = self._scorer.score_prompts(work, target_pass)
        tensors = ResultTensors(
            accepted=scored.accepted,
            drafted=draft.counts if draft else scored.accepted,  # without a draft, both are all zeros
            draft_computed=slots.draft_computed[slot_ids],
            tokens=scored.tokens,
            logprobs=scored.logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        stopwatch.mark()
        return PendingResult(
            sequences=[slots.admitted[item.slot] for item in work],
            num_scored=scored.sizes.tolist(),
            num_prompt_rows=num_prompt_rows,
            free_sources=_free_sources(draft, len(work)),
            grammar_faults=[
                cursor.fault if cursor else None for cursor in map(slots.sampler.cursors.get, batch.slot.tolist())
            ],
            proposer_seconds=self._proposer.take_proposer_seconds() if self._proposer else (),
            stopwatch=stopwatch,
            wait_for_tensors=tensors.download(self._target.download),
        )

    def _propose(self, batch: Batch) -> Draft | None:
        draft = self._proposer.propose(batch, self._slots) if self._proposer and batch.speculates else None
        return draft if draft and draft.widths.any() else None

    def _run_target(self, batch: Batch, starts: torch.Tensor, draft: Draft | None) -> TargetPass:
        """One pass over each row's known tokens from `starts` on, and the draft that stands after them."""
        slots = self._slots
        draft_widths = draft.widths if draft else np.zeros_like(batch.slot)
        widths = batch.num_tokens + draft_widths
        window = slots.window(batch.slot, starts, widths, int((batch.max_context + draft_widths).max()))
        window = slots.with_embeds(window, batch.slot, batch.starts)
        if draft and draft.tree:
            window = draft.tree.apply_to(window, slots, np.arange(len(widths)), draft_widths)
        hidden = torch.as_tensor(self._target.forward(window))
        return TargetPass(window, hidden, run_starts(widths), starts, most_kept=widths)

    def _advance(self, batch: Batch, scored: Scored) -> None:
        """Move each slot past its accepted tokens, and append the bonus token: the target's own choice after them."""
        slots, sampling = self._slots, np.flatnonzero(batch.samples)
        index = slots.upload(
            slot=batch.slot,
            num_tokens=batch.num_tokens,
            sampling_row=sampling,
            sampling_slot=batch.slot[sampling],
            first_scored=scored.starts[sampling],
        )
        slots.computed.index_add_(0, index.slot, index.num_tokens + scored.accepted)
        bonus = scored.tokens[index.first_scored + scored.accepted[index.sampling_row]]
        position = slots.computed[index.sampling_slot]
        # A row that failed has a negative token, which a step that is already queued could not embed.
        slots.tokens[index.sampling_slot, position] = bonus.clamp(min=0)
        slots.lengths[index.sampling_slot] = position + 1


def _free_sources(draft: Draft | None, num_rows: int) -> list[int | None]:
    if draft is None or draft.free_source is None:
        return [None] * num_rows
    return [None if source == NONE else source for source in draft.free_source.tolist()]
