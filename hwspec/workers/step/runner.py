"""The one step: propose, score, accept. Plain decoding is the same step with no draft."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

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
from hwspec.workers.step.scoring import Scorer
from hwspec.workers.step.sections import replayer_of
from hwspec.workers.step.slots import Slots
from hwspec.workers.step.stopwatch import Stopwatch
from hwspec.workers.step.verifying import Verified, Verifier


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
        self._replayer = replayer_of(target)
        self._slots = Slots(info, target.sampling_ops, target.upload, self._replayer)
        self._scorer = Scorer(target, self._slots, accept, logit_rows(info.max_num_seqs))
        self._verifier = Verifier(target, self._slots, self._scorer)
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
            if step.recurrent_copies and worker.spec.recurrence:
                worker.copy_recurrent_rows(step.recurrent_copies)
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
        if self._replayer:
            self._replayer.start_step()
        slots.advance_cursors(batch.slot)
        stopwatch.mark()
        draft = self._propose(batch)
        slots.after_free_source[batch.slot] = batch.max_free.any(axis=1)
        stopwatch.mark()

        verified = self._verifier.verify(batch, draft)
        scored, target_pass = verified.scored, _target_pass(batch, draft, verified)
        if self._proposer and (batch.speculates or batch.draft_follows.any()):
            self._proposer.observe(batch, slots, target_pass)

        num_prompt_rows, prompt_logprobs = self._scorer.score_prompts(work, target_pass)
        tensors = ResultTensors(
            accepted=scored.accepted,
            drafted=draft.counts if draft else scored.accepted,  # without a draft, both are all zeros
            draft_computed=slots.take(slots.draft_computed, verified.slot),
            tokens=scored.tokens,
            logprobs=scored.logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        stopwatch.mark()
        no_leaves = [0] * len(work)
        return PendingResult(
            sequences=[slots.admitted[item.slot] for item in work],
            num_scored=(batch.samples * (draft.widths + 1 if draft else 1)).tolist(),
            num_prompt_rows=num_prompt_rows,
            num_leaves=draft.leaves.counts.tolist() if draft and draft.leaves else no_leaves,
            accepted_leaves=no_leaves if scored.accepted_leaves is None else scored.accepted_leaves.tolist(),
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


def _target_pass(batch: Batch, draft: Draft | None, verified: Verified) -> TargetPass:
    widths = most_kept = batch.num_tokens + draft.widths if draft else batch.num_tokens
    if draft and draft.tree:
        most_kept = batch.num_tokens + draft.widths // draft.level_sizes()
    return TargetPass(verified.hidden, run_starts(widths), verified.starts, most_kept, *(verified.reordering or ()))


def _free_sources(draft: Draft | None, num_rows: int) -> list[int | None]:
    if draft is None or draft.free_source is None:
        return [None] * num_rows
    return [None if source == NONE else source for source in draft.free_source.tolist()]
